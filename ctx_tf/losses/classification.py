"""Losses on class, objectness and quality scores."""

import tensorflow as tf

from ctx_tf.losses.reduction import MIN_REGION_COUNT, masked_mean
from ctx_tf.losses.target_assignment import GroundTruth, compute_overlaps, match_greedily
from ctx_tf.ops.batching import MASKED_LOGIT

# The sigmoid of a perfect box's quality logit. It is below 1 so that a finite logit, the initial
# one, leaves a score unchanged.
MAX_QUALITY = 0.8
# The IoUs that map to quality 0 and to `MAX_QUALITY`.
_QUALITY_IOU_RANGE = (0.45, 0.95)
_DUPLICATE_IOU = 0.5


def sigmoid_cross_entropy(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Elementwise, for bool or float `targets`."""
    return tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(targets, tf.float32), logits)


def compute_class_loss(
    logits: tf.Tensor, labels: tf.Tensor, mask: tf.Tensor, min_count: float = 1.0
) -> tf.Tensor:
    """Softmax cross entropy of logits [B, M, K + 1] and labels [B, M], where `mask` is true."""
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    return masked_mean(losses, mask, min_count)


def compute_quality_loss(logits: tf.Tensor, iou: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Trains logits [B, M] to predict each box's `iou` with its object, where `mask` is true."""
    min_iou, max_iou = _QUALITY_IOU_RANGE
    quality = tf.clip_by_value((iou - min_iou) / (max_iou - min_iou), 0.0, 1.0)
    return masked_mean(sigmoid_cross_entropy(quality * MAX_QUALITY, logits), mask, MIN_REGION_COUNT)


def compute_scene_loss(logits: tf.Tensor, ground_truth: GroundTruth) -> tf.Tensor:
    """Trains logits [B, K] to predict which classes occur in each image."""
    present = tf.reduce_max(tf.one_hot(ground_truth.labels - 1, logits.shape[-1]), axis=1)
    return tf.reduce_mean(sigmoid_cross_entropy(present, logits), axis=1)


def compute_duplicate_loss(
    boxes: tf.Tensor, logits: tf.Tensor, valid: tf.Tensor, ground_truth: GroundTruth
) -> tf.Tensor:
    """Penalizes all but one confident detection per object (Hosang et al., Learning NMS).

    A region with a box in [B, M, 4] and class logits in [B, M, K + 1] is a detection of its
    highest-scored foreground class.
    """
    labels = tf.argmax(logits[..., 1:], axis=-1, output_type=tf.int32) + 1
    is_label = tf.one_hot(labels, logits.shape[-1], True, False)
    other_logits = tf.reduce_logsumexp(tf.where(is_label, MASKED_LOGIT, logits), axis=-1)
    log_odds = tf.reduce_max(logits[..., 1:], axis=-1) - other_logits

    iou, _, in_crowd = compute_overlaps(boxes, ground_truth)
    eligible = (iou >= _DUPLICATE_IOU) & valid[:, tf.newaxis]
    eligible &= tf.equal(ground_truth.labels[..., tf.newaxis], labels[:, tf.newaxis])
    scores = tf.sigmoid(tf.stop_gradient(log_odds))
    matched = match_greedily(tf.where(eligible, iou, 0.0), scores)
    losses = sigmoid_cross_entropy(matched, log_odds)
    return masked_mean(losses, matched | (valid & ~in_crowd), MIN_REGION_COUNT)
