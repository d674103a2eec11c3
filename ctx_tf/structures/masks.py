"""Pasting of a detector's box-relative masks into image coordinates.

An m x m mask covers its box exactly: the center of cell i lies at box_min + (i + 0.5) * size / m.
A pixel is set when its center is inside the box and the mask, sampled bilinearly there, is at
least `MASK_THRESHOLD`.
"""

import math
from typing import Any

import numpy as np
from hotcoco import mask as coco_mask

from ctx_tf.structures.detections import Detections

MASK_THRESHOLD = 0.5


def paste_mask(mask: np.ndarray, box: np.ndarray, height: int, width: int) -> np.ndarray:
    """Pastes probabilities [m, m] at `box` (ymin, xmin, ymax, xmax) into bool [height, width]."""
    top, left, patch = compute_mask_patch(mask, box, height, width)
    pasted = np.zeros((height, width), bool)
    pasted[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
    return pasted


def masks_to_rles(detections: Detections, height: int, width: int) -> list[dict[str, Any]]:
    """Encodes each pasted mask as JSON-ready COCO RLE, in time proportional to its box's area."""
    if detections.masks is None:
        raise ValueError("detections.masks is None.")
    return [
        _encode_rle(*compute_mask_patch(mask, box, height, width), height, width)
        for mask, box in zip(detections.masks, detections.boxes, strict=True)
    ]


def compute_mask_patch(
    mask: np.ndarray, box: np.ndarray, height: int, width: int
) -> tuple[int, int, np.ndarray]:
    """Returns the top, the left and the bool pixels of the image region that `box` covers."""
    ymin, xmin, ymax, xmax = box.tolist()
    top, rows = _interpolate_rows(mask.astype(np.float32), ymin, ymax, height)
    # Interpolating the columns last leaves the pixels in RLE's column-major order.
    left, columns = _interpolate_rows(np.ascontiguousarray(rows.T), xmin, xmax, width)
    return top, left, (columns >= MASK_THRESHOLD).T


def _interpolate_rows(
    cells: np.ndarray, low: float, high: float, pixel_count: int
) -> tuple[int, np.ndarray]:
    """Resamples `cells` over [low, high). Returns the first pixel's index and one row a pixel."""
    start = max(math.ceil(low - 0.5), 0)
    stop = min(math.ceil(high - 0.5), pixel_count)
    if stop <= start:
        return 0, cells[:0]
    centers = (np.arange(start, stop) + (0.5 - low)) * (len(cells) / (high - low)) - 0.5
    fractions, indices = np.modf(np.maximum(centers, 0))
    indices = indices.astype(np.intp)
    slopes = np.zeros_like(cells)
    slopes[:-1] = cells[1:] - cells[:-1]
    pixels = slopes.take(indices, axis=0)
    pixels *= fractions.astype(np.float32)[:, None]
    pixels += cells.take(indices, axis=0)
    return start, pixels


def _encode_rle(top: int, left: int, patch: np.ndarray, height: int, width: int) -> dict[str, Any]:
    row_count, column_count = patch.shape
    # A zero terminates each column, unless the patch spans the image and runs cross columns.
    stride = min(row_count + 1, height)
    pixels = np.zeros(column_count * stride + 2, bool)
    pixels[1:-1].reshape(column_count, stride)[:, :row_count] = patch.T
    columns, rows = np.divmod((pixels[1:] != pixels[:-1]).nonzero()[0], stride)
    transitions = (columns + left) * height + rows + top
    edges = np.concatenate([[0], transitions[transitions < height * width], [height * width]])
    runs = {"size": [height, width], "counts": (edges[1:] - edges[:-1]).tolist()}
    return {"size": [height, width], "counts": coco_mask.rle_to_string(runs)}
