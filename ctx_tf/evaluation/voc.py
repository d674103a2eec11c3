"""Pascal VOC's average precision, in its 11-point (2007) and all-point (since 2010) forms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ctx_tf.evaluation.curves import (
    compute_precision_envelope,
    interpolate_precision,
    rank_true_positives,
)
from ctx_tf.evaluation.matching import ClassifiedMatches

_ELEVEN_RECALLS = np.arange(11) / 10


def compute_voc_ap(
    classified: ClassifiedMatches, classes: Sequence[str], object_counts: np.ndarray
) -> dict[str, Any]:
    """Returns both forms for each class that has objects, and their means."""
    per_class = {}
    rankings = classified.split_by_class(len(classes))
    for name, is_true_positive, object_count in zip(classes, rankings, object_counts, strict=True):
        if object_count:
            counts = rank_true_positives(is_true_positive)
            precisions = interpolate_precision(_ELEVEN_RECALLS, *counts, object_count)
            per_class[name] = {
                "11_point": float(precisions.mean()),
                "all_point": float(compute_precision_envelope(*counts).sum() / object_count),
            }
    means = {
        form: float(np.mean([ap[form] for ap in per_class.values()])) if per_class else None
        for form in ("11_point", "all_point")
    }
    return {**means, "per_class": per_class}
