"""Region Average Pooling (Kuan, Manek, Lin, Fang and Chandrasekhar), and its global variant."""

from typing import Any

import tensorflow as tf
import tf_keras

from ctx_tf.ops.padding_masks import weighted_mean


@tf_keras.utils.register_keras_serializable("ctx_tf")
class RegionAveragePooling(tf_keras.layers.Layer):
    """Mixes the mean of an image's RoIs into each RoI's map, through a 1x1 convolution.

    The convolution is stored as a zero-initialized residual of the RoI's map. So the layer starts
    as the identity, and weight decay regularizes it towards the identity.

    Call arguments:
        roi_maps: [B, R, h, w, C].
        context_maps: [B, P, h, w, C], the RoIs to average. By default `roi_maps`.
        weights: [B, P], not negative: for example objectness or a mask. Zero marks padding.

    Returns:
        [B, R, h, w, C] in the layer's compute type.
    """

    def __init__(self, **kwargs: Any):
        # Autocasting would round small weights to zero.
        super().__init__(autocast=False, **kwargs)

    def build(self, input_shape: tf.TensorShape) -> None:
        channels = input_shape[-1]
        square = (channels, channels)
        self.region_kernel = self.add_weight("region_kernel", square, initializer="zeros")
        self.context_kernel = self.add_weight("context_kernel", square, initializer="zeros")
        self.bias = self.add_weight("bias", (channels,), initializer="zeros")
        super().build(input_shape)

    def call(
        self,
        roi_maps: tf.Tensor,
        context_maps: tf.Tensor | None = None,
        weights: tf.Tensor | None = None,
    ) -> tf.Tensor:
        context = self.pool_context(roi_maps if context_maps is None else context_maps, weights)
        return self.mix_context(roi_maps, context)

    def pool_context(self, context_maps: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
        """The float32 mean [B, C] of maps [B, P, h, w, C]; zero if no weight is above zero."""
        vectors = tf.reduce_mean(tf.cast(context_maps, tf.float32), [2, 3])
        if weights is None:
            weights = tf.ones(tf.shape(vectors)[:2])
        return weighted_mean(vectors, tf.stop_gradient(tf.cast(weights, tf.float32)), [1])

    def mix_context(self, roi_maps: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
        """Mixes each image's context [B, C] into its maps [B, R, h, w, C]."""
        if not self.built:
            with tf.init_scope(), tf.name_scope(self.name):
                self.build(roi_maps.shape)
        roi_maps, context, region_kernel, context_kernel, bias = (
            tf.cast(x, self.compute_dtype)
            for x in (roi_maps, context, self.region_kernel, self.context_kernel, self.bias)
        )
        cells = tf.reshape(roi_maps, [-1, roi_maps.shape[-1]])
        # The tiled context is the same in every cell, so its part is computed once per image.
        shift = context @ context_kernel + bias
        mixed = tf.reshape(cells @ region_kernel, tf.shape(roi_maps))
        return roi_maps + mixed + shift[:, None, None, None]
