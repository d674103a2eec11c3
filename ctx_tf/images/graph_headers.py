"""Parses the headers of encoded images inside a graph.

A read past the end gives zeros, so corrupt metadata never invalidates a readable image.
"""

from collections.abc import Callable

import tensorflow as tf

# Bounds the time spent on a file of tiny blocks. A GIF frame of 64 MB still has fewer.
MAX_BLOCKS = 2**18

_EXIF_PREFIX = b"Exif\0\0"
_ORIENTATION_TAG = 0x0112
_GIF_HEADER_BYTES = 13
_GIF_EXTENSION, _GIF_GRAPHIC_CONTROL = 0x21, 0xF9

# Maps a block's offset to whether it is the one searched for, and to its size (0 ends the search).
type BlockReader = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def read_bytes(data: tf.Tensor, start: tf.Tensor | int, length: tf.Tensor | int) -> tf.Tensor:
    """Returns up to `length` bytes of a string scalar."""
    start = tf.minimum(tf.maximum(start, 0), tf.strings.length(data))
    return tf.strings.substr(data, start, length)


def read_integers(
    data: tf.Tensor, start: tf.Tensor | int, dtype: tf.DType, count: int, big_endian: bool = False
) -> tf.Tensor:
    """Returns `count` integers stored as `dtype`, as int32 [count]."""
    length = count * dtype.size
    padded = tf.strings.substr(read_bytes(data, start, length) + b"\0" * length, 0, length)
    values = tf.io.decode_raw(padded, dtype, little_endian=not big_endian)
    return tf.cast(tf.reshape(values, [count]), tf.int32)


def read_integer(
    data: tf.Tensor, start: tf.Tensor | int, dtype: tf.DType, big_endian: bool = False
) -> tf.Tensor:
    return tf.squeeze(read_integers(data, start, dtype, 1, big_endian), 0)


