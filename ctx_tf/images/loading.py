"""Reads image files and pixels, and reports failures as a `UserError` that names the file."""

from pathlib import Path

from PIL import Image

from ctx_tf.images import decoding
from ctx_tf.images.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from ctx_tf.utils import limits
from ctx_tf.utils.errors import UserError


def read_image_bytes(path: Path) -> bytes:
    try:
        return limits.read_bytes_within_limit(path, limits.MAX_IMAGE_BYTES)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}.") from error


def load_upright_rgb(
    source: bytes | Image.Image, name: str, pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT
) -> Image.Image:
    """Decodes an image and applies its EXIF orientation. `name` is for messages."""
    try:
        with decoding.translate_decoder_errors():
            if isinstance(source, bytes):
                source = decoding.open_image(decoding.restore_jpeg_end_marker(source))
            decoding.check_pixel_count(source)
            return decoding.convert_to_upright_rgb(source, pixel_format)
    except (decoding.CorruptImageError, decoding.ImageTooLargeError) as error:
        raise UserError(f"Cannot read {name}: {error}.") from error
