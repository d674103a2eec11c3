import functools
import io
import math
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from ctx_tf.images.graph_decoding import decode_image
from ctx_tf.images.loading import load_upright_rgb
from ctx_tf.images.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.limits import MAX_PIXELS
from tests.data.sources import encode_png
from tests.images.encoders import encode_16_bit_png, encode_image

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
CUSTOM_FORMAT = PixelFormat(bit_depth=12, alpha="white")


@functools.cache
def trace_decoder(pixel_format):
    return tf.function(
        lambda x, shrink: decode_image(x, lambda size: tf.maximum(size // shrink, 1), pixel_format),
        input_signature=[tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.int32)],
        autograph=False,
    )


def run_decoder(encoded, shrink=1, pixel_format=DEFAULT_PIXEL_FORMAT):
    pixels, size = trace_decoder(pixel_format)(encoded, shrink)
    return pixels.numpy(), tuple(size.numpy())


def build_exif(orientation, order="<", kind="H"):
    """A maker tag, then the orientation as a SHORT (H) or a LONG (I)."""
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 2)
    maker = struct.pack(f"{order}HHI4s", 0x010F, 2, 4, b"abc\0")
    entry = struct.pack(f"{order}HHI{kind}", 0x0112, 3 if kind == "H" else 4, 1, orientation)
    return b"Exif\0\0" + head + maker + entry.ljust(12, b"\0") + bytes(4)


def assert_both_decode(encoded, expected, pixel_format=DEFAULT_PIXEL_FORMAT):
    np.testing.assert_array_equal(run_decoder(encoded, pixel_format=pixel_format)[0], expected)
    np.testing.assert_array_equal(load_upright_rgb(encoded, "image", pixel_format), expected)


def assert_matches_pillow(encoded, tolerance=0):
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))).convert("RGB"))
    pixels, size = run_decoder(encoded)
    assert size == expected.shape[:2]
    np.testing.assert_allclose(pixels.astype(int), expected.astype(int), atol=tolerance)


@pytest.mark.parametrize(
    ("format", "modes"),
    [
        ("JPEG", ["RGB", "L", "CMYK"]),
        ("PNG", ["RGB", "RGBA", "L", "LA", "P", "1"]),
        ("WEBP", ["RGB", "RGBA"]),
        ("BMP", ["RGB", "RGBA", "L", "P"]),
        ("GIF", ["P", "L"]),
    ],
)
def test_decode_image_matches_pillow(format, modes):
    image = Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0] | 1]))
    for mode in modes:
        source = image if "A" in mode else image.convert("RGB")
        assert_matches_pillow(
            encode_image(source.convert(mode), format), tolerance=int(mode == "CMYK")
        )


def test_decode_image_keeps_high_byte_by_default():
    gray = PIXELS[..., 0]
    pixels, _ = run_decoder(encode_image(Image.fromarray(gray.astype(np.uint16) * 257), "PNG"))
    np.testing.assert_array_equal(pixels, np.dstack([gray] * 3))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("order", ["<", ">"])
def test_decode_image_applies_every_orientation(format, order):
    for orientation in range(10):
        for kind in "HI":
            tags = build_exif(orientation, order, kind)
            assert_matches_pillow(encode_image(Image.fromarray(PIXELS), format, exif=tags))


def test_decode_image_ignores_chunks_after_end_of_png():
    chunk = b"eXIf" + build_exif(6)[6:]
    trailer = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    assert_both_decode(encode_png(PIXELS) + trailer, PIXELS)


def test_decode_image_finds_exif_after_other_segments_only():
    plain = encode_image(Image.fromarray(PIXELS), "JPEG")

    def build_segment(marker, payload):
        return struct.pack(">HH", marker, len(payload) + 2) + payload

    other_segments = build_segment(0xFFED, build_segment(0xFFE1, build_exif(3))) + build_segment(
        0xFFE1, bytes(65000)
    )
    upright, _ = run_decoder(plain)
    np.testing.assert_array_equal(run_decoder(plain[:2] + other_segments + plain[2:])[0], upright)
    rotated, _ = run_decoder(
        plain[:2] + other_segments + b"\xff" + build_segment(0xFFE1, build_exif(6)) + plain[2:]
    )
    np.testing.assert_array_equal(rotated, np.rot90(upright, -1))


