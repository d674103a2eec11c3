"""Decodes images inside a graph, with stock operations only.

The SavedModel and the input pipelines share this code, so they see the same pixels.
"""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from ctx_tf.images import graph_headers
from ctx_tf.images.decoding import JPEG_END_MARKER
from ctx_tf.images.graph_headers import read_bytes, read_integer, read_integers
from ctx_tf.images.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from ctx_tf.utils.limits import MAX_PIXELS

_MAGIC_NUMBERS = (b"\xff\xd8", b"\x89P", b"RI", b"BM", b"GI")  # JPEG, PNG, WebP, BMP, GIF
_JPEG_RATIOS = (1, 2, 4, 8)
_JPEG_START_OF_SCAN = b"\xff\xda"
_JPEG_PROBE = bytes(range(255)) * 4  # Arbitrary scan data, without a marker.
_GIF_INDEX_PALETTE = bytes(index for index in range(256) for _ in range(3))

type TargetSize = Callable[[tf.Tensor], tf.Tensor]
# The pixels, uint8 [h, w, 3], and the full height and width, int32 [2].
type DecodedImage = tuple[tf.Tensor, tf.Tensor]


@tf.autograph.experimental.do_not_convert
def decode_image(
    encoded: tf.Tensor, target_size: TargetSize, pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT
) -> DecodedImage:
    """Decodes a JPEG, PNG, WebP, BMP or GIF image and applies its EXIF orientation.

    Of an animated GIF or PNG, only the first frame is decoded.

    Args:
        encoded: A string scalar.
        target_size: Maps a height and width, int32 [2], to those that the caller will resize to.
        pixel_format: How 16-bit samples and transparency become 8-bit RGB.

    Returns:
        The pixels, uint8 [h, w, 3], and the upright image's full height and width, int32 [2].
        A JPEG of at least twice the target size is decoded at a half, a quarter or an eighth, so
        the pixels may be fewer than the size. They still span the whole image.

    Raises:
        tf.errors.InvalidArgumentError: The image is corrupt, of another format or too large.
    """
    with tf.device("/CPU:0"):
        matches = tf.equal(tf.strings.substr(encoded, 0, 2), _MAGIC_NUMBERS)
        with _assert_true(tf.reduce_any(matches), "not a JPEG, PNG, WebP, BMP or GIF image"):
            format_index = tf.argmax(tf.cast(matches, tf.int32), output_type=tf.int32)
        finders = (
            graph_headers.find_jpeg_exif,
            graph_headers.find_png_exif,
            graph_headers.find_webp_exif,
        )
        exif = tf.switch_case(format_index, [partial(x, encoded) for x in finders], lambda: "")
        orientation = tf.cond(
            tf.equal(exif, ""), lambda: 1, lambda: graph_headers.parse_orientation(exif)
        )

        pixels, size = tf.switch_case(
            format_index,
            [
                lambda: _decode_jpeg(encoded, orientation, target_size),
                lambda: _append_size(_decode_png(encoded, pixel_format)),
                lambda: _append_size(_decode_webp(encoded, pixel_format)),
                lambda: _append_size(_decode_bmp(encoded)),
                lambda: _append_size(_decode_gif(encoded, pixel_format)),
            ],
        )
        pixels = tf.cond(
            orientation > 1, lambda: _apply_orientation(pixels, orientation), lambda: pixels
        )
        return tf.ensure_shape(pixels, [None, None, 3]), _get_upright_size(size, orientation)


def _assert_true(condition: tf.Tensor, message: str) -> tf.control_dependencies:
    return tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message])])


def _assert_within_limit(size: tf.Tensor) -> tf.control_dependencies:
    pixel_count = tf.reduce_prod(tf.cast(size, tf.float64))
    return _assert_true(pixel_count <= MAX_PIXELS, f"the image has more than {MAX_PIXELS:,} pixels")


def _decode_pixels(encoded: tf.Tensor, channels: int = 3, dtype: tf.DType = tf.uint8) -> tf.Tensor:
    return tf.raw_ops.DecodeImage(
        contents=encoded, channels=channels, dtype=dtype, expand_animations=False
    )


def _append_size(pixels: tf.Tensor) -> DecodedImage:
    return pixels, tf.shape(pixels)[:2]


