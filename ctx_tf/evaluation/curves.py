"""Precision and recall along a ranking of detections.

`true_positives` and `ranks` are cumulative counts [D] of true positives and of all detections.
"""

import dataclasses

import numpy as np

from ctx_tf.evaluation.matching import ClassifiedMatches


def compute_precision_envelope(true_positives: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Returns the maximum precision [D] at or after each rank."""
    return np.maximum.accumulate((true_positives / np.maximum(ranks, 1))[::-1])[::-1]


def interpolate_precision(
    recalls: np.ndarray, true_positives: np.ndarray, ranks: np.ndarray, object_count: int
) -> np.ndarray:
    """Returns the interpolated precision at each of `recalls`, or 0 if it is never reached."""
    envelope = np.append(compute_precision_envelope(true_positives, ranks), 0)
    return envelope[np.searchsorted(true_positives / object_count, recalls)]


def rank_true_positives(is_true_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `true_positives` and `ranks` at each true positive, where precision has its peaks."""
    ranks = np.flatnonzero(is_true_positive) + 1
    return np.arange(1, len(ranks) + 1), ranks


@dataclasses.dataclass(frozen=True)
class ThresholdSweep:
    """Metrics [T] of the detections at or above each distinct score, over all classes."""

    threshold: np.ndarray  # Descending.
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


def sweep_thresholds(classified: ClassifiedMatches, object_count: int) -> ThresholdSweep:
    scores = classified.matches["score"]
    # No threshold separates equal scores, so only the last of them is a candidate.
    indices = np.flatnonzero(np.diff(scores, append=-np.inf))
    true_positives, ranks = classified.is_true_positive.cumsum()[indices], indices + 1
    return ThresholdSweep(
        threshold=scores[indices],
        precision=true_positives / ranks,
        recall=true_positives / max(object_count, 1),
        f1=2 * true_positives / (ranks + object_count),
    )
