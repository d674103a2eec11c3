"""What every backend provides, whichever runtime executes its detector."""

import abc

import numpy as np

from ctx_tf.images.loading import load_upright_rgb
from ctx_tf.serving.export.metadata import ModelMetadata

type RawOutputs = dict[str, np.ndarray]


class Backend(abc.ABC):
    """Runs a detector on one image at a time. Threads may share an instance.

    The outputs are the SavedModel's without the batch axis. They have N = `max_detections` rows,
    best first, of which those past `num_detections` are zero or empty:

    - `num_detections`: int32 []
    - `detection_boxes`: float32 [N, 4], ymin, xmin, ymax, xmax in pixels of the upright image
    - `detection_scores`: float32 [N]
    - `detection_classes`: int32 [N], from 1
    - `detection_class_names`: an object array [N] of str
    - `detection_masks`: float32 [N, m, m], for mask models only
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        self.metadata = metadata

    @abc.abstractmethod
    def detect_pixels(self, pixels: np.ndarray) -> RawOutputs:
        """`pixels` is upright RGB, uint8 [h, w, 3] with h and w at least 1."""

    def detect_encoded(self, encoded: bytes, name: str = "the image") -> RawOutputs:
        """Raises a `UserError` that contains `name` if the image cannot be decoded."""
        image = load_upright_rgb(encoded, name, self.metadata.pixel_format)
        return self.detect_pixels(np.asarray(image))
