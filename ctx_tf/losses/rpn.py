"""The objectness and box losses of the RPN and of C-RPN."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from ctx_tf.configs import schema
from ctx_tf.losses import target_assignment
from ctx_tf.losses.box_regression import compute_box_loss
from ctx_tf.losses.classification import sigmoid_cross_entropy
from ctx_tf.losses.reduction import MIN_REGION_COUNT, masked_mean
from ctx_tf.losses.sampling import sample_balanced
from ctx_tf.losses.target_assignment import GroundTruth
from ctx_tf.ops.batching import gather_rows
from ctx_tf.ops.box_coder import RPN_BOX_CODER
from ctx_tf.ops.boxes import aligned_iou


class RPNPredictions(NamedTuple):
    """Predictions for reference boxes: anchors, or the boxes that C-RPN refines."""

    reference_boxes: tf.Tensor  # [B, N, 4]; anchors are [1, N, 4]
    valid: tf.Tensor  # [B, N]
    # Maps indices [B, M] into the reference boxes to their logits [B, M] and deltas [B, M, 4].
    predict: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def compute_rpn_losses(
    predictions: RPNPredictions, ground_truth: GroundTruth, seeds: tf.Tensor, config: schema.Task
) -> tuple[tf.Tensor, tf.Tensor]:
    """The objectness loss and the box loss, on a sample of the reference boxes."""
    parser = config.train_data.parser
    positive, negative = target_assignment.label_anchors(
        predictions.reference_boxes,
        predictions.valid,
        ground_truth,
        parser.rpn_match_threshold,
        parser.rpn_unmatched_threshold,
        config.losses.rpn_closest_anchors,
    )
    indices, positive, valid = sample_balanced(
        positive, negative, parser.rpn_batch_size_per_im, parser.rpn_fg_fraction, seeds
    )
    shape = [*tf.unstack(tf.shape(predictions.valid)), 4]
    anchors = gather_rows(tf.broadcast_to(predictions.reference_boxes, shape), indices)
    logits, deltas = predictions.predict(indices)
    iou = target_assignment.compute_target_iou(anchors, ground_truth)
    target_boxes = target_assignment.match_by_iou(iou, ground_truth).boxes
    target_scores = positive
    if config.losses.rpn_scores_iou:
        boxes = RPN_BOX_CODER.decode_deltas(anchors, deltas)
        target_scores = tf.where(positive, aligned_iou(boxes, target_boxes), 0.0)
    score_loss = masked_mean(sigmoid_cross_entropy(target_scores, logits), valid, MIN_REGION_COUNT)
    box_loss = compute_box_loss(
        deltas,
        RPN_BOX_CODER.compute_deltas(anchors, target_boxes),
        positive,
        min_count=parser.rpn_batch_size_per_im / 8,
        beta=config.losses.rpn_huber_loss_delta,
    )
    return score_loss, box_loss
