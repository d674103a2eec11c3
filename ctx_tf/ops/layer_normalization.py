"""Layer normalization without weights. It has no batch statistics, so images are independent."""

import tensorflow as tf

_EPSILON = 1e-5


def normalize_features(features: tf.Tensor) -> tf.Tensor:
    """Normalizes the last axis to zero mean and unit variance, computing in float32."""
    values = tf.cast(features, tf.float32)
    centered = values - tf.reduce_mean(values, axis=-1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centered), axis=-1, keepdims=True)
    return tf.cast(centered * tf.math.rsqrt(variance + _EPSILON), features.dtype)
