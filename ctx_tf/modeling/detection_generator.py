"""From the second stage's predictions to detections: top-k selection, box decoding and NMS."""

import tensorflow as tf
from official.vision.configs import maskrcnn

from ctx_tf.modeling.regions import Regions
from ctx_tf.ops.batching import compute_capacity, gather_rows, select_top_k
from ctx_tf.ops.box_coder import ROI_BOX_CODER
from ctx_tf.ops.nms import apply_batched_nms


def generate_detections(
    regions: Regions,
    scores: tf.Tensor,
    image_sizes: tf.Tensor,
    config: maskrcnn.DetectionGenerator,
    corrections: tf.Tensor | None = None,
) -> dict[str, tf.Tensor]:
    """Applies NMS to the top pairs of a region and a class. Only their boxes are decoded.

    Args:
        scores: [B, M, K], from `Regions.compute_final_scores`.
        corrections: [B, M, 4], further deltas for all boxes of each region.
    """
    batch_size, class_count = tf.shape(scores)[0], scores.shape[-1]
    scores = tf.reshape(scores, [batch_size, -1])
    capacity = tf.minimum(compute_capacity(scores > 0), config.pre_nms_top_k)
    scores, pairs = select_top_k(scores, capacity)
    rows, labels = pairs // class_count, pairs % class_count + 1

    boxes_per_region = regions.deltas.shape[2]
    delta_rows = rows if boxes_per_region == 1 else rows * boxes_per_region + labels
    deltas = gather_rows(tf.reshape(regions.deltas, [batch_size, -1, 4]), delta_rows)
    boxes = ROI_BOX_CODER.apply_deltas(gather_rows(regions.rois, rows), deltas, image_sizes)
    if corrections is not None:
        boxes = ROI_BOX_CODER.apply_deltas(boxes, gather_rows(corrections, rows), image_sizes)

    indices, valid = apply_batched_nms(
        boxes,
        scores,
        labels,
        scores > 0,
        image_sizes,
        config.nms_iou_threshold,
        config.max_num_detections,
    )
    boxes, scores, labels = gather_rows((boxes, scores, labels), indices)
    return {
        "detection_boxes": tf.where(valid[..., tf.newaxis], boxes, 0.0),
        "detection_scores": tf.where(valid, scores, 0.0),
        "detection_classes": tf.where(valid, labels, 0),
        "num_detections": tf.reduce_sum(tf.cast(valid, tf.int32), axis=1),
    }
