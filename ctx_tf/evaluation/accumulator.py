"""Collects a model's batched outputs, and pairs them with the ground truth of their images."""

from collections.abc import Mapping, Sequence

import numpy as np

from ctx_tf.data.records import Record
from ctx_tf.evaluation.scored_split import ScoredSplit
from ctx_tf.structures.class_mapping import build_label_map
from ctx_tf.structures.detections import Detections

type ImageOutputs = Mapping[str, np.ndarray]


def build_detections(outputs: ImageOutputs, label_map: np.ndarray) -> Detections:
    """Converts one image's row of `Detector.detect`, with its `scale`, to the image's own pixels.

    `label_map` maps the model's labels to the dataset's. Detections that it maps to 0 are dropped.
    """
    labels = label_map[outputs["detection_classes"]]
    is_valid = labels > 0
    masks = outputs.get("detection_masks")
    return Detections(
        boxes=outputs["detection_boxes"][is_valid] * np.tile(outputs["scale"], 2),
        scores=outputs["detection_scores"][is_valid],
        labels=labels[is_valid],
        masks=None if masks is None else masks[is_valid],
    )


class DetectionAccumulator:
    """Outputs by `source_id`, so that an image that pads a batch counts once."""

    def __init__(self, model_classes: Sequence[str], data_classes: Sequence[str]) -> None:
        self._classes = data_classes
        self._label_map = np.array(build_label_map(model_classes, data_classes))
        self._detections: dict[int, Detections] = {}
        self._proposals: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._detections)

    def add(self, batch: Mapping[str, np.ndarray]) -> None:
        for row, source_id in enumerate(batch["source_id"].tolist()):
            outputs = {name: values[row] for name, values in batch.items()}
            proposals = outputs["proposal_boxes"] * np.tile(outputs["scale"], 2)
            self._detections[source_id] = build_detections(outputs, self._label_map)
            self._proposals[source_id] = proposals[proposals.any(axis=1)]

    def build_scored_split(
        self, ground_truth: Sequence[Record], max_detections: int
    ) -> ScoredSplit:
        """Leaves out the records that no batch contained."""
        records = [record for record in ground_truth if record.source_id in self._detections]
        return ScoredSplit(
            ground_truth=records,
            detections=[self._detections[record.source_id] for record in records],
            proposals=[self._proposals[record.source_id] for record in records],
            classes=self._classes,
            max_detections=max_detections,
        )
