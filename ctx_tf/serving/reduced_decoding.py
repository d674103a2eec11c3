"""Decodes a large JPEG at a reduced size with Pillow, to the same pixels as `graph_decoding`."""

import contextlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ctx_tf.images import decoding
from ctx_tf.images.loading import load_upright_rgb
from ctx_tf.images.pixel_format import PixelFormat

_JPEG_RATIOS = (1, 2, 4, 8)


def load_reduced_rgb(
    encoded: bytes,
    name: str,
    input_size: Sequence[int],
    tile_scale: float,
    pixel_format: PixelFormat,
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Returns upright pixels, uint8 [h, w, 3], and the upright image's full height and width.

    Args:
        name: Names the image in a `UserError`.
        input_size, tile_scale: Those of the detector's `Preprocessor`.
    """
    # `load_upright_rgb` decodes the other formats, and repairs or reports a corrupt JPEG.
    with (
        contextlib.suppress(decoding.CorruptImageError, decoding.ImageTooLargeError),
        decoding.translate_decoder_errors(),
    ):
        image: Image.Image = decoding.open_image(decoding.restore_jpeg_end_marker(encoded))
        if image.format in decoding.JPEG_FORMATS:
            width, height = image.size
            ratio = _select_ratio(np.array(image.size), input_size, tile_scale)
            image.draft(None, (width // ratio, height // ratio))
            # The decoder rounds sizes up, and the graph rounds them to the nearest.
            crop_box = (0, 0, (width + ratio // 2) // ratio, (height + ratio // 2) // ratio)
            orientation = decoding.read_exif_orientation(image)
            # Each step releases its input, which with tiling may have the full resolution.
            image = decoding.convert_to_rgb(image, pixel_format)
            image = image.crop(crop_box)
            image = decoding.apply_orientation(image, orientation)
            pixels = np.asarray(image)
            return pixels, (width, height) if orientation > 4 else (height, width)
    pixels = np.asarray(load_upright_rgb(encoded, name, pixel_format))
    return pixels, pixels.shape[:2]


def _select_ratio(image_size: np.ndarray, input_size: Sequence[int], tile_scale: float) -> int:
    """Returns the largest ratio that leaves at least `Preprocessor.compute_tiled_size` pixels."""
    sides = np.sort(image_size).astype(np.float32)
    scale = np.min(np.sort(input_size).astype(np.float32) / sides)
    resized = np.maximum(np.round(sides * scale), 1)
    if np.any((scaled := np.round(sides * np.float32(tile_scale))) > np.sort(input_size)):
        resized = np.maximum(resized, scaled)
    max_ratio = np.min(sides // resized)
    return max(ratio for ratio in _JPEG_RATIOS if ratio <= max(max_ratio, 1))
