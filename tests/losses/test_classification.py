import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.losses import classification
from tests.losses.oracles import binary_cross_entropy, build_ground_truth


def test_compute_class_loss_averages_over_masked_regions():
    logits = tf.math.log([[[0.5, 0.3, 0.2], [0.1, 0.1, 0.8], [0.9, 0.05, 0.05]]])
    labels, mask = [[0, 2, 1]], tf.constant([[True, True, False]])
    actual = classification.compute_class_loss(logits, labels, mask)
    np.testing.assert_allclose(actual, [-np.log([0.5, 0.8]).mean()], rtol=1e-5)


@given(st.integers(0, 1000))
def test_compute_quality_loss_maps_iou_to_targets(seed):
    rng = np.random.default_rng(seed)
    logits, iou = np.float32(rng.normal(size=(2, 60))), np.float32(rng.random((2, 60)))
    mask = rng.random((2, 60)) < [[0.2], [0.9]]  # Fewer and more than 32 regions.
    losses = binary_cross_entropy(np.interp(iou, [0.45, 0.95], [0, 0.8]), logits)
    expected = (losses * mask).sum(axis=1) / np.maximum(mask.sum(axis=1), 32)
    actual = classification.compute_quality_loss(logits, iou, mask)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_compute_scene_loss_targets_classes_of_objects_and_crowds():
    ground_truth = build_ground_truth([[0, 0, 1, 1]] * 4, [3, 3, 1, 0], [0, 0, 1, 0])
    logits = np.float32([[0.5, -1, 2, 0.3]])
    expected = binary_cross_entropy(np.array([1, 0, 1, 0]), logits).mean(axis=1)
    actual = classification.compute_scene_loss(logits, ground_truth)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_compute_duplicate_loss_targets_one_detection_per_object_and_ignores_crowds():
    ground_truth = build_ground_truth([[0, 0, 10, 10], [50, 50, 90, 90]], [1, 1], [0, 1])
    on_object, in_crowd = [0.0, 0, 10, 11], [60.0, 60, 70, 70]
    boxes = tf.constant([[on_object, on_object, on_object, in_crowd, on_object]])
    duplicate, best, wrong_class = [0.3, 0.6, 0.1], [0.1, 0.8, 0.1], [0.05, 0.05, 0.9]
    logits = tf.math.log([[duplicate, best, wrong_class, best, [0.005, 0.99, 0.005]]])
    valid = tf.constant([[1, 1, 1, 1, 0]]) > 0
    actual = classification.compute_duplicate_loss(boxes, logits, valid, ground_truth)
    np.testing.assert_allclose(actual, [-np.log([1 - 0.6, 0.8, 1 - 0.9]).sum() / 32], rtol=1e-5)
