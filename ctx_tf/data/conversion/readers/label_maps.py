"""Label maps, which have one integer for each pixel of a mask image."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from hotcoco import mask as coco_mask

from ctx_tf.data.conversion.errors import InvalidInputError, raise_as_invalid_input
from ctx_tf.data.conversion.readers.parsing import read_bytes
from ctx_tf.data.conversion.samples import Box
from ctx_tf.images import decoding
from ctx_tf.structures.mask_codec import Rle
from ctx_tf.utils import limits

type Window = tuple[slice, slice]  # rows, columns

EIGHT_NEIGHBORS = np.ones((3, 3), bool)

_VOID_INDEX, _VOID_COLOR = 255, 0xE0E0C0  # Pascal VOC's outline between objects
_MAX_ID_BESIDE_VOID = 32  # Beside larger values, 255 is the last step of a gray scale.
_MIN_BACKGROUND_BORDER_FRACTION = 0.9
_MIN_EQUAL_NEIGHBOR_FRACTION = 0.6


def read_label_map(path: Path) -> np.ndarray:
    """Returns [height, width] integers: gray values, palette indices, or colors as 0xRRGGBB.

    A transparent pixel is 0. Gray that is stored as RGB gives the gray value.
    """
    data = read_bytes(path, limits.MAX_IMAGE_BYTES)
    with (
        raise_as_invalid_input(decoding.CorruptImageError, decoding.ImageTooLargeError),
        decoding.translate_decoder_errors(),
    ):
        image = decoding.open_image(data)
        image.load()
    if len(image.getbands()) == 1:
        values = np.asarray(image)
        return values.astype(np.uint8) * 255 if values.dtype == bool else values
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), -1, 0)
    if np.array_equal(red, green) and np.array_equal(red, blue):
        values = red
    else:
        values = red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    if alpha.all():
        return values
    values = np.where(alpha > 0, values, 0)
    return values if values.any() else alpha  # Black on transparent has its shape in alpha.


def is_piecewise_constant(label_map: np.ndarray) -> bool:
    """Returns whether most pixels equal their left neighbor, which is rare in a photograph."""
    is_equal = label_map[:, 1:] == label_map[:, :-1]
    return bool(np.count_nonzero(is_equal) >= _MIN_EQUAL_NEIGHBOR_FRACTION * is_equal.size)


def list_values(label_map: np.ndarray) -> np.ndarray:
    """Returns the sorted distinct values. Only the first pixel of each run is sorted."""
    flat = label_map.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[:1]))


def clear_void(label_map: np.ndarray, must_touch_object: bool) -> np.ndarray:
    """Sets void pixels to 0. With `must_touch_object`, a void value on its own is an object."""
    from scipy import ndimage

    values = list_values(label_map)
    ids = values[(values != 0) & (values != _VOID_INDEX)]
    void = _VOID_INDEX if len(ids) and ids.max() <= _MAX_ID_BESIDE_VOID else _VOID_COLOR
    if void not in values:
        return label_map
    is_void = label_map == void
    cleared = np.where(is_void, 0, label_map)
    is_object = must_touch_object and not cleared[ndimage.binary_dilation(is_void)].any()
    return label_map if is_object else cleared


def find_border_value(label_map: np.ndarray) -> int:
    """Returns the value of nearly all border pixels, or 0 if there is none."""
    border = np.concatenate([label_map[0], label_map[-1], label_map[:, 0], label_map[:, -1]])
    values, counts = np.unique(border, return_counts=True)
    is_uniform = counts.max() >= _MIN_BACKGROUND_BORDER_FRACTION * len(border)
    return int(values[counts.argmax()]) if is_uniform else 0


def iterate_values(
    label_map: np.ndarray, check_solid: bool = True
) -> Iterator[tuple[int, Window, np.ndarray]]:
    """Yields each non-zero value, its enclosing window, and its bool mask in that window."""
    from scipy import ndimage

    values = list_values(label_map)
    if len(values) > limits.MAX_OBJECTS + 1:
        raise InvalidInputError(f"more objects than the limit of {limits.MAX_OBJECTS:,} an image")
    if check_solid:
        _check_not_interpolated(label_map, len(values))
    windows = ndimage.find_objects(np.searchsorted(values, label_map) + 1)
    for value, window in zip(values.tolist(), windows, strict=True):
        if value:
            yield value, window, label_map[window] == value


def _check_not_interpolated(label_map: np.ndarray, value_count: int) -> None:
    """Anti-aliasing and lossy compression add values that cover no block of 2 x 2 pixels."""
    corner = label_map[:-1, :-1]
    is_solid = corner == label_map[1:, 1:]
    is_solid &= (corner == label_map[:-1, 1:]) & (corner == label_map[1:, :-1])
    thin_count = value_count - len(list_values(corner[is_solid]))
    if thin_count > 2 and 2 * thin_count > value_count:
        raise InvalidInputError(
            f"{thin_count} of its {value_count} values occur only on edges, so it is anti-aliased "
            "or was compressed. Save one value for each object, and resize by nearest neighbor."
        )


def compute_rle_box(rle: Rle) -> Box:
    x, y, width, height = coco_mask.toBbox(rle).tolist()
    return x, y, x + width, y + height
