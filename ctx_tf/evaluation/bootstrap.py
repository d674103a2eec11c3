"""A confidence interval for the difference in AP between two detectors."""

import collections
import dataclasses
from typing import Any

import numpy as np

from ctx_tf.evaluation.coco import match_boxes
from ctx_tf.evaluation.curves import interpolate_precision
from ctx_tf.evaluation.scored_split import ScoredSplit

_COCO_RECALLS = np.linspace(0, 1, 101)


@dataclasses.dataclass(frozen=True)
class Gain:
    """The candidate's box AP minus the baseline's, with its 95% confidence interval."""

    gain: float
    low: float
    high: float


def ap_gain(
    baseline: ScoredSplit, candidate: ScoredSplit, *, resamples: int = 300, seed: int = 0
) -> Gain:
    """A paired percentile bootstrap over images. It excludes the variance between seeds."""
    if _list_image_ids(baseline) != _list_image_ids(candidate):
        raise ValueError("A paired bootstrap needs the same images in baseline and candidate.")
    baseline_ap, candidate_ap = WeightedAP(baseline), WeightedAP(candidate)

    def compute_gain(image_weights: np.ndarray) -> float:
        return candidate_ap(image_weights) - baseline_ap(image_weights)

    count, rng = len(baseline.ground_truth), np.random.default_rng(seed)
    gains = [
        compute_gain(np.bincount(rng.integers(count, size=count), minlength=count))
        for _ in range(resamples)
    ]
    low, high = np.quantile(gains, [0.025, 0.975])
    return Gain(compute_gain(np.ones(count, int)), float(low), float(high))


class WeightedAP:
    """COCO box AP with repeated images. Matching runs once, and a call only accumulates."""

    def __init__(self, split: ScoredSplit) -> None:
        by_class = collections.defaultdict(list)
        for result in filter(None, match_boxes(split, ap_only=True).eval_imgs):
            by_class[result["category_id"]].append(result)
        self._rankings = [_ClassRanking(results) for results in by_class.values()]

    def __call__(self, image_weights: np.ndarray) -> float:
        """`image_weights` holds how often each image counts, along `split.argsort_images()`."""
        aps = [ap for ranking in self._rankings for ap in ranking.compute_aps(image_weights)]
        return float(np.mean(aps)) if aps else 0.0


class _ClassRanking:
    """One class's detections in order of descending score, from COCO's per-image results."""

    def __init__(self, results: list[dict[str, Any]]) -> None:
        results = sorted(results, key=lambda result: result["image_id"])

        def concatenate_column(key: str) -> np.ndarray:
            return np.concatenate([result[key] for result in results], axis=-1)

        def repeat_image_indices(key: str) -> np.ndarray:
            return np.repeat([x["image_id"] - 1 for x in results], [len(x[key]) for x in results])

        order = np.argsort(-concatenate_column("dtScores"), kind="stable")
        self._object_images = repeat_image_indices("gtIgnore")[concatenate_column("gtIgnore") == 0]
        self._detection_images = repeat_image_indices("dtScores")[order]
        # For each IoU threshold: the indices of the true positives and of the ignored detections,
        # and the number of ignored detections before each true positive.
        self._indices = []
        for is_matched, is_ignored in zip(
            concatenate_column("dtMatches") > 0, concatenate_column("dtIgnore") > 0, strict=True
        ):
            positives = np.flatnonzero((is_matched & ~is_ignored)[order])
            ignored = np.flatnonzero(is_ignored[order])
            self._indices.append((positives, ignored, np.searchsorted(ignored, positives)))

    def compute_aps(self, image_weights: np.ndarray) -> list[float]:
        """Returns the AP at each IoU threshold, or nothing if the sample lacks this class."""
        object_count = image_weights[self._object_images].sum()
        if not object_count:
            return []
        weights = image_weights[self._detection_images]
        cumulative_weights = weights.cumsum()
        aps = []
        for positives, ignored, ignored_before in self._indices:
            ignored_weights = np.append(0, weights[ignored].cumsum())[ignored_before]
            counts = weights[positives].cumsum(), cumulative_weights[positives] - ignored_weights
            aps.append(interpolate_precision(_COCO_RECALLS, *counts, object_count).mean())
        return aps


def _list_image_ids(split: ScoredSplit) -> list[int | str]:
    return [split.ground_truth[index].image_id for index in split.argsort_images()]