def _composite_alpha(pixels: tf.Tensor, background_level: int) -> tf.Tensor:
    """Maps uint8 [h, w, 4] to [h, w, 3], rounding as Pillow does."""
    colors, alpha = tf.split(tf.cast(pixels, tf.int32), [3, 1], axis=2)
    return tf.cast((colors * alpha + background_level * (255 - alpha) + 127) // 255, tf.uint8)


def _decode_jpeg(
    encoded: tf.Tensor, orientation: tf.Tensor, target_size: TargetSize
) -> DecodedImage:
    size = tf.io.extract_jpeg_shape(encoded)[:2]
    with _assert_within_limit(size):
        upright_size = _get_upright_size(size, orientation)
        max_ratio = tf.reduce_min(upright_size // target_size(upright_size))
        ratio_index = tf.reduce_sum(tf.cast(max_ratio >= _JPEG_RATIOS[1:], tf.int32))
        has_end_marker = tf.equal(tf.strings.substr(encoded, -2, 2), JPEG_END_MARKER)
        complete = tf.cond(has_end_marker, lambda: encoded, lambda: _restore_end_marker(encoded))

    def decode_at_ratio(ratio: int) -> tf.Tensor:
        pixels = tf.io.decode_jpeg(complete, 3, ratio, dct_method="INTEGER_ACCURATE")
        if ratio == 1:
            return pixels
        # The decoder rounds sizes up. A last row that lies mostly outside would shift the boxes.
        nearest = (size + ratio // 2) // ratio
        return pixels[: nearest[0], : nearest[1]]

    pixels = tf.switch_case(ratio_index, [partial(decode_at_ratio, x) for x in _JPEG_RATIOS])
    return pixels, size


def _restore_end_marker(encoded: tf.Tensor) -> tf.Tensor:
    """Appends the JPEG end marker, and rejects a file that lacks more than that."""

    def append_if_complete() -> tf.Tensor:
        # Given an early marker, the decoder fills the rest of the image with gray and reports no
        # error. Data inserted before the marker changes the pixels only in that case.
        complete = encoded + JPEG_END_MARKER
        probed = encoded + (_JPEG_PROBE + JPEG_END_MARKER)
        is_equal = tf.equal(tf.io.decode_jpeg(complete), tf.io.decode_jpeg(probed))
        with _assert_true(tf.reduce_all(is_equal), "the JPEG data is truncated"):
            return tf.identity(complete)

    # Many phones append data after the marker. Such files are not decoded three times.
    tail = tf.raw_ops.StringSplitV2(input=[encoded], sep=JPEG_END_MARKER).values[-1]
    pieces = tf.raw_ops.StringSplitV2(input=[tail], sep=_JPEG_START_OF_SCAN, maxsplit=1).values
    return tf.cond(tf.size(pieces) > 1, append_if_complete, lambda: encoded)


def _decode_png(encoded: tf.Tensor, pixel_format: PixelFormat) -> tf.Tensor:
    def scale_16_bits(channels: int) -> tf.Tensor:
        # Alpha always spans 16 bits.
        shifts = tf.constant([*[pixel_format.bit_depth - 8] * 3, 8][:channels], tf.uint16)
        samples = tf.bitwise.right_shift(_decode_pixels(encoded, channels, tf.uint16), shifts)
        return tf.cast(tf.minimum(samples, 255), tf.uint8)

    def decode_channels(channels: int) -> tf.Tensor:
        if pixel_format.bit_depth == 16:  # The decoder keeps the high byte.
            return _decode_pixels(encoded, channels)
        return tf.cond(
            tf.equal(read_integer(encoded, 24, tf.uint8), 16),
            lambda: scale_16_bits(channels),
            lambda: _decode_pixels(encoded, channels),
        )

    with _assert_within_limit(read_integers(encoded, 16, tf.int32, count=2, big_endian=True)):
        if (level := pixel_format.background_level) is None:
            return decode_channels(3)
        has_alpha_channel = read_integer(encoded, 25, tf.uint8) >= 4
        has_transparent_color = tf.not_equal(graph_headers.find_png_chunk(encoded, b"tRNS"), "")
        return tf.cond(
            has_alpha_channel | has_transparent_color,
            lambda: _composite_alpha(decode_channels(4), level),
            lambda: decode_channels(3),
        )


def _decode_webp(encoded: tf.Tensor, pixel_format: PixelFormat) -> tf.Tensor:
    size, is_animated = graph_headers.parse_webp_header(encoded)
    # TensorFlow 2.20 corrupts its heap when it decodes an animation that has no alpha.
    with _assert_within_limit(size), _assert_true(~is_animated, "animated WebP is not supported"):
        pixels = _decode_pixels(encoded, channels=0)
    if (level := pixel_format.background_level) is None:
        return pixels[:, :, :3]
    has_alpha = tf.equal(tf.shape(pixels)[2], 4)
    return tf.cond(has_alpha, lambda: _composite_alpha(pixels, level), lambda: pixels)


def _decode_bmp(encoded: tf.Tensor) -> tf.Tensor:
    # A negative height means that the rows run from the top.
    with _assert_within_limit(tf.abs(read_integers(encoded, 18, tf.int32, count=2))):
        pixels = _decode_pixels(encoded)

    def apply_palette() -> tf.Tensor:
        start = 14 + read_integer(encoded, 14, tf.int32)
        bgra = tf.reshape(read_integers(encoded, start, tf.uint8, count=1024), [256, 4])
        return tf.gather(tf.cast(bgra[:, 2::-1], tf.uint8), tf.cast(pixels[:, :, 0], tf.int32))

    # The stock decoder ignores the palette, and returns its indices as grays.
    has_palette = tf.equal(read_integer(encoded, 28, tf.uint16), 8)
    return tf.cond(has_palette, apply_palette, lambda: pixels)


def _decode_gif(encoded: tf.Tensor, pixel_format: PixelFormat) -> tf.Tensor:
    """The stock decoder expands every frame, at any size, and makes transparent pixels black.

    So it gets a new file: the first frame alone, at the origin, with indices for colors.
    """
    start, end, transparent_index = graph_headers.find_gif_frame(encoded)
    offset, frame_size = tf.unstack(
        tf.reshape(read_integers(encoded, start + 1, tf.uint16, 4), [2, 2])
    )
    # Like Pillow, this enlarges a canvas that the header understates.
    canvas_size = tf.maximum(read_integers(encoded, 6, tf.uint16, 2), offset + frame_size)
    flags = read_integer(encoded, start + 9, tf.uint8)
    local_palette_bytes = graph_headers.get_gif_palette_bytes(flags)
    data_start = start + 10 + local_palette_bytes
    size_bytes = read_bytes(encoded, start + 5, 4)
    header = [b"GIF89a", size_bytes, b"\xf7\0\0" + _GIF_INDEX_PALETTE + b",\0\0\0\0", size_bytes]
    interlace_flag = tf.where(flags & 0x40 > 0, b"\x40", b"\0")
    is_frame = tf.equal(read_bytes(encoded, start, 1), b",") & (end > 0)
    with _assert_true(is_frame, "the first frame of the GIF is truncated, corrupt or too long"):
        checked_size = tf.identity(canvas_size)
    with _assert_within_limit(checked_size):
        data = read_bytes(encoded, data_start, end - data_start)
        indices = _decode_pixels(tf.strings.join([*header, interlace_flag, data, b";"]))[:, :, 0]

    palette_start = tf.where(local_palette_bytes > 0, start + 10, 13)
    palette = tf.reshape(read_integers(encoded, palette_start, tf.uint8, 768), [256, 3])
    if (level := pixel_format.background_level) is not None:
        palette = tf.where(tf.equal(tf.range(256), transparent_index)[:, None], level, palette)
    paddings = tf.stack([offset, canvas_size - offset - frame_size], axis=1)[::-1]
    indices = tf.pad(
        tf.cast(indices, tf.int32), paddings, constant_values=tf.maximum(transparent_index, 0)
    )
    return tf.gather(tf.cast(palette, tf.uint8), indices)


def _get_upright_size(size: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.where(orientation > 4, size[::-1], size), [2])


def _apply_orientation(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Orientations 1 to 4 flip no axis, x, both and y. 5 to 8 do the same after a transpose."""
    pixels = tf.transpose(pixels, tf.where(orientation > 4, [1, 0, 2], [0, 1, 2]))
    flips = tf.gather([[0, 0], [0, 1], [1, 1], [1, 0]], (orientation - 1) % 4)
    return tf.reverse(pixels, tf.where(flips > 0)[:, 0])
