"""Masks that exclude the padding of a feature map, and means that ignore padding."""

import tensorflow as tf


def compute_valid_mask(feature_map: tf.Tensor, valid_size: tf.Tensor) -> tf.Tensor:
    """bool [B, H, W], false for the padding of a map [B, H, W, C].

    `valid_size` [B, 2] is the height and width, in cells, of the top left part that the image
    covers. A partly covered cell is valid.
    """
    _, rows, columns, _ = tf.unstack(tf.cast(tf.shape(feature_map), tf.float32), 4)
    height, width = tf.split(tf.reshape(tf.cast(valid_size, tf.float32), [-1, 1, 2]), 2, axis=-1)
    return (tf.expand_dims(tf.range(rows), 1) < height) & (tf.range(columns) < width)


def masked_spatial_mean(feature_map: tf.Tensor, valid_size: tf.Tensor) -> tf.Tensor:
    """The float32 mean [B, C] of a map [B, H, W, C] over its valid cells."""
    valid = tf.cast(compute_valid_mask(feature_map, valid_size), tf.float32)
    return weighted_mean(tf.cast(feature_map, tf.float32), valid, [1, 2])


def weighted_mean(vectors: tf.Tensor, weights: tf.Tensor, axes: list[int]) -> tf.Tensor:
    """The mean of vectors [..., C] over `axes`, or zero if all weights [...] are zero.

    A vector of weight zero is padding, and may hold NaN.
    """
    weights = weights[..., None]
    weighted = tf.where(weights > 0, vectors, 0.0) * weights
    return tf.math.divide_no_nan(tf.reduce_sum(weighted, axes), tf.reduce_sum(weights, axes))
