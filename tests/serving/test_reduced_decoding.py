import io

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from ctx_tf.images.graph_decoding import decode_image
from ctx_tf.images.pixel_format import PixelFormat
from ctx_tf.ops.preprocessing import Preprocessor
from ctx_tf.serving.reduced_decoding import load_reduced_rgb
from ctx_tf.utils.errors import UserError

INPUT_SIZE = (20, 30)


@tf.function(autograph=False)
def decode_in_graph(encoded, tile_scale):
    return decode_image(encoded, Preprocessor(INPUT_SIZE, tile_scale=tile_scale).compute_tiled_size)


def encode_noise(height, width, image_format="JPEG", orientation=1):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(file, image_format, exif=exif)
    return file.getvalue()


@pytest.mark.parametrize("tile_scale", [0, 0.3])
@given(
    st.integers(1, 400), st.integers(1, 400), st.sampled_from(["JPEG", "PNG"]), st.integers(1, 8)
)
def test_load_reduced_rgb_matches_graph(tile_scale, height, width, image_format, orientation):
    encoded = encode_noise(height, width, image_format, orientation)
    pixels, image_size = load_reduced_rgb(encoded, "a", INPUT_SIZE, tile_scale, PixelFormat())
    expected_pixels, expected_size = decode_in_graph(tf.constant(encoded), tile_scale)
    assert list(image_size) == expected_size.numpy().tolist()
    np.testing.assert_array_equal(pixels, expected_pixels)


@pytest.mark.parametrize("length", [1, 100, 5000])
def test_load_reduced_rgb_names_truncated_file(length):
    with pytest.raises(UserError, match=r"^Cannot read a\.jpg: "):
        load_reduced_rgb(encode_noise(200, 200)[:length], "a.jpg", INPUT_SIZE, 0, PixelFormat())
