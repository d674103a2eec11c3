"""Anchors for feature maps of any size, in the Model Garden's order."""

import numpy as np
import tensorflow as tf

from ctx_tf.configs import schema
from ctx_tf.ops.padding_masks import compute_valid_mask


class AnchorGenerator:
    def __init__(self, config: schema.Anchor) -> None:
        scales = 2 ** (np.arange(config.num_scales * config.num_octaves) / config.num_scales)
        stretch = np.sqrt(config.aspect_ratios)
        shapes = np.stack([np.outer(scales, 1 / stretch), np.outer(scales, stretch)], axis=-1)
        half_sides = config.anchor_size * shapes.reshape(-1, 2) / 2
        self._cell_anchors = np.concatenate([-half_sides, half_sides], axis=1).astype(np.float32)
        self.anchors_per_cell = len(half_sides)

    def __call__(
        self, level: int, feature_map: tf.Tensor, image_sizes: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Anchors of a map [B, H, W, C] of stride 2**level.

        Returns:
            Boxes [N, 4] in pixels, with N = H * W * anchors_per_cell, and a mask [B, N] that is
            false where a cell is in the padding of an image of `image_sizes` [B, 2].
        """
        stride = float(2**level)
        shape = tf.cast(tf.shape(feature_map), tf.float32)
        rows, columns = tf.meshgrid(tf.range(shape[1]), tf.range(shape[2]), indexing="ij")
        rows, columns = tf.reshape(rows, [-1]), tf.reshape(columns, [-1])
        centers = tf.stack([rows, columns, rows, columns], axis=-1)[:, tf.newaxis] + 0.5
        boxes = tf.reshape((centers + self._cell_anchors) * stride, [-1, 4])
        valid = compute_valid_mask(feature_map, image_sizes / stride)
        valid = tf.tile(valid[..., tf.newaxis], [1, 1, 1, self.anchors_per_cell])
        return boxes, tf.reshape(valid, [tf.shape(image_sizes)[0], -1])
