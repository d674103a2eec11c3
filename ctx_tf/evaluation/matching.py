"""Pascal VOC's matching of detections to objects, vectorized over a split.

A detection matches the object of its class with the highest IoU. Among the matches of one object
that reach the IoU threshold, the top-scoring one is a true positive and the rest are false
positives. A match of a difficult object is ignored, and so is a false positive that lies in a crowd
of its class.
"""

import dataclasses

import numpy as np

from ctx_tf.data.records import Record
from ctx_tf.evaluation.scored_split import ScoredSplit, count_labels
from ctx_tf.structures.boxes import pairwise_iou
from ctx_tf.structures.detections import Detections

MATCH_IOU = 0.5  # The threshold of every metric that uses a single one.

_MATCH_DTYPE = np.dtype(
    [
        ("image", np.int32),  # The index in the split.
        ("detection", np.int32),  # The index in the image.
        ("label", np.int32),
        ("score", np.float64),
        ("object", np.int32),  # The index in the image. Undefined where `iou` is 0.
        ("iou", np.float64),
        ("difficult", bool),
        ("crowd_overlap", np.float64),  # The largest fraction of the detection inside one crowd.
    ]
)


@dataclasses.dataclass(frozen=True)
class ClassifiedMatches:
    """The true and false positives at one IoU threshold, in order of descending score."""

    matches: np.ndarray  # [D], rows of `match_split`
    is_true_positive: np.ndarray  # [D] bool

    def split_by_class(self, num_classes: int) -> list[np.ndarray]:
        """Returns `is_true_positive` for each class, in order of descending score."""
        labels = self.matches["label"]
        ends = count_labels([labels], num_classes).cumsum()
        return np.split(self.is_true_positive[np.argsort(labels, kind="stable")], ends[:-1])


def match_image(record: Record, detections: Detections) -> np.ndarray:
    """Returns one row per detection, with the object that it matches. `image` is 0."""
    matches = np.zeros(len(detections.scores), _MATCH_DTYPE)
    matches["detection"] = np.arange(len(matches))
    matches["label"] = detections.labels
    matches["score"] = detections.scores
    if len(record.labels):
        is_crowd = record.crowd & ~record.difficult
        overlap = pairwise_iou(detections.boxes, record.boxes, is_crowd)
        overlap = overlap * (detections.labels[:, None] == record.labels)
        iou = overlap * ~is_crowd
        matches["object"] = iou.argmax(axis=1)
        matches["iou"] = iou.max(axis=1)
        matches["difficult"] = record.difficult[matches["object"]]
        matches["crowd_overlap"] = overlap[:, is_crowd].max(axis=1, initial=0)
    return matches


def match_split(split: ScoredSplit) -> np.ndarray:
    """Returns the matches of every image, in order of descending score."""
    per_image = [np.zeros(0, _MATCH_DTYPE)]
    for index in split.argsort_images():
        per_image.append(match_image(split.ground_truth[index], split.detections[index]))
        per_image[-1]["image"] = index
    matches = np.concatenate(per_image, dtype=_MATCH_DTYPE)
    return matches.take(np.argsort(-matches["score"], kind="stable"))


def classify_matches(matches: np.ndarray, iou_threshold: float = MATCH_IOU) -> ClassifiedMatches:
    """`matches` must be in order of descending score. Ignored ones are dropped."""
    reaches_threshold = matches["iou"] >= iou_threshold
    candidates = np.flatnonzero(reaches_threshold & ~matches["difficult"])
    object_keys = (
        matches["image"][candidates].astype(np.int64) << 32 | matches["object"][candidates]
    )
    is_true_positive = np.zeros(len(matches), bool)
    is_true_positive[candidates[np.unique(object_keys, return_index=True)[1]]] = True
    is_in_crowd = matches["crowd_overlap"] >= iou_threshold
    is_counted = is_true_positive | ~(reaches_threshold & matches["difficult"] | is_in_crowd)
    return ClassifiedMatches(matches.compress(is_counted), is_true_positive[is_counted])
