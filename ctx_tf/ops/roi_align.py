"""RoIAlign for any image shape and number of boxes, on the Model Garden's sampling grid."""

import math
from collections.abc import Mapping

import tensorflow as tf

from ctx_tf.ops.boxes import box_area

_CANONICAL_LEVEL = 4


def crop_maps(maps: tf.Tensor, boxes: tf.Tensor, map_indices: tf.Tensor, size: int) -> tf.Tensor:
    """Samples the centers of a size x size grid in each box, bilinearly.

    Args:
        maps: [B, H, W, C].
        boxes: [N, 4] in cells, where cell (i, j) is centered on the point (i, j).
        map_indices: [N], the index into B of each box.

    Returns:
        float32 [N, size, size, C], zero outside the maps.
    """
    half_bin = (boxes[:, 2:] - boxes[:, :2]) / (2 * size)
    last_cell = tf.cast(tf.shape(maps)[1:3] - 1, tf.float32)
    grid = tf.concat([boxes[:, :2] + half_bin, boxes[:, 2:] - half_bin], axis=1)
    return tf.image.crop_and_resize(maps, grid / tf.tile(last_cell, [2]), map_indices, [size, size])


def crop_masks(masks: tf.Tensor, boxes: tf.Tensor, mask_indices: tf.Tensor, size: int) -> tf.Tensor:
    """Resamples masks [B, H, W] within boxes [N, 4] in pixels, to float32 [N, size, size]."""
    padded = tf.pad(masks, [[0, 0], [1, 1], [1, 1]])[..., tf.newaxis]
    return crop_maps(padded, boxes + 0.5, mask_indices, size)[..., 0]


class RoIAligner:
    """Pools boxes from one batch's feature maps, each from the level that matches its size."""

    def __init__(self, maps: Mapping[int, tf.Tensor], canonical_size: float = 224) -> None:
        """`maps` holds [B, H, W, C] for consecutive levels; level n has stride 2**n."""
        # A box can end up to one cell past the center of the last one.
        self._maps = {
            level: tf.pad(tf.cast(maps[level], tf.float32), [[0, 0], [0, 1], [0, 1], [0, 0]])
            for level in sorted(maps)
        }
        self._canonical_size = canonical_size

    def pool_flat_boxes(self, boxes: tf.Tensor, image_indices: tf.Tensor, size: int) -> tf.Tensor:
        """Pools boxes [N, 4] in pixels, of images `image_indices` [N], to [N, size, size, C]."""
        min_level, max_level = min(self._maps), max(self._maps)
        if min_level == max_level:
            return crop_maps(self._maps[min_level], boxes / 2**min_level, image_indices, size)
        scale = tf.sqrt(tf.maximum(box_area(boxes), 1.0)) / self._canonical_size
        levels = tf.floor(tf.math.log(scale) / math.log(2)) + _CANONICAL_LEVEL
        levels = tf.clip_by_value(levels, min_level, max_level)
        rows_by_level = [tf.where(tf.equal(levels, level))[:, 0] for level in self._maps]
        crops = [
            crop_maps(maps, tf.gather(boxes, rows) / 2**level, tf.gather(image_indices, rows), size)
            for (level, maps), rows in zip(self._maps.items(), rows_by_level, strict=True)
        ]
        # The gradient of a stitch is a gather, which is far cheaper than a gather's scatter.
        pooled = tf.dynamic_stitch([tf.cast(rows, tf.int32) for rows in rows_by_level], crops)
        return tf.ensure_shape(pooled, [None, *crops[0].shape[1:]])

    def pool_boxes(self, boxes: tf.Tensor, size: int) -> tf.Tensor:
        """Pools boxes [B, R, 4] in pixels to [B, R, size, size, C]."""
        batch_size, box_count = tf.shape(boxes)[0], tf.shape(boxes)[1]
        image_indices = tf.range(batch_size * box_count) // box_count
        pooled = self.pool_flat_boxes(tf.reshape(boxes, [-1, 4]), image_indices, size)
        return tf.reshape(pooled, [batch_size, box_count, *pooled.shape[1:]])
