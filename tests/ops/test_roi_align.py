import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from official.vision.ops import spatial_transform_ops

from ctx_tf.ops.roi_align import RoIAligner, crop_masks


@given(st.integers(0, 1000), st.sampled_from([2, 7]))
def test_pool_boxes_equals_model_garden_away_from_far_edges(seed, size):
    rng = np.random.default_rng(seed)
    maps = {
        level: tf.constant(rng.normal(size=(2, 768 >> level, 768 >> level, 2)), tf.float32)
        for level in range(2, 6)
    }
    corners = rng.uniform(0, 150, (2, 9, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(4, 580, (2, 9, 2))], -1)
    boxes = tf.constant(boxes, tf.float32)
    named = {str(level): level_map for level, level_map in maps.items()}
    stock = spatial_transform_ops.multilevel_crop_and_resize(named, boxes, size)
    np.testing.assert_allclose(RoIAligner(maps).pool_boxes(boxes, size), stock, atol=2e-4)


def test_pool_boxes_handles_single_cell_map_and_empty_box():
    aligner = RoIAligner({4: tf.ones([1, 2, 2, 3]), 5: tf.ones([1, 1, 1, 3])}, canonical_size=8)
    pooled = aligner.pool_boxes(tf.constant([[[0.0, 0, 32, 32], [0, 0, 0, 0]]]), 2)
    np.testing.assert_allclose(pooled[0, 0, :, :, 0], np.outer([0.75, 0.25], [0.75, 0.25]))
    np.testing.assert_allclose(pooled[0, 1], 1)


def test_crop_masks_on_pixel_grid_is_identity():
    mask = np.random.default_rng(0).integers(0, 2, (1, 9, 12)).astype(np.float32)
    cropped = crop_masks(mask, tf.constant([[0.0, 3, 9, 12]]), tf.constant([0]), 9)
    np.testing.assert_allclose(cropped, mask[:, :, 3:], atol=1e-5)
