"""Chooses the input size and the tile scale."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from ctx_tf.configs.planning import rules
from ctx_tf.configs.planning.geometry import Geometry
from ctx_tf.data.statistics import DatasetStatistics

_STANDARD_ASPECT_RATIO, _MAX_ASPECT_RATIO = 4 / 3, 16.0
# Images that are more square than this quantile are limited by their short side.
_SQUARE_QUANTILE = 0.1


def _shape_input(statistics: DatasetStatistics, side: int) -> Geometry:
    """Returns an input of the images' shape. A wide one has the area of a 4:3 input of `side`."""
    ratios = statistics.image_sizes.max(axis=1) / statistics.image_sizes.min(axis=1)
    square_ratio, ratio = np.quantile(ratios, [_SQUARE_QUANTILE, 0.5]).clip(1, _MAX_ASPECT_RATIO)
    step = rules.SIDE_STEP
    long_side = step * round(side * math.sqrt(max(ratio / _STANDARD_ASPECT_RATIO, 1)) / step)
    short_side = step * math.ceil(long_side / square_ratio / step - 0.1)
    return Geometry(statistics, (min(short_side, side), long_side))


def choose_input_size(
    statistics: DatasetStatistics, preset: rules.Preset, is_affordable: Callable[[Geometry], bool]
) -> tuple[Geometry, str]:
    """Returns the geometry of whole images, and the reason for its size."""
    candidates: dict[int, Geometry] = {}
    reason = "the largest size of this experiment"
    for side in range(rules.MIN_SIDE, preset.max_side + 1, rules.SIDE_STEP):
        geometry = _shape_input(statistics, side)
        if candidates and np.median(geometry.image_scales) > rules.MAX_UPSCALING:
            reason = "the images are small"
            break
        candidates[side] = geometry
        if side < preset.default_side and geometry.small_object_size >= rules.LARGE_OBJECT_SIZE:
            reason = "reduced, since the objects are large"
            break
        if side >= preset.default_side and geometry.small_object_size >= rules.TARGET_OBJECT_SIZE:
            is_default = side == preset.default_side
            reason = "the images' shape" if is_default else "enlarged for the small objects"
            break
    side = max(candidates)
    while side > max(preset.budget_side, rules.MIN_SIDE) and not is_affordable(candidates[side]):
        smaller = side - rules.SIDE_STEP
        is_too_small = candidates[smaller].small_object_size < rules.MIN_OBJECT_SIZE
        if smaller < preset.default_side and is_too_small:
            break
        side, reason = smaller, "limited by the time budget"
    return candidates[side], reason


def get_tile_size(preset: rules.Preset) -> tuple[int, int]:
    return round(preset.default_side / _STANDARD_ASPECT_RATIO), preset.default_side


def choose_tiling(whole: Geometry, tile_size: tuple[int, int]) -> Geometry | None:
    """Returns None if the objects are large enough in `whole`, or if tiles would gain little."""
    if whole.small_object_size >= rules.TARGET_OBJECT_SIZE:
        return None
    # With the smallest input size, every image has the tile scale.
    native = dataclasses.replace(whole, input_size=(1, 1), tile_scale=1.0)
    scale = max(
        rules.TILED_MEDIAN_SIZE / native.median_object_size,
        rules.TARGET_OBJECT_SIZE / native.small_object_size,
    )
    tiled = Geometry(whole.statistics, tile_size, float(f"{min(scale, rules.MAX_TILE_SCALE):.2g}"))
    is_useful = tiled.small_object_size >= rules.MIN_TILING_GAIN * whole.small_object_size
    return tiled if is_useful else None
