"""Tells instance masks from semantic masks, by how often a value covers separate regions."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.label_maps import EIGHT_NEIGHBORS, Window

FORMAT_CHOICE = (
    "Pass --format=semantic-masks if each connected region is an object, or --format=masks if "
    "each value is one object."
)

_MIN_PART_FRACTION = 0.1  # of the largest part of a value; a smaller part is noise
# The fraction of values with separate parts from which masks are taken to be semantic.
_MAX_FRAGMENTED_NUMBERED, _MAX_FRAGMENTED_ARBITRARY = 1 / 3, 0.15


@dataclasses.dataclass(frozen=True, slots=True)
class ValueStatistics:
    path: Path
    values: frozenset[int]
    fragmented_values: list[int]  # those with parts that background separates


def compute_statistics(
    path: Path, label_map: np.ndarray, regions: Sequence[tuple[int, Window, np.ndarray]]
) -> ValueStatistics:
    """Parts that another object connects are not separate: that object occludes this one."""
    from scipy import ndimage

    components, _ = ndimage.label(label_map != 0, EIGHT_NEIGHBORS)
    fragmented_values = []
    for value, window, patch in regions:
        areas = np.sort(np.bincount(components[window][patch]))
        if areas[:-1].sum() >= _MIN_PART_FRACTION * areas[-1]:
            fragmented_values.append(value)
    return ValueStatistics(path, frozenset(value for value, *_ in regions), fragmented_values)


def check_values_are_objects(statistics: Sequence[ValueStatistics], log: ConversionLog) -> None:
    """Logs a problem if values are too often in separate parts to be single objects.

    A binary mask may have none. Masks that number their objects have nested sets of values,
    which semantic masks rarely do, so they may have more than masks with arbitrary values.
    """
    if not (fragmented := [item for item in statistics if item.fragmented_values]):
        return
    value_sets = sorted({item.values for item in statistics}, key=len)
    if len(value_sets[-1]) == 1:
        max_fraction = 0.0
    elif all(smaller <= larger for smaller, larger in itertools.pairwise(value_sets)):
        max_fraction = _MAX_FRAGMENTED_NUMBERED
    else:
        max_fraction = _MAX_FRAGMENTED_ARBITRARY
    fragmented_count = sum(len(item.fragmented_values) for item in fragmented)
    value_count = sum(len(item.values) for item in statistics)
    if fragmented_count > max_fraction * value_count:
        log.problem(
            fragmented[0].path,
            f"the value {fragmented[0].fragmented_values[0]} covers separate regions, as do "
            f"{fragmented_count:,} of the {value_count:,} values in all masks, so they may be "
            f"semantic or binary masks. {FORMAT_CHOICE}",
        )
    for item in fragmented:
        values = ", ".join(map(str, item.fragmented_values))
        log.repair(item.path, "separate regions of one mask value read as one object", values)
