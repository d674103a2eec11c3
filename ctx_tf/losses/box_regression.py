"""Losses on box coordinates."""

import numpy as np
import tensorflow as tf

from ctx_tf.losses.reduction import masked_mean

_BIN_WEIGHT, _DISTANCE_WEIGHT = 0.5, 5.0


def compute_box_loss(
    deltas: tf.Tensor, target_deltas: tf.Tensor, positive: tf.Tensor, min_count: float, beta: float
) -> tf.Tensor:
    """Smooth L1 of deltas [B, M, 4], averaged over the coordinates of the `positive` [B, M] boxes.

    Args:
        min_count: the minimum normalizer. Without it, the box loss of an image with few positives
            would dominate its class loss.
        beta: the error at which the loss changes from quadratic to linear.
    """
    error = tf.abs(deltas - tf.where(positive[..., tf.newaxis], target_deltas, 0.0))
    smooth_l1 = tf.where(error < beta, error**2 / (2 * beta), error - beta / 2)
    return masked_mean(tf.reduce_mean(smooth_l1, axis=-1), positive, min_count)


def expected_position(logits: tf.Tensor, bin_positions: np.ndarray) -> tf.Tensor:
    """The mean [..., 4] of each edge's distribution [..., 4, bins] over positions [4, bins]."""
    return tf.reduce_sum(tf.nn.softmax(logits) * bin_positions, axis=-1)


def compute_edge_losses(
    logits: tf.Tensor, targets: tf.Tensor, bin_positions: np.ndarray, bin_width: float
) -> tf.Tensor:
    """The loss [B, M] of edge distributions [B, M, 4, bins], for target positions [B, M, 4].

    It is the cross entropy with the linear interpolation weights of the two bins beside each
    target, plus the L1 error of the expected position. Targets are clipped to the outer bins.
    """
    targets = tf.clip_by_value(targets, bin_positions[:, 0], bin_positions[:, -1])
    bin_weights = tf.nn.relu(1 - tf.abs(targets[..., tf.newaxis] - bin_positions) / bin_width)
    cross_entropy = -tf.reduce_sum(bin_weights * tf.nn.log_softmax(logits), axis=-1)
    distance = tf.abs(expected_position(logits, bin_positions) - targets)
    return tf.reduce_mean(_BIN_WEIGHT * cross_entropy + _DISTANCE_WEIGHT * distance, axis=-1)
