"""Tiny versions of images, which stay nearly the same when an image is re-encoded or resized."""

import numpy as np
from PIL import Image

from ctx_tf.images.decoding import convert_to_upright_rgb, open_image
from ctx_tf.images.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat

THUMBNAIL_SIZE = 16
# A JPEG is decoded at a reduced scale, but with several pixels for each thumbnail pixel.
_MIN_DECODED_SIZE = 4 * THUMBNAIL_SIZE


def compute_thumbnail(
    encoded: bytes, pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT
) -> np.ndarray:
    """Returns the upright image's colors averaged down to uint8 [16, 16, 3]."""
    image = open_image(encoded)
    image.draft("RGB", (_MIN_DECODED_SIZE, _MIN_DECODED_SIZE))
    upright = convert_to_upright_rgb(image, pixel_format)
    return np.asarray(upright.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR))