@given(st.integers(6, 40), st.binary(max_size=40))
def test_decode_image_ignores_corrupt_exif(length, noise):
    pixels, size = run_decoder(
        encode_image(Image.fromarray(PIXELS), "JPEG", exif=build_exif(6)[:length] + noise)
    )
    assert pixels.shape[:2] == size
    assert sorted(size) == [24, 40]


@given(st.integers(200, 300), st.integers(200, 300), st.integers(1, 12), st.integers(1, 8))
def test_decode_image_keeps_positions_in_scaled_jpeg(height, width, shrink, orientation):
    stored = np.zeros((height, width), np.uint8)
    stored[height - 70 : height - 20, width - 90 : width - 20] = 255
    encoded = encode_image(
        Image.fromarray(stored), "JPEG", quality=100, exif=build_exif(orientation)
    )

    def compute_center(gray):
        weights = gray / gray.sum()
        return np.array([((axis + 0.5) * weights).sum() for axis in np.indices(gray.shape)])

    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))))
    pixels, size = run_decoder(encoded, shrink)
    ratio = max(r for r in (1, 2, 4, 8) if r <= shrink)
    assert size == upright.shape
    np.testing.assert_allclose(pixels.shape[:2], np.divide(size, ratio), atol=0.5)
    actual = compute_center(pixels[..., 0]) * size / pixels.shape[:2]
    np.testing.assert_allclose(actual, compute_center(upright), atol=ratio / 2)


def encode_with_false_size(format, side):
    """A small file whose header claims a huge image: decoding it would fail in another way."""
    options = {"WEBP lossless": {"lossless": True}, "WEBP extended": {"exif": build_exif(1)}}
    data = bytearray(
        encode_image(Image.fromarray(PIXELS), format.split()[0], **options.get(format, {}))
    )
    if format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    elif format == "PNG":
        struct.pack_into(">II", data, 16, side, side)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    elif format == "BMP":
        struct.pack_into("<ii", data, 18, side, -side)
    elif format == "WEBP":
        struct.pack_into("<HH", data, 26, side, side)
    elif format == "WEBP lossless":
        struct.pack_into("<I", data, 21, (side - 1) << 14 | (side - 1))
    elif format == "WEBP extended":
        data[24:30] = (side - 1).to_bytes(3, "little") * 2
    else:
        struct.pack_into("<HH", data, 6, side, side)
    return bytes(data)


@pytest.mark.parametrize(
    "format", ["JPEG", "PNG", "BMP", "GIF", "WEBP", "WEBP lossless", "WEBP extended"]
)
def test_decode_image_rejects_too_many_pixels_from_header(format):
    for side in (math.isqrt(MAX_PIXELS) + 1, 16383 if "WEBP" in format else 65000):
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"more than {MAX_PIXELS:,} pix"):
            run_decoder(encode_with_false_size(format, side))


def test_decode_image_reads_first_frame_or_rejects_animation():
    frames = {"save_all": True, "append_images": [Image.fromarray(255 - PIXELS)]}
    for format in ("GIF", "PNG"):
        assert_matches_pillow(encode_image(Image.fromarray(PIXELS), format, **frames))
    with pytest.raises(tf.errors.InvalidArgumentError, match="animated WebP"):
        run_decoder(encode_image(Image.fromarray(PIXELS), "WEBP", **frames))


@pytest.mark.parametrize("encoded", [b"", b"x", b"plain text"])
def test_decode_image_rejects_other_content(encoded):
    with pytest.raises(tf.errors.InvalidArgumentError, match="not a JPEG, PNG"):
        run_decoder(encoded)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "GIF"])
def test_decode_image_rejects_truncated_images(format):
    encoded = encode_image(Image.fromarray(PIXELS), format)
    for length in (3, len(encoded) // 2):
        with pytest.raises(tf.errors.InvalidArgumentError):
            run_decoder(encoded[:length])


def encode_gif(**options):
    return bytearray(encode_image(Image.fromarray(PIXELS).quantize(16), "GIF", **options))


def find_gif_descriptor(data):
    return data.index(b"," + struct.pack("<4H", 0, 0, 40, 24))


def test_decode_image_does_not_read_later_gif_frames():
    """Each later frame declares 4 billion pixels and has no data, so reading one would fail."""
    first = encode_gif()
    later = b"," + struct.pack("<4HB", 0, 0, 65000, 65000, 0) + b"\x02\0"
    expected = Image.open(io.BytesIO(first)).convert("RGB")
    assert_both_decode(bytes(first[:-1]) + later * 399 + b";", expected)


def test_decode_image_rejects_gif_frame_larger_than_its_header():
    data = encode_gif()
    struct.pack_into("<HH", data, find_gif_descriptor(data) + 5, 20000, 20000)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"more than {MAX_PIXELS:,} pixels"):
        run_decoder(bytes(data))
    with pytest.raises(UserError, match="more pixels than the limit"):
        load_upright_rgb(bytes(data), "image")


