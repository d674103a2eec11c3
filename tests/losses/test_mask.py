import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.losses.mask import GroundTruthMasks, compute_mask_loss, crop_mask_targets
from tests.losses.oracles import binary_cross_entropy


@given(st.integers(0, 1000))
def test_crop_mask_targets_equals_slice_of_each_objects_mask(seed):
    """Each mask cell spans 2x3 pixels, and each RoI 4x4 cells, some of them outside the mask."""
    rng = np.random.default_rng(seed)
    masks = rng.choice(np.uint8([0, 120, 135, 255]), (2, 3, 8, 8))
    corners = rng.integers(10, 50, (2, 3, 2))
    boxes = np.float32(np.concatenate([corners, corners + np.array([16, 24])], -1))
    object_indices, offsets = rng.integers([2, 3], size=(5, 2)), rng.integers(-2, 7, (5, 2))
    roi_corners = corners[*object_indices.T] + offsets * [2, 3]
    rois = np.float32(np.hstack([roi_corners, roi_corners + np.array([8, 12])]))
    expected = [
        np.pad(masks[*index], 2)[y : y + 4, x : x + 4] >= 128
        for index, (y, x) in zip(object_indices, offsets + 2, strict=True)
    ]
    ground_truth = GroundTruthMasks(tf.constant(masks), tf.constant(boxes), None)
    actual = crop_mask_targets(ground_truth, tf.constant(object_indices, tf.int32), rois, 4)
    np.testing.assert_array_equal(actual, expected)


@given(st.integers(0, 1000))
def test_compute_mask_loss_averages_over_pixels_of_each_images_rois(seed):
    rng = np.random.default_rng(seed)
    selected = rng.random((3, 6)) < [[0.8], [0], [0.4]]
    indices = np.int32(np.argwhere(selected))
    logits = np.float32(rng.normal(size=(len(indices), 4, 4)))
    targets = rng.random(logits.shape) < 0.5
    losses = binary_cross_entropy(np.float64(targets), logits)
    by_image = [losses[indices[:, 0] == image] for image in range(3)]
    expected = [pixels.mean() if pixels.size else 0 for pixels in by_image]
    actual = compute_mask_loss(logits, targets, indices, selected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
