"""Normalization of losses within each image."""

import tensorflow as tf

# Named losses, each [B].
type Losses = dict[str, tf.Tensor]

# The minimum normalizer where the region count varies, so that few regions get no huge weights.
MIN_REGION_COUNT = 32.0


def masked_mean(values: tf.Tensor, mask: tf.Tensor, min_count: float = 1.0) -> tf.Tensor:
    """The sum [B] of values [B, N] where `mask` is true, over their count or `min_count`."""
    count = tf.reduce_sum(tf.cast(mask, tf.float32), axis=1)
    return tf.reduce_sum(tf.where(mask, values, 0.0), axis=1) / tf.maximum(count, min_count)
