"""Detection errors at one score threshold, by TIDE's error types, and the confusion matrix."""

import collections
import dataclasses
import enum
from collections.abc import Iterator

import numpy as np

from ctx_tf.evaluation.matching import MATCH_IOU, ClassifiedMatches
from ctx_tf.evaluation.scored_split import ScoredSplit, get_ignore_mask
from ctx_tf.structures.boxes import pairwise_iou

BACKGROUND_LABEL = 0  # In a confusion matrix: no object, or no detection.
_LOCALIZATION_IOU = 0.1

type ConfusionCounts = collections.Counter[tuple[int, int]]  # By true, then predicted label.


class ErrorType(enum.Enum):
    CLASSIFICATION = "Classification"
    LOCALIZATION = "Localization"
    DUPLICATE = "Duplicate"
    BACKGROUND = "Background"
    MISSED = "Missed"


@dataclasses.dataclass(frozen=True)
class DetectionError:
    type: ErrorType
    image_index: int
    detection_index: int | None
    object_index: int | None
    severity: float  # A detection's score, or the fraction of the image that a missed object fills.


@dataclasses.dataclass(frozen=True)
class ErrorAnalysis:
    errors: list[DetectionError]  # In order of descending severity.
    confusion: ConfusionCounts


def analyze_errors(
    split: ScoredSplit, classified: ClassifiedMatches, min_score: float
) -> ErrorAnalysis:
    """Each object, and each detection from `min_score` up, is in the confusion matrix once."""
    matches, image_count = classified.matches, len(split.ground_truth)
    indices = np.flatnonzero(matches["score"] >= min_score)
    indices = indices[np.argsort(matches["image"][indices], kind="stable")]
    starts = np.searchsorted(matches["image"][indices], np.arange(image_count + 1))
    confusion: ConfusionCounts = collections.Counter()
    errors: list[DetectionError] = []
    for image_index in range(image_count):
        rows = indices[starts[image_index] : starts[image_index + 1]]
        in_image = ClassifiedMatches(matches[rows], classified.is_true_positive[rows])
        errors += _analyze_image(split, image_index, in_image, confusion)
    return ErrorAnalysis(sorted(errors, key=lambda error: -error.severity), confusion)


def _analyze_image(
    split: ScoredSplit, image_index: int, classified: ClassifiedMatches, confusion: ConfusionCounts
) -> Iterator[DetectionError]:
    """Yields the image's errors, and adds its objects and detections to `confusion`."""
    record = split.ground_truth[image_index]
    labels, is_counted = record.labels.tolist(), ~get_ignore_mask(record)
    detected = classified.matches["object"][classified.is_true_positive].tolist()
    confusion.update((labels[index], labels[index]) for index in detected)
    missed = set(np.flatnonzero(is_counted).tolist()) - set(detected)

    false_positives = classified.matches[~classified.is_true_positive]
    boxes = split.detections[image_index].boxes[false_positives["detection"]]
    is_other_class = false_positives["label"][:, None] != record.labels
    other_class_ious = pairwise_iou(boxes, record.boxes) * is_other_class * is_counted
    for match, ious in zip(false_positives, other_class_ious, strict=True):
        error_type, index = _classify_false_positive(match, ious)
        true_label = BACKGROUND_LABEL
        if error_type is ErrorType.CLASSIFICATION and index in missed:
            missed.remove(index)
            true_label = labels[index]
        confusion[true_label, int(match["label"])] += 1
        score = float(match["score"])
        yield DetectionError(error_type, image_index, int(match["detection"]), index, score)
    for index in sorted(missed):
        confusion[labels[index], BACKGROUND_LABEL] += 1
        area_fraction = float(record.areas[index]) / (record.height * record.width)
        yield DetectionError(ErrorType.MISSED, image_index, None, index, area_fraction)


def _classify_false_positive(
    match: np.void, other_class_ious: np.ndarray
) -> tuple[ErrorType, int | None]:
    """Returns the error's type, and the index of the object involved."""
    if match["iou"] >= MATCH_IOU:
        return ErrorType.DUPLICATE, int(match["object"])
    if other_class_ious.max(initial=0) >= MATCH_IOU:
        return ErrorType.CLASSIFICATION, int(other_class_ious.argmax())
    if match["iou"] >= _LOCALIZATION_IOU:
        return ErrorType.LOCALIZATION, int(match["object"])
    return ErrorType.BACKGROUND, None
