"""Adapts the finest FPN level and the anchors to objects that the experiment's cover poorly."""

import math
from collections.abc import Sequence

import numpy as np

from ctx_tf.configs.planning import rules
from ctx_tf.configs.planning.geometry import Geometry

_FINEST_LEVEL = 2
_RATIO_QUANTILES = (0.05, 0.95)


def choose_min_level(geometry: Geometry, default: int) -> int:
    is_tiny = geometry.median_object_size < rules.FINER_LEVEL_MEDIAN_SIZE
    return _FINEST_LEVEL if is_tiny else default


def choose_anchor_size(geometry: Geometry, min_level: int, default: float) -> float:
    """Shrinks the anchors by at most a third, because the largest ones shrink too."""
    smallest_anchor = default * 2**min_level
    is_covered = geometry.small_object_size >= rules.MIN_ANCHOR_COVERAGE * smallest_anchor
    return default if is_covered else round(default * 2 / 3, 1)


def choose_aspect_ratios(geometry: Geometry, default: Sequence[float]) -> list[float]:
    """Returns widths over heights: `default`, or ratios that span the objects' evenly."""
    heights, widths = geometry.statistics.compute_object_sizes().T
    log_ratios = np.log2(widths / heights)
    mismatches = np.abs(log_ratios[:, None] - np.log2(default)).min(axis=1)
    if np.mean(mismatches > math.log2(rules.MAX_RATIO_MISMATCH)) <= rules.MAX_UNCOVERED_SHARE:
        return list(default)
    low, high = np.quantile(log_ratios, _RATIO_QUANTILES)
    count = min(math.ceil(high - low) + 1, rules.MAX_ASPECT_RATIOS)
    centers = low + (np.arange(count) + 0.5) * (high - low) / count
    return sorted({float(f"{2**center:.2g}") for center in centers})