def find_jpeg_exif(encoded: tf.Tensor) -> tf.Tensor:
    """Returns the EXIF block, or an empty string."""

    def read_segment(start: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        marker, length = tf.unstack(read_integers(encoded, start, tf.uint16, 2, big_endian=True))
        has_prefix = tf.equal(read_bytes(encoded, start + 4, 6), _EXIF_PREFIX)
        # A marker may follow fill bytes. No metadata comes after the start of the scan.
        size = tf.where(tf.equal(marker, 0xFFFF), 1, length + 2)
        is_last = (marker < 0xFFC0) | tf.equal(marker, 0xFFDA)
        return tf.equal(marker, 0xFFE1) & has_prefix, tf.where(is_last, 0, size)

    return _find_block(encoded, read_segment, first_offset=2, header_bytes=4)


def find_png_chunk(encoded: tf.Tensor, chunk_type: bytes) -> tf.Tensor:
    """Returns the chunk's data and checksum, or an empty string."""

    def read_chunk(start: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        length = read_integer(encoded, start, tf.int32, big_endian=True)
        stored_type = read_bytes(encoded, start + 4, 4)
        is_last = tf.equal(stored_type, b"IEND")
        return tf.equal(stored_type, chunk_type), tf.where(is_last, 0, length + 12)

    return _find_block(encoded, read_chunk, first_offset=8, header_bytes=8)


def find_png_exif(encoded: tf.Tensor) -> tf.Tensor:
    return find_png_chunk(encoded, b"eXIf")


def find_webp_exif(encoded: tf.Tensor) -> tf.Tensor:
    def read_chunk(start: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        length = read_integer(encoded, start + 4, tf.int32)
        return tf.equal(read_bytes(encoded, start, 4), b"EXIF"), length + length % 2 + 8

    return _find_block(encoded, read_chunk, first_offset=12, header_bytes=8)


def parse_webp_header(encoded: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the width and height, int32 [2], and whether the image is animated."""
    chunk_type = read_bytes(encoded, 12, 4)
    lossy = read_integers(encoded, 26, tf.uint16, 2) % 2**14
    lossless = read_integer(encoded, 21, tf.int32) // [1, 2**14] % 2**14 + 1
    canvas = read_integers(encoded, 23, tf.int32, 2) // [2**8, 1] % 2**24 + 1
    is_extended = tf.equal(chunk_type, b"VP8X")
    size = tf.where(is_extended, canvas, tf.where(tf.equal(chunk_type, b"VP8L"), lossless, lossy))
    return size, is_extended & (read_integer(encoded, 20, tf.uint8) & 2 > 0)


def get_gif_palette_bytes(flags: tf.Tensor) -> tf.Tensor:
    """Returns the size of the palette that a screen or image descriptor's `flags` declare."""
    return flags // 128 * tf.bitwise.left_shift(6, flags % 8)


def find_gif_frame(encoded: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Locates the first frame.

    Returns:
        The offset of its image descriptor; the offset after its data, or -1 if the file or
        `MAX_BLOCKS` ends first; and its transparent palette index, or -1.
    """
    data = tf.io.decode_raw(encoded + b"\0", tf.uint8)
    last = tf.size(data) - 1

    def read_byte(offset: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(data, tf.minimum(offset, last)), tf.int32)

    def skip_extension_block(
        offset: tf.Tensor, is_inside: tf.Tensor, transparent_index: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """An extension is 2 bytes, then blocks that start with their size, then an empty block."""
        size, label, _, flags, _, _, index = tf.unstack(read_byte(offset + list(range(7))))
        has_index = ~is_inside & tf.equal(label, _GIF_GRAPHIC_CONTROL) & (flags % 2 > 0)
        next_offset = offset + tf.where(is_inside, size + 1, 2)
        return next_offset, ~is_inside | (size > 0), tf.where(has_index, index, transparent_index)

    start, _, transparent_index = tf.while_loop(
        lambda offset, is_inside, _: is_inside | tf.equal(read_byte(offset), _GIF_EXTENSION),
        skip_extension_block,
        (_GIF_HEADER_BYTES + get_gif_palette_bytes(read_byte(10)), False, -1),
        maximum_iterations=MAX_BLOCKS,
    )
    # The descriptor has 10 bytes. Its palette and the LZW code size come before the blocks.
    (end,) = tf.while_loop(
        lambda offset: read_byte(offset) > 0,
        lambda offset: (offset + read_byte(offset) + 1,),
        (start + 11 + get_gif_palette_bytes(read_byte(start + 9)),),
        maximum_iterations=MAX_BLOCKS,
    )
    is_complete = (end < last) & tf.equal(read_byte(end), 0)
    return start, tf.where(is_complete, end + 1, -1), transparent_index


def parse_orientation(exif: tf.Tensor) -> tf.Tensor:
    """Returns the orientation in an EXIF block's first directory: an int32 scalar from 1 to 8."""
    tiff = tf.strings.regex_replace(exif, r"^(Exif\x00\x00)+", "")
    data = tf.concat([tf.cast(tf.io.decode_raw(tiff, tf.uint8), tf.int32), [0]], 0)
    big_endian = tf.equal(data[0], ord("M"))

    def read_field(starts: tf.Tensor | int, length: int) -> tf.Tensor:
        offsets = tf.where(big_endian, list(range(length))[::-1], list(range(length)))
        indices = tf.clip_by_value(tf.expand_dims(starts, -1) + offsets, 0, tf.size(data) - 1)
        return tf.reduce_sum(tf.gather(data, indices) * [256**i for i in range(length)], -1)

    directory = read_field(4, 4)
    entries = directory + 2 + 12 * tf.range(read_field(directory, 2))
    # The value should be a SHORT (type 3), but some writers store a LONG.
    is_short = tf.equal(read_field(entries + 2, 2), 3)
    values = tf.where(is_short, read_field(entries + 8, 2), read_field(entries + 8, 4))
    valid = tf.equal(read_field(entries, 2), _ORIENTATION_TAG) & (values <= 8)
    return tf.maximum(tf.reduce_max(tf.where(valid, values, 1)), 1)


def _find_block(
    encoded: tf.Tensor, read_block: BlockReader, first_offset: int, header_bytes: int
) -> tf.Tensor:
    """Returns the content of the first block that `read_block` accepts, or an empty string."""
    end = tf.strings.length(encoded)
    start, is_match, size = tf.while_loop(
        lambda start, is_match, size: ~is_match & (size > 0) & (size < end - start),
        lambda start, is_match, size: (start + size, *read_block(start + size)),
        (tf.constant(0), tf.constant(False), tf.constant(first_offset)),
        maximum_iterations=MAX_BLOCKS,
    )
    return read_bytes(encoded, start + header_bytes, tf.where(is_match, size - header_bytes, 0))
