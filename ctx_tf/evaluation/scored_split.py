"""The ground truth of a split, with a detector's outputs for the same images."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ctx_tf.data.records import Record
from ctx_tf.structures.detections import Detections
from ctx_tf.utils.errors import UserError


@dataclasses.dataclass(frozen=True)
class ScoredSplit:
    """Parallel lists with one entry per image. Boxes are ymin, xmin, ymax, xmax in pixels."""

    ground_truth: list[Record]
    detections: list[Detections]
    proposals: list[np.ndarray]  # Each [P, 4], in order of descending score.
    classes: Sequence[str]
    max_detections: int

    def __post_init__(self) -> None:
        for record, detections, _ in zip(
            self.ground_truth, self.detections, self.proposals, strict=True
        ):
            if not (np.isfinite(detections.boxes).all() and np.isfinite(detections.scores).all()):
                raise UserError(
                    f"{record.file_name}: the model's boxes or scores are not finite. "
                    "Its training has diverged; train again with a lower learning rate."
                )

    def argsort_images(self) -> list[int]:
        """Returns the image indices by `image_id`, the order in which pycocotools breaks ties."""
        ids = [(isinstance(record.image_id, str), record.image_id) for record in self.ground_truth]
        return sorted(range(len(ids)), key=ids.__getitem__)

    def count_objects(self) -> np.ndarray:
        """Returns the number of objects [K] of each class, without the ignored ones."""
        labels = [record.labels[~get_ignore_mask(record)] for record in self.ground_truth]
        return count_labels(labels, len(self.classes))

    def select_images(self, indices: Sequence[int]) -> ScoredSplit:
        return dataclasses.replace(
            self,
            ground_truth=[self.ground_truth[index] for index in indices],
            detections=[self.detections[index] for index in indices],
            proposals=[self.proposals[index] for index in indices],
        )


def get_ignore_mask(record: Record) -> np.ndarray:
    """Returns bool [N]: the objects that are neither required nor penalized when detected."""
    return record.crowd | record.difficult


def count_labels(labels: Sequence[np.ndarray], num_classes: int) -> np.ndarray:
    """Returns how often each label from 1 to `num_classes` occurs in the arrays."""
    return np.bincount(np.concatenate([np.zeros(0, int), *labels]) - 1, minlength=num_classes)
