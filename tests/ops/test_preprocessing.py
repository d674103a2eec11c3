import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.ops.preprocessing import Preprocessor


@given(st.integers(1, 20_000), st.integers(1, 20_000))
def test_compute_target_size_fills_input_size_in_either_orientation(height, width):
    preprocessor = Preprocessor([320, 384])
    target = preprocessor.compute_target_size(tf.constant([height, width])).numpy()
    assert 1 <= min(target) <= 320 and max(target) <= 384
    assert min(target) == 320 or max(target) == 384
    assert preprocessor.compute_target_size(tf.constant([width, height])).numpy().tolist() == [
        *target[::-1]
    ]
    canvas = preprocessor.compute_canvas_size(target)
    assert (canvas % 32 == 0).all() and ((canvas - target) // 32 == 0).all()


@given(st.integers(1, 5000), st.integers(1, 5000), st.sampled_from([0, 0.1, 0.5, 1, 2]))
def test_compute_tiled_size_scales_only_images_that_exceed_one_tile(height, width, scale):
    preprocessor, size = Preprocessor([320, 384], tile_scale=scale), tf.constant([height, width])
    target = preprocessor.compute_target_size(size).numpy()
    tiled = preprocessor.compute_tiled_size(size).numpy()
    tile = preprocessor.compute_tile_size(size).numpy()
    assert (target <= tiled).all() and min(tile) <= 320 and max(tile) <= 384
    scaled = np.round(np.float32([height, width]) * np.float32(scale))
    if min(scaled) <= 320 and max(scaled) <= 384:
        assert tiled.tolist() == tile.tolist() == target.tolist()
    else:
        np.testing.assert_allclose(tiled, scaled, atol=1)
        assert (tile <= tiled).all() and (tile < tiled).any()


@pytest.mark.parametrize("enlargement", [1, 5])
def test_preprocessor_normalizes_pixels_and_pads_with_zeros(enlargement):
    pixels = tf.tile(
        tf.constant([[[255, 0, 128]]], tf.uint8), [40 * enlargement, 50 * enlargement, 1]
    )
    image = Preprocessor([64, 64])(pixels, tf.constant([40, 50])).numpy()
    expected = (np.array([255, 0, 128]) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(image[:40, :50], np.broadcast_to(expected, (40, 50, 3)), atol=1e-4)
    assert image.shape == (64, 64, 3) and not image[40:].any() and not image[:, 50:].any()


def test_preprocessor_does_not_alias_fine_stripes():
    stripes = np.zeros((160, 160, 3), np.uint8)
    stripes[:, 2::5] = 255
    image = Preprocessor([32, 32])(tf.constant(stripes), tf.constant([32, 32]))
    np.testing.assert_allclose(image[..., 0], (51 - 123.675) / 58.395, atol=1e-3)
