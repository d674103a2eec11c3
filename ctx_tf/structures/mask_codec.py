"""Converts instance masks between COCO run-length encodings (RLE), arrays and PNG files.

Writing masks is most of a conversion's work, so its cost follows the size of the object and not
the size of the image.
"""

import functools
import io
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from hotcoco import mask as coco_mask
from PIL import Image

type Rle = dict[str, Any]

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ZLIB_HEADER = b"\x78\x01"
_FINAL_DEFLATE_BLOCK = b"\x03\x00"  # Empty.
_ADLER_MODULUS = 65521


def array_to_rle(mask: np.ndarray) -> Rle | None:
    """None for an empty mask. `mask` is [height, width], and is set where it is not zero."""
    return coco_mask.encode(np.asfortranarray(mask != 0).view(np.uint8)) if mask.any() else None


def polygons_to_rle(polygons: Sequence[np.ndarray], height: int, width: int) -> Rle:
    """Returns the union of polygons, each [points, 2] as x, y in pixels, as COCO rasterizes it."""
    # Rasterizing takes memory in proportion to the perimeter, so distant points are clipped.
    limit = 4 * max(height, width)
    rles = [
        coco_mask.fr_poly(polygon.clip(-limit, limit).ravel().tolist(), height, width)
        for polygon in polygons
    ]
    return rles[0] if len(rles) == 1 else coco_mask.merge(rles)


def png_to_rle(png: bytes) -> Rle | None:
    with Image.open(io.BytesIO(png), formats=["PNG"]) as image:
        gray = image if image.mode in ("L", "P") else image.convert("L")
        if (bounds := gray.getbbox()) is None:
            return None
        left, top, right, bottom = bounds
        # Only the columns that the object covers are encoded.
        columns = np.zeros((gray.height, right - left), np.uint8, order="F")
        columns[top:bottom] = np.asarray(gray.crop(bounds)) != 0
    runs = decode_run_lengths(coco_mask.encode(columns)["counts"]).tolist()
    runs[0] += left * gray.height
    if trailing := (gray.width - right) * gray.height:
        runs.append(trailing + (runs.pop() if len(runs) % 2 else 0))
    return coco_mask.fr_py_objects(
        {"size": [gray.height, gray.width], "counts": runs}, gray.height, gray.width
    )


def compute_rle_area(rle: Rle) -> int:
    return int(coco_mask.area(rle))


def decode_run_lengths(counts: bytes) -> np.ndarray:
    """Returns the runs in an RLE's compressed `counts`: unset first, in column-major order."""
    codes = np.frombuffer(counts, np.uint8).astype(np.int64) - ord("0")
    # A number has 5 bits per character, lowest first. Bit 5 means that more characters follow.
    ends = (codes < 32).nonzero()[0]
    if not len(ends) or ends[-1] != len(codes) - 1:
        raise ValueError("the counts of a mask are not a COCO run-length encoding")
    starts = np.concatenate([[0], ends[:-1] + 1])
    digits = codes & 31
    digits[ends] -= (digits[ends] & 16) << 1
    digit_indices = np.arange(len(codes)) - starts.repeat(ends - starts + 1)
    runs = np.add.reduceat(digits << 5 * digit_indices, starts)
    # From the fourth on, each number is the difference from the run two before it.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def rle_to_array(rle: Rle) -> np.ndarray:
    """Returns bool [height, width]."""
    runs = decode_run_lengths(rle["counts"])
    return _expand_runs(runs).reshape(rle["size"][::-1]).T


def sample_rle(rle: Rle, box: np.ndarray, size: int) -> np.ndarray:
    """Samples a mask on a grid over `box` (ymin, xmin, ymax, xmax), as bool [size, size]."""
    fractions = (np.arange(size)[:, None] + 0.5) / size
    rows, columns = (box[:2] + fractions * (box[2:] - box[:2])).astype(np.int64).T
    run_ends = decode_run_lengths(rle["counts"]).cumsum()
    return run_ends.searchsorted(rows[:, None] + columns * rle["size"][0], side="right") % 2 == 1


def rle_to_png(rle: Rle | None, height: int, width: int) -> bytes:
    """Returns a PNG that decodes to 0 and 1, as the Model Garden's do. None gives all 0.

    One bit per pixel, with a palette of those two grays, leaves an eighth as much to compress.
    """
    row_bytes = 1 + (width + 7) // 8  # Each row starts with its filter type, 0.
    x, y, box_width, box_height = map(int, coco_mask.to_bbox(rle)) if rle else (0, 0, 0, 0)
    rows = np.zeros((box_height, row_bytes), np.uint8)
    if rle and box_height:
        left = x - x % 8
        bits = np.packbits(_decode_window(rle, y, left, box_height, x + box_width - left), axis=1)
        rows[:, 1 + left // 8 : 1 + left // 8 + bits.shape[1]] = bits
    pixel_data = _compress_padded(rows.tobytes(), y, height - y - box_height, row_bytes)
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 3, 0, 0, 0),
        b"PLTE\0\0\0\1\1\1",
        b"IDAT" + pixel_data,
        b"IEND",
    ]
    return _PNG_SIGNATURE + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def _expand_runs(runs: np.ndarray) -> np.ndarray:
    is_set = np.zeros(len(runs), bool)
    is_set[1::2] = True
    return is_set.repeat(runs)


def _decode_window(rle: Rle, top: int, left: int, height: int, width: int) -> np.ndarray:
    """Returns a window that contains every set pixel, as bool [height, width]."""
    columns, rows = np.divmod(decode_run_lengths(rle["counts"]).cumsum(), rle["size"][0])
    ends = (columns - left) * height + np.minimum(np.maximum(rows - top, 0), height)
    ends = np.minimum(np.maximum(ends, 0), width * height)
    ends[1:] -= ends[:-1].copy()
    return np.ascontiguousarray(_expand_runs(ends).reshape(width, height).T)


def _compress_padded(data: bytes, rows_before: int, rows_after: int, row_bytes: int) -> bytes:
    """Returns a zlib stream of `data` between rows of zeros, which are not compressed again."""

    def update_adler32(checksum: int, row_count: int) -> int:
        high, low = divmod(checksum, 2**16)
        return (high + row_count * row_bytes * low) % _ADLER_MODULUS << 16 | low

    checksum = update_adler32(zlib.adler32(data, update_adler32(1, rows_before)), rows_after)
    before, after = (_deflate_zeros(count * row_bytes) for count in (rows_before, rows_after))
    blocks = [before, _deflate(data, level=1), after, _FINAL_DEFLATE_BLOCK]
    return b"".join([_ZLIB_HEADER, *blocks, struct.pack(">I", checksum)])


def _deflate(data: bytes, level: int) -> bytes:
    """Returns deflate blocks that end on a byte boundary, so that others can follow."""
    # A small window and hash table take less time to initialize.
    compressor = zlib.compressobj(level, wbits=-12, memLevel=5)
    return compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)


def _deflate_zeros(count: int) -> bytes:
    """Joins one cached piece for each hexadecimal digit of `count`."""
    sizes = (count & 15 << shift for shift in range(0, count.bit_length(), 4))
    return b"".join(_deflate_cached_zeros(size) for size in sizes if size)


@functools.cache
def _deflate_cached_zeros(count: int) -> bytes:
    return _deflate(bytes(count), level=6)
