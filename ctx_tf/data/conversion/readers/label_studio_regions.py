"""The geometry of Label Studio's regions, whose coordinates are percentages of the image size."""

from typing import Any

import numpy as np

from ctx_tf.data.conversion.errors import InvalidInputError, raise_as_invalid_input
from ctx_tf.data.conversion.readers.label_maps import compute_rle_box
from ctx_tf.data.conversion.readers.parsing import (
    get_field,
    parse_number,
    parse_points,
    parse_stated_size,
)
from ctx_tf.data.conversion.readers.shapes import create_ellipse_polygon
from ctx_tf.data.conversion.samples import Instance, compute_enclosing_box, rotate_points
from ctx_tf.structures.mask_codec import array_to_rle
from ctx_tf.utils import limits

type Region = dict[str, Any]  # a result's `value`, with `original_width` and `original_height`

GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points", "rle")
UNSUPPORTED_KEYS = ("imageDataURL", "vertices", "sequence")  # Bitmask, Vector and video regions

_CHANNEL_COUNT = 4  # A brush mask is an RGBA canvas.


def parse_region(region: Region, name: str) -> Instance | None:
    """Returns the object in coordinates in [0, 1], or None if `region` encloses no area."""
    if key := next((key for key in UNSUPPORTED_KEYS if key in region), None):
        raise InvalidInputError(
            f"a region with {key!r} is not supported. Use a rectangle, polygon, ellipse or brush."
        )
    if "rle" in region:
        width, height = map(int, _get_size(region))
        if not (rle := array_to_rle(decode_brush(get_field(region, "rle", list), width, height))):
            return None
        xmin, ymin, xmax, ymax = compute_rle_box(rle)
        return Instance(name, (xmin / width, ymin / height, xmax / width, ymax / height), rle=rle)
    if "points" in region:
        points = parse_points(region["points"]) / 100
        return (
            Instance(name, compute_enclosing_box((points,)), (points,)) if len(points) > 2 else None
        )
    if "height" not in region and "radiusX" not in region and not region.get("rectanglelabels"):
        return None  # a keypoint

    # x, y is the pivot of the rotation: a rectangle's top left corner or an ellipse's center.
    pivot = _get_fractions(region, "x", "y")
    is_ellipse = "radiusX" in region
    if is_ellipse:
        points = create_ellipse_polygon(pivot, _get_fractions(region, "radiusX", "radiusY"))
    else:
        width_height = _get_fractions(region, "width", "height")
        points = np.multiply([(0, 0), (1, 0), (1, 1), (0, 1)], width_height) + pivot
    if degrees := parse_number(region.get("rotation") or 0):
        size = _get_size(region)
        points = rotate_points(points * size, degrees, np.multiply(pivot, size).tolist()) / size
    return Instance(name, compute_enclosing_box((points,)), (points,) if is_ellipse else ())


def decode_brush(encoded: list[Any], width: int, height: int) -> np.ndarray:
    """Returns the mask, [height, width] bool, from the bytes of a brush region's `rle`.

    The bit stream starts with the value count (32 bits), the bits per value - 1 (5 bits) and four
    widths of a length field - 1 (4 bits each). Each block then has a repeat flag (1 bit), the
    index of a width (2 bits), its length - 1, and either one value or `length` values.
    """
    if not 0 < width * height <= limits.MAX_PIXELS:
        raise InvalidInputError(f"a mask must have 1 to {limits.MAX_PIXELS:,} pixels")
    with raise_as_invalid_input(TypeError, ValueError):
        stream = _BitStream(bytes(encoded))
    value_count, value_bits = stream.read(32), stream.read(5) + 1
    length_bits = [stream.read(4) + 1 for _ in range(4)]
    if value_count != width * height * _CHANNEL_COUNT:
        raise InvalidInputError(f"its rle has {value_count} values, not {width}x{height}x4")
    values, run_ends, position = [], [0], 0
    while position < value_count:
        is_repeat = stream.read(1)
        length = stream.read(length_bits[stream.read(2)]) + 1
        for run_length in [length] if is_repeat else [1] * length:
            values.append(stream.read(value_bits))
            position += run_length
            run_ends.append(min(position, value_count))
    # Alpha is the last channel, so a run has one alpha value for each pixel that ends in it.
    alpha_counts = np.diff(np.array(run_ends) // _CHANNEL_COUNT)
    alphas = np.array(values)
    is_set = 2 * alphas > alphas[alpha_counts > 0].max()  # The edge of a stroke is anti-aliased.
    return is_set.repeat(alpha_counts).reshape(height, width)


class _BitStream:
    """Reads unsigned integers, most significant bit first."""

    def __init__(self, data: bytes) -> None:
        self._bits = format(int.from_bytes(data), f"0{8 * len(data)}b")
        self._position = 0

    def read(self, bit_count: int) -> int:
        start, self._position = self._position, self._position + bit_count
        if self._position > len(self._bits):
            raise InvalidInputError("its rle is truncated")
        return int(self._bits[start : self._position], 2)


def _get_fractions(region: Region, *keys: str) -> list[float]:
    return [parse_number(get_field(region, key)) / 100 for key in keys]


def _get_size(region: Region) -> tuple[float, float]:
    if size := parse_stated_size(region.get("original_width"), region.get("original_height")):
        return size
    raise InvalidInputError("a rotated or brush region needs original_width and original_height")
