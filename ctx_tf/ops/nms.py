"""Non-maximum suppression."""

import tensorflow as tf

from ctx_tf.ops.batching import MASKED_LOGIT, map_images
from ctx_tf.ops.boxes import compute_coordinate_limits, has_area

_GROUPS_PER_ROW = 32


def apply_batched_nms(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    groups: tf.Tensor,
    valid: tf.Tensor,
    image_sizes: tf.Tensor,
    iou_threshold: float,
    max_count: int | tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Applies NMS within each group (class or level), in one call per image.

    Args:
        boxes: [B, N, 4].
        scores, groups, valid: [B, N]; float32, int32 and bool.

    Returns:
        Indices [B, max_count] of the kept boxes by descending score, and their validity mask.
    """
    # Groups are offset on a grid: along one line, 1,000 classes would lose float precision.
    cells = tf.stack([groups // _GROUPS_PER_ROW, groups % _GROUPS_PER_ROW] * 2, axis=-1)
    offsets = tf.cast(cells, tf.float32) * (compute_coordinate_limits(image_sizes) + 1.0)
    scores = tf.where(valid & has_area(boxes), tf.stop_gradient(scores), MASKED_LOGIT)

    def apply_nms(_: tf.Tensor, boxes: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        kept = tf.image.non_max_suppression(boxes, scores, max_count, iou_threshold, MASKED_LOGIT)
        return tf.pad(kept, [[0, max_count - tf.size(kept)]], constant_values=-1)

    static_count = None if tf.is_tensor(max_count) else max_count
    spec = tf.TensorSpec([static_count], tf.int32)
    # Of these, only `image_sizes` always keeps a static batch size.
    indices = map_images(apply_nms, [image_sizes, boxes + offsets, scores], spec)
    indices = tf.ensure_shape(indices, [None, static_count])
    return tf.maximum(indices, 0), indices >= 0
