"""Decodes images with Pillow into the same upright 8-bit RGB as `graph_decoding`."""

import contextlib
import io
import struct
import threading
import warnings
from collections.abc import Iterator

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile

from ctx_tf.images.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from ctx_tf.utils import limits

JPEG_FORMATS = ("JPEG", "MPO")  # Phones write MPO: a JPEG followed by previews.
JPEG_END_MARKER = b"\xff\xd9"

_FORMATS = ["JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF"]
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WARNING_FILTER_LOCK = threading.Lock()  # `catch_warnings` is not thread-safe.


class CorruptImageError(Exception):
    """The file cannot be decoded completely."""


class ImageTooLargeError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"more pixels than the limit of {limits.MAX_PIXELS:,}")


@contextlib.contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Turns the decoders' exceptions into `CorruptImageError` or `ImageTooLargeError`."""
    try:
        yield
    except ImageTooLargeError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError from error
    except Image.UnidentifiedImageError as error:
        raise CorruptImageError("not an image in a supported format") from error
    except (EOFError, OSError, SyntaxError, ValueError) as error:
        raise CorruptImageError(str(error).rstrip(".")) from error


def ignore_size_warning() -> warnings.catch_warnings:
    """`MAX_PIXELS` replaces Pillow's lower warning threshold, which aerial images exceed."""
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)


def open_image(data: bytes) -> ImageFile.ImageFile:
    """Parses the header and checks the size. Of an animation, only the first frame is loaded."""
    with _WARNING_FILTER_LOCK, ignore_size_warning():
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    check_pixel_count(image)
    return image


def check_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > limits.MAX_PIXELS:
        raise ImageTooLargeError


def find_jpeg_warning(data: bytes, mode: str) -> str | None:
    """Returns libjpeg's first warning or error, which Pillow hides. `mode` is Pillow's."""
    try:
        # The smallest scale still reads every block.
        colorspace = "CMYK" if mode == "CMYK" else "GRAY"
        simplejpeg.decode_jpeg(data, colorspace, min_height=1, min_width=1)
    except ValueError as error:
        return str(error)
    return None


def restore_jpeg_end_marker(data: bytes) -> bytes:
    """Appends the end marker to a JPEG that lacks nothing else. Returns other data unchanged."""
    if not data.startswith(b"\xff\xd8") or data.endswith(JPEG_END_MARKER):
        return data
    mode = open_image(data).mode
    if find_jpeg_warning(data, mode) and not find_jpeg_warning(data + JPEG_END_MARKER, mode):
        return data + JPEG_END_MARKER
    return data


def read_exif_orientation(image: Image.Image) -> int:
    """From 1 to 8. Unlike Pillow's `getexif`, browsers and the SavedModel ignore XMP."""
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif", b""))
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except IndexError, SyntaxError, ValueError, struct.error:
        return 1  # Corrupt metadata does not invalidate the pixels.
    return int(orientation) if orientation in _TRANSPOSE_BY_ORIENTATION else 1


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    method = _TRANSPOSE_BY_ORIENTATION.get(orientation)
    return image if method is None else image.transpose(method)


def convert_to_upright_rgb(
    image: Image.Image, pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT
) -> Image.Image:
    rgb = convert_to_rgb(image, pixel_format)  # A PNG's EXIF block may follow its pixels.
    return apply_orientation(rgb, read_exif_orientation(image))


def convert_to_rgb(
    image: Image.Image, pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT
) -> Image.Image:
    """Pass `image` before it is loaded: Pillow loads only the high byte of 16-bit color."""
    image = reduce_to_8_bits(image, pixel_format.bit_depth)
    level = pixel_format.background_level
    if level is None or not has_alpha(image):
        return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    rgba = image.convert("RGBA")
    composite = Image.new("RGB", image.size, (level, level, level))
    composite.paste(rgba, mask=rgba)
    return composite


def has_alpha(image: Image.Image) -> bool:
    """The fourth byte of a BMP pixel counts as padding, which it is for most writers."""
    return image.has_transparency_data and image.format != "BMP"


def reduce_to_8_bits(image: Image.Image, bit_depth: int) -> Image.Image:
    """Scales 16-bit samples by `bit_depth`, and 32-bit samples to the image's own range."""
    needs_low_byte = bit_depth < 16 or image.mode.startswith("I;16")
    if needs_low_byte and (samples := read_16_bit_samples(image)) is not None:
        pixels = np.minimum(samples >> (bit_depth - 8), 255).astype(np.uint8)
        if samples.shape[2:] == (4,):
            pixels[..., 3] = samples[..., 3] >> 8  # Alpha always spans 16 bits.
        elif samples.ndim == 2 and "transparency" in image.info:
            pixels = np.dstack([pixels, (samples != image.info["transparency"]) * np.uint8(255)])
        return Image.fromarray(pixels)
    if image.mode in ("I", "F"):
        values = np.nan_to_num(np.asarray(image, float), posinf=0, neginf=0)
        values = (values - values.min()) / (np.ptp(values) or 1)
        return Image.fromarray((values * 255).round().astype(np.uint8))
    return image


def read_16_bit_samples(image: Image.Image) -> np.ndarray | None:
    """Returns uint16 [height, width] or [height, width, 3 or 4], or None for other depths."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return np.asarray(image).astype(np.uint16, copy=False)
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF"):
        return None
    is_16_bit = any(";16" in str(tile.args) for tile in image.tile)
    if not is_16_bit or image.mode not in ("RGB", "RGBA") or image.fp is None:
        return None
    import cv2  # Slow to import, and only 16-bit color needs it.

    image.fp.seek(0)
    encoded = np.frombuffer(image.fp.read(), np.uint8)
    image.load()  # Reports corrupt data, and reads the metadata after the pixels.
    bgra = cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)
    if bgra is None:
        raise ValueError("its 16-bit samples cannot be decoded")
    return bgra[..., [2, 1, 0, 3] if has_alpha(image) and bgra.shape[2] == 4 else [2, 1, 0]]
