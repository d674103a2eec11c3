import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from ctx_tf.ops.preprocessing import Preprocessor
from ctx_tf.ops.tile_pyramid import TilePyramid


def build_pyramid(pixels, scale=1.0, reduction=1):
    preprocessor = Preprocessor([64, 96], (0, 0, 0), (1, 1, 1), tile_scale=scale)
    image_size = tf.constant(pixels.shape[:2]) * reduction
    pyramid = TilePyramid(tf.constant(pixels), image_size, preprocessor, 0.25)
    return pyramid, [pyramid.get_tile(index) for index in range(int(pyramid.tile_count))]


@pytest.mark.parametrize(
    ("size", "expected_count"),
    [
        ((1, 1), 1),
        ((64, 96), 1),
        ((96, 64), 1),
        ((64, 97), 1 + 2),
        ((112, 168), 1 + 2 * 2),
        ((113, 168), 1 + 3 * 2),
        ((1, 384), 1 + 5),
        ((1, 388), 1 + 2 + 6),
    ],
)
def test_tile_pyramid_uses_the_fewest_tiles_with_the_overlap(size, expected_count):
    _, tiles = build_pyramid(np.zeros((*size, 3), np.uint8))
    assert len(tiles) == expected_count
    assert tiles[0].window_size.numpy().tolist() == list(size)
    assert (tiles[-1].start + tiles[-1].window_size).numpy().tolist() == list(size)


@pytest.mark.parametrize(("scale", "reduction"), [(1.0, 1), (0.3, 2), (1.5, 1)])
def test_crop_tile_shows_the_window_that_boxes_are_mapped_to(scale, reduction):
    noise = np.random.default_rng(0).integers(256, size=(4, 20, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((610, 110), Image.Resampling.BILINEAR)
    pyramid, tiles = build_pyramid(np.asarray(image), scale, reduction)
    for tile in (tiles[0], tiles[len(tiles) // 2], tiles[-1]):
        images, sizes = pyramid.crop_tile(tile)
        height, width = sizes[0].numpy().astype(int)
        top, left, bottom, right = tile.map_boxes(np.float32([0, 0, height, width])).numpy().round()
        expected = image.resize(
            (width, height), Image.Resampling.BILINEAR, (left, top, right, bottom)
        )
        assert np.abs(images[0, :height, :width] - np.asarray(expected)).mean() < 3
    assert sizes[0].numpy().tolist() == [64, 96]
    assert right - left == pytest.approx(96 / scale / reduction, abs=1)
