"""Statistics of the detections that compete with each region, at any overlap and of any class.

Context refinement reads only regions of one label that overlap by more than tau, which NMS removes
anyway. A false positive that NMS keeps is a part of a higher-scored box, a box around several
objects, or a duplicate with another label. Its overlaps with other detections identify it.
"""

import tensorflow as tf

from ctx_tf.ops.boxes import MIN_AREA, box_area, intersection_from_iou, pairwise_iou

CLASS_AGNOSTIC_STATISTIC_COUNT = 13
_MAX_COMPETITORS = 128  # Keeps the cost linear in the number of regions.
_DISTINCT_IOU = 0.5


def compute_competitor_statistics(
    boxes: tf.Tensor, class_scores: tf.Tensor, valid: tf.Tensor
) -> tf.Tensor:
    """Describes each region by its strongest competitors. No gradient flows.

    A competitor's weight is its highest score, split between "same class" and "other class" by the
    probability that the two regions have one class. There are four categories: same class; same
    class and distinct (IoU below 0.5); same class, distinct and higher-scored; other class.

    Args:
        boxes: [B, M, 4] as ymin, xmin, ymax, xmax.
        class_scores: [B, M, K], foreground probabilities.
        valid: bool [B, M], false for padding, which does not compete.

    Returns:
        float32 [B, M, 13 + K]. For each category, the maximum of the weight times each of: the
        IoU, the intersection over the region's area, and the intersection over the competitor's
        area. Then the maximum same-class weight at any overlap, and the image's highest score for
        each class.
    """
    boxes = tf.stop_gradient(boxes)
    class_scores = tf.where(valid[..., tf.newaxis], tf.stop_gradient(class_scores), 0.0)
    scores = tf.reduce_max(class_scores, axis=-1)
    posteriors = tf.math.divide_no_nan(class_scores, tf.reduce_sum(class_scores, -1, keepdims=True))
    region_count = tf.shape(scores)[1]
    top_scores, top_indices = tf.math.top_k(scores, tf.minimum(region_count, _MAX_COMPETITORS))
    top_boxes, top_posteriors = (
        tf.gather(values, top_indices, batch_dims=1) for values in (boxes, posteriors)
    )

    # The following tensors are [B, M, competitors].
    iou = pairwise_iou(boxes, top_boxes)
    area, top_area = box_area(boxes)[..., tf.newaxis], box_area(top_boxes)[:, tf.newaxis]
    intersection = intersection_from_iou(iou, area, top_area)
    overlaps = iou, intersection / (area + MIN_AREA), intersection / (top_area + MIN_AREA)

    is_other = tf.not_equal(tf.range(region_count)[:, tf.newaxis], top_indices[:, tf.newaxis])
    weight = top_scores[:, tf.newaxis] * tf.cast(is_other, tf.float32)
    same_class = weight * tf.matmul(posteriors, top_posteriors, transpose_b=True)
    distinct = same_class * tf.cast(iou < _DISTINCT_IOU, tf.float32)
    higher_scored = distinct * tf.cast(weight > scores[..., tf.newaxis], tf.float32)
    categories = same_class, distinct, higher_scored, weight - same_class
    weighted = [category * overlap for category in categories for overlap in overlaps]

    maxima = tf.stack([tf.reduce_max(x, axis=-1) for x in [*weighted, same_class]], axis=-1)
    class_maxima = tf.tile(tf.reduce_max(class_scores, axis=1, keepdims=True), [1, region_count, 1])
    return tf.concat([maxima, class_maxima], axis=-1)