@pytest.mark.parametrize("canvas_size", [(1, 1), (60, 50)])
@pytest.mark.parametrize(
    "options",
    [
        {"interlace": False},
        {"transparency": 3, "comment": "x" * 600},
        {"include_color_table": True},
    ],
)
def test_decode_image_positions_gif_frame_as_pillow(canvas_size, options):
    data = encode_gif(**options)
    struct.pack_into("<HH", data, find_gif_descriptor(data) + 1, 5, 7)
    struct.pack_into("<HH", data, 6, *canvas_size)
    assert_matches_pillow(bytes(data))


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_decode_image_scales_16_bits_by_pixel_format(channel_count):
    samples = np.random.default_rng(0).integers(0, 5000, (6, 7, channel_count))
    has_alpha = channel_count % 2 == 0
    colors = np.broadcast_to(samples[..., : channel_count - has_alpha], (6, 7, 3))
    expected = np.minimum(colors // 16, 255)
    if has_alpha:
        samples[..., -1] = 65535
        samples[:2, :, -1], expected[:2] = 0, 255
    assert_both_decode(encode_16_bit_png(samples), expected, CUSTOM_FORMAT)
    assert_both_decode(encode_16_bit_png(samples), colors // 256)


@pytest.mark.parametrize(("format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA")])
def test_decode_image_composites_alpha_channel(format, mode):
    image = Image.fromarray(np.dstack([PIXELS, PIXELS[::-1, :, 0]])).convert(mode)
    colors, alpha = np.split(np.asarray(image.convert("RGBA"), float), [3], axis=2)
    expected = np.round(colors * alpha / 255 + 255 - alpha)
    assert_both_decode(encode_image(image, format, lossless=True), expected, CUSTOM_FORMAT)


@pytest.mark.parametrize(
    ("format", "mode", "color"),
    [("GIF", "P", 0), ("PNG", "P", 0), ("PNG", "L", 0), ("PNG", "RGB", (0, 0, 0))],
)
def test_decode_image_composites_transparent_color(format, mode, color):
    gray = PIXELS[..., 0] // 64 * 60
    encoded = encode_image(Image.fromarray(gray).convert(mode), format, transparency=color)
    assert_both_decode(encoded, np.dstack([np.where(gray, gray, 255)] * 3), CUSTOM_FORMAT)


@pytest.mark.parametrize(
    ("format", "mode"),
    [("PNG", "1"), ("PNG", "P"), ("PNG", "RGB"), ("WEBP", "RGB"), ("BMP", "RGB")],
)
def test_decode_image_leaves_opaque_8_bit_images_unchanged(format, mode):
    encoded = encode_image(Image.fromarray(PIXELS).convert(mode), format)
    assert_both_decode(encoded, Image.open(io.BytesIO(encoded)).convert("RGB"), CUSTOM_FORMAT)


@pytest.mark.parametrize("progressive", [False, True])
def test_decode_image_accepts_jpeg_that_lacks_only_end_marker(progressive):
    encoded = encode_image(Image.fromarray(PIXELS), "JPEG", progressive=progressive)
    expected = Image.open(io.BytesIO(encoded))
    # An embedded preview has an end marker of its own.
    with_preview = (
        encoded[:2] + struct.pack(">HH", 0xFFED, len(encoded) + 2) + encoded + encoded[2:]
    )
    for data in (encoded[:-2], encoded[:-1], with_preview[:-2], encoded + b"trailer"):
        assert_both_decode(data, expected)
    for data in (encoded[:-60], with_preview[:-60]):
        with pytest.raises(tf.errors.InvalidArgumentError):
            run_decoder(data)
        with pytest.raises(UserError, match="truncated"):
            load_upright_rgb(data, "image")
