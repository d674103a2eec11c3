import numpy as np
import pytest
import tensorflow as tf

from ctx_tf.configs import experiments
from ctx_tf.losses.rpn import RPNPredictions, compute_rpn_losses
from tests.losses.oracles import build_ground_truth


@pytest.mark.parametrize(
    ("standardised", "targets"),
    [(False, [1, None, None, 0, 0]), (True, [0.6, 0.55, 0.35, 0, 0])],
)
def test_compute_rpn_losses_assigns_score_and_box_targets(standardised, targets):
    """The anchors lie in the object, at these IoUs. None stands for an ignored one."""
    overlaps = np.array([0.6, 0.55, 0.35, 0.25, 0.1])
    anchors = tf.constant([[[0, 0, 100, 100 * iou] for iou in overlaps]], tf.float32)
    logits = tf.Variable(tf.zeros([1, 5]))

    def predict_anchors(indices):
        return tf.gather(logits[0], indices), tf.zeros([*indices.shape, 4])

    ground_truth = build_ground_truth([[0, 0, 100, 100]], [1], [0])
    config = experiments.build_experiment("ctx_fasterrcnn_small", standardised).task
    with tf.GradientTape() as tape:
        predictions = RPNPredictions(anchors, tf.ones([1, 5], tf.bool), predict_anchors)
        seeds = tf.zeros([1, 2], tf.int64)
        score_loss, box_loss = compute_rpn_losses(predictions, ground_truth, seeds, config)
    # At a logit of 0, the gradient is 0.5 minus the target, over the minimum count of 32.
    actual = 0.5 - 32 * tape.gradient(score_loss, logits)[0]
    np.testing.assert_allclose(actual, [0.5 if x is None else x for x in targets], atol=1e-5)
    # Only dx and dw are not zero, and both are in the linear part of smooth L1 with beta 1/9.
    positive = overlaps[[bool(target) for target in targets]]
    errors = (1 - positive) / (2 * positive) - np.log(positive) - 1 / 9
    np.testing.assert_allclose(box_loss, [errors.sum() / 4 / 32], rtol=1e-5)
