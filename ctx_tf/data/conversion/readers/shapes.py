"""Conversion of the shapes that labelling tools draw into instances."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from hotcoco import mask as coco_mask
from PIL import Image

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.samples import Instance, compute_enclosing_box
from ctx_tf.structures.mask_codec import Rle, polygons_to_rle
from ctx_tf.utils import limits

_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64).view(float).reshape(-1, 2)


def create_ellipse_polygon(center: Sequence[float], radii: Sequence[float]) -> np.ndarray:
    """Returns [64, 2] vertices as x, y. The axes of the ellipse are parallel to the image's."""
    return np.add(center, _UNIT_CIRCLE * radii)


def paste_mask_patch(
    patch: Image.Image, corner: tuple[int, int], size: tuple[float, float] | None
) -> Rle | None:
    """Returns a mask of `size` (width, height) with the top left of `patch` at `corner` (x, y)."""
    if size is None or min(size) < 1 or size[0] * size[1] > limits.MAX_PIXELS:
        raise InvalidInputError(f"a mask needs the width and height of its image; got {size}")
    width, height = int(size[0]), int(size[1])
    left, top = max(corner[0], 0), max(corner[1], 0)
    right, bottom = min(corner[0] + patch.width, width), min(corner[1] + patch.height, height)
    if left >= right or top >= bottom:
        return None
    visible = np.asarray(patch.convert("L"))[top - corner[1] :, left - corner[0] :]
    columns = np.pad(visible[: bottom - top, : right - left].T != 0, ((0, 0), (1, 1)))
    # The runs come from the patch alone, so the cost does not depend on the size of the image.
    column_indices, row_indices = np.nonzero(np.diff(columns, axis=1))
    offsets, counts = np.unique(
        (left + column_indices) * height + top + row_indices, return_counts=True
    )
    if not len(offsets):
        return None
    # An offset occurs twice where a run continues from one column into the next.
    boundaries = offsets[(counts == 1) & (offsets < width * height)]
    runs = np.diff(boundaries, prepend=0, append=width * height).tolist()
    return coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width)


def merge_instances(parts: Sequence[Instance]) -> Instance:
    """Returns the union of the parts of one object, with the class and flags of the first."""
    if len(parts) == 1:
        return parts[0]
    box = compute_enclosing_box(tuple(np.reshape(part.box, (2, 2)) for part in parts))
    polygons = tuple(polygon for part in parts for polygon in part.polygons)
    if rles := [part.rle for part in parts if part.rle]:
        rles += [polygons_to_rle([polygon], *rles[0]["size"]) for polygon in polygons]
        return dataclasses.replace(parts[0], box=box, polygons=(), rle=coco_mask.merge(rles))
    return dataclasses.replace(parts[0], box=box, polygons=polygons)
