"""The sizes of a sample's images and objects."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from ctx_tf.data.records import Record


@dataclasses.dataclass(frozen=True)
class DatasetStatistics:
    """N images and their M objects, without crowds and difficult objects."""

    image_sizes: np.ndarray  # [N, 2]: height, width
    boxes: np.ndarray  # [M, 4]: ymin, xmin, ymax, xmax in pixels
    labels: np.ndarray  # [M]
    image_indices: np.ndarray  # [M], into N

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> DatasetStatistics:
        image_sizes, boxes, labels = [], [np.zeros((0, 4))], [np.zeros(0, int)]
        for record in records:
            image_sizes.append((record.height, record.width))
            boxes.append(record.boxes[~record.crowd])
            labels.append(record.labels[~record.crowd])
        return cls(
            image_sizes=np.reshape(image_sizes, (-1, 2)),
            boxes=np.concatenate(boxes),
            labels=np.concatenate(labels),
            image_indices=np.repeat(np.arange(len(image_sizes)), list(map(len, labels[1:]))),
        )

    def compute_object_sizes(self, image_scales: np.ndarray | float = 1.0) -> np.ndarray:
        """Returns heights and widths [M, 2] after each image is resized by `image_scales` [N]."""
        scales = np.broadcast_to(image_scales, len(self.image_sizes))[self.image_indices]
        return np.maximum(self.boxes[:, 2:] - self.boxes[:, :2], 1e-3) * scales[:, None]

    def count_max_objects(self, window_sizes: np.ndarray) -> int:
        """Returns the most box centers in one window, of `window_sizes` [N, 2] by image.

        The windows lie on a grid of half their size.
        """
        centers = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2
        cells = (2 * centers // window_sizes[self.image_indices]).astype(int)
        windows = [
            np.column_stack([self.image_indices, cells - shift]) for shift in np.ndindex(2, 2)
        ]
        counts = np.unique(np.concatenate(windows), axis=0, return_counts=True)[1]
        return int(counts.max(initial=0))
