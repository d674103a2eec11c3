"""Every use of the private attributes of the Model Garden's heads.

Their `call` methods need static shapes, run every class and return no hidden features, so the
subclasses run the layers themselves. The layers stay under the Model Garden's attribute names,
which are the keys of its checkpoints and of ours:

    _convs, _fcs, _deconv, _activation            read, to run the hidden layers
    _classifier, _box_regressor, _mask_regressor  read, to run the predictors
    _norms, _conv_norms, _fc_norms, _deconv_bn    replaced, to freeze or omit the batch norms

Batch norms are kept only for stock checkpoints. A newly initialized frozen one only costs time.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras
from official.vision.modeling.heads import dense_prediction_heads, instance_heads

from ctx_tf.configs import schema

type Layer = tf_keras.layers.Layer


def get_norm_arguments(config: schema.Detector) -> dict[str, Any]:
    """The constructor arguments that these heads and the FPN share."""
    return {
        "use_batch_norm": config.stock_layers,
        "activation": config.norm_activation.activation,
        "norm_epsilon": config.norm_activation.norm_epsilon,
    }


class _GardenHead:
    _activation: Callable[[tf.Tensor], tf.Tensor]

    def __init__(self, use_batch_norm: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._use_batch_norm = use_batch_norm

    def apply_activation(self, hidden: tf.Tensor) -> tf.Tensor:
        return self._activation(hidden)

    def _freeze_or_omit(self, norms: list) -> list:
        for norm in norms:
            norm.trainable = False
        return list(norms) if self._use_batch_norm else [tf.identity] * len(norms)

    def _apply_blocks(self, hidden: tf.Tensor, layers: list[Layer], norms: list) -> tf.Tensor:
        for layer, norm in zip(layers, norms, strict=True):
            hidden = self._activation(norm(layer(hidden)))
        return hidden


class _GardenBoxPredictor(_GardenHead):
    _classifier: Layer
    _box_regressor: Layer

    @property
    def classifier(self) -> Layer:
        return self._classifier

    @property
    def regressor(self) -> Layer:
        return self._box_regressor


class GardenRPNHead(_GardenBoxPredictor, dense_prediction_heads.RPNHead):
    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self._norms: list = [self._freeze_or_omit(level) for level in self._norms]

    @property
    def hidden_layers(self) -> list[Layer]:
        return list(self._convs)

    def compute_hidden_map(self, feature_map: tf.Tensor, level: int) -> tf.Tensor:
        norms = self._norms[level - self.get_config()["min_level"]]
        return self._apply_blocks(feature_map, self._convs, norms)


class GardenBoxHead(_GardenBoxPredictor, instance_heads.DetectionHead):
    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self._conv_norms: list = self._freeze_or_omit(self._conv_norms)
        self._fc_norms: list = self._freeze_or_omit(self._fc_norms)

    @property
    def hidden_layers(self) -> list[Layer]:
        return [*self._convs, *self._fcs]

    def compute_features(
        self, roi_maps: tf.Tensor, normalize: Callable[[tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        """Maps [N, h, w, C] to [N, D], applying `normalize` after each dense layer."""
        hidden = self._apply_blocks(roi_maps, self._convs, self._conv_norms)
        hidden = tf.reshape(hidden, [-1, hidden.shape[1:].num_elements()])
        for dense, norm in zip(self._fcs, self._fc_norms, strict=True):
            hidden = normalize(self._apply_blocks(hidden, [dense], [norm]))
        return hidden


class GardenMaskHead(_GardenHead, instance_heads.MaskHead):
    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self._conv_norms: list = self._freeze_or_omit(self._conv_norms)
        self._deconv_bn: Any = self._freeze_or_omit([self._deconv_bn])[0]
        with tf.name_scope(self.predictor.name):  # Its weights are read, but it is never called.
            self.predictor.build([None, None, None, self._deconv.filters])

    @property
    def hidden_layers(self) -> list[Layer]:
        """The convolutions before the upsampling."""
        return list(self._convs)

    @property
    def predictor(self) -> Layer:
        return self._mask_regressor

    def compute_upsampled_maps(self, roi_maps: tf.Tensor) -> tf.Tensor:
        """Maps [N, h, w, C] to the predictor's inputs [N, m, m, D]."""
        layers, norms = [*self._convs, self._deconv], [*self._conv_norms, self._deconv_bn]
        return self._apply_blocks(roi_maps, layers, norms)
