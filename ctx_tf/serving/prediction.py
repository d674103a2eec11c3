"""The result of a `Predictor` on one image."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from ctx_tf.evaluation.coco_results import build_result_entries
from ctx_tf.images.drawing import draw_detections
from ctx_tf.images.loading import load_upright_rgb, read_image_bytes
from ctx_tf.serving.export.metadata import ModelMetadata
from ctx_tf.structures.detections import Detections
from ctx_tf.structures.masks import paste_mask
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.optional_packages import translate_missing_packages

type ImageSource = Path | bytes | np.ndarray  # A file, its content, or upright RGB pixels.


def check_min_score(min_score: float | None) -> None:
    if min_score is not None and not 0 <= min_score <= 1:
        raise UserError(f"min_score must be in [0, 1]; got {min_score}.")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Prediction(Detections):
    """The N detections of one image. Indexing and iteration give a `Prediction` again.

    Attributes:
        image_size: The upright image's height and width.
        score_threshold: The default `min_score` of `draw`.
        reached_limit: Whether the model's `max_detections` may have excluded confident detections.
    """

    image_size: tuple[int, int]
    score_threshold: float
    reached_limit: bool
    metadata: ModelMetadata = dataclasses.field(repr=False)
    image_source: ImageSource = dataclasses.field(repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Self:
        """Selects detections by an index, a slice, indices, or a boolean mask [N]."""
        rows = np.atleast_1d(np.arange(len(self))[index])
        return dataclasses.replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=self.labels[rows],
            masks=None if self.masks is None else self.masks[rows],
        )

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    @property
    def class_names(self) -> np.ndarray:
        """str [N]."""
        return np.array(self.metadata.classes)[self.labels - 1]

    @property
    def xyxy(self) -> np.ndarray:
        """The boxes [N, 4] as xmin, ymin, xmax, ymax."""
        return self.boxes[:, [1, 0, 3, 2]]

    def paste_masks(self) -> np.ndarray | None:
        """Returns the masks as bool [N, height, width], or None for a model without masks."""
        if self.masks is None:
            return None
        pasted = np.zeros((len(self), *self.image_size), bool)
        for index, (mask, box) in enumerate(zip(self.masks, self.boxes, strict=True)):
            pasted[index] = paste_mask(mask, box, *self.image_size)
        return pasted

    def draw(self, min_score: float | None = None) -> Image.Image:
        """Returns a copy of the image with the detections that score at least `min_score`."""
        check_min_score(min_score)
        threshold = self.score_threshold if min_score is None else min_score
        confident = self[self.scores >= threshold]
        return draw_detections(self._load_image(), confident, self.metadata.classes)

    def to_dicts(self) -> list[dict[str, Any]]:
        """Returns one entry a detection, with the keys of predictions.json."""
        metadata = self.metadata
        return build_result_entries(self, *self.image_size, metadata.classes, metadata.category_ids)

    def to_json(self) -> str:
        return json.dumps(self.to_dicts())

    def to_supervision(self) -> Any:
        """Returns a `supervision.Detections`, whose `class_id` indexes the model's classes."""
        with translate_missing_packages():
            import supervision
        return supervision.Detections(
            xyxy=self.xyxy,
            mask=self.paste_masks(),
            confidence=self.scores,
            class_id=self.labels.astype(int) - 1,
            data={"class_name": self.class_names},
        )

    def _load_image(self) -> Image.Image:
        source = self.image_source
        if isinstance(source, np.ndarray):
            return Image.fromarray(source)
        encoded = read_image_bytes(source) if isinstance(source, Path) else source
        return load_upright_rgb(encoded, "the image", self.metadata.pixel_format)
