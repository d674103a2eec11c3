"""Conversion of a detector's box-relative masks to polygons.

A polygon is float [P, 2] with P >= 3, as x, y in pixels, without a repeated closing vertex.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ctx_tf.structures.masks import MASK_THRESHOLD

_TOLERANCE_IN_CELLS = 0.15  # The largest deviation of a simplified polygon from the contour.
_MAX_SNAP_FRACTION = 0.04  # Of a box's side: about one cell of a 28 x 28 mask.


def trace_polygons(mask: np.ndarray, xyxy: np.ndarray) -> list[np.ndarray]:
    """Returns one polygon for each connected region that `paste_mask` would set.

    A hole is joined to its region's outline by a bridge of zero width.

    Args:
        mask: Probabilities [m, m].
        xyxy: The box as xmin, ymin, xmax, ymax.
    """
    import contourpy  # Only mask models need it.

    mask_size = len(mask)
    grid = np.concatenate([[0], np.arange(mask_size) + 0.5, [mask_size]])
    generator = contourpy.contour_generator(
        grid, grid, np.pad(mask, 1, "edge"), fill_type=contourpy.FillType.OuterOffset
    )
    origin, cell_size = xyxy[:2], (xyxy[2:] - xyxy[:2]) / mask_size
    polygons = []
    for points, offsets in zip(*generator.filled(MASK_THRESHOLD, np.inf), strict=True):
        outline, *holes = (_simplify_ring(ring[:-1]) for ring in np.split(points, offsets[1:-1]))
        if len(outline) >= 3:
            rings = [outline, *(hole for hole in holes if len(hole) >= 3)]
            polygons.append(origin + join_polygons(rings) * cell_size)
    return polygons


def _simplify_ring(ring: np.ndarray) -> np.ndarray:
    import cv2  # Slow to import.

    simplified = cv2.approxPolyDP(ring.astype(np.float32), _TOLERANCE_IN_CELLS, closed=True)
    return simplified.reshape(-1, 2).astype(np.float64)


def compute_area(polygon: np.ndarray) -> float:
    x, y = polygon.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def join_polygons(polygons: Sequence[np.ndarray]) -> np.ndarray:
    """Returns one polygon of the same area, by zero-width bridges between the nearest vertices."""

    def join_pair(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        distances = np.square(first[:, None] - second).sum(axis=2)
        i, j = np.unravel_index(distances.argmin(), distances.shape)
        return np.concatenate([first[: i + 1], second[j:], second[: j + 1], first[i:]])

    return functools.reduce(join_pair, polygons)


def extend_to_box(polygons: Sequence[np.ndarray], xyxy: np.ndarray) -> list[np.ndarray]:
    """Makes polygons touch each side of their box, for formats that derive the box from them.

    The vertex nearest to a side moves onto it. Across a larger gap a zero-width spur is added
    instead, which leaves the area unchanged.
    """
    extended = [polygon.copy() for polygon in polygons]
    for side, coordinate in enumerate(xyxy):
        axis = side % 2
        gaps = [np.abs(polygon[:, axis] - coordinate) for polygon in extended]
        part = int(np.argmin([gap.min() for gap in gaps]))
        polygon, index = extended[part], gaps[part].argmin()
        if gaps[part][index] > _MAX_SNAP_FRACTION * (xyxy[axis + 2] - xyxy[axis]):
            polygon = extended[part] = np.insert(polygon, [index, index], polygon[index], axis=0)
            index += 1
        polygon[index, axis] = coordinate
    return extended
