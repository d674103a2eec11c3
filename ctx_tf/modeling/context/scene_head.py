"""Predicts which classes occur in an image. Most of its gain comes from its loss."""

import math
from typing import Any, Self

import tensorflow as tf
import tf_keras

from ctx_tf.configs import schema
from ctx_tf.losses.classification import compute_scene_loss
from ctx_tf.losses.reduction import Losses
from ctx_tf.losses.target_assignment import GroundTruth
from ctx_tf.modeling.class_layout import (
    CLASS_SCORES,
    BoxHeadLayouts,
    ClassIndexedVariable,
    describe_outputs,
)
from ctx_tf.modeling.part import DetectorPart
from ctx_tf.ops.layer_normalization import normalize_features
from ctx_tf.ops.padding_masks import compute_valid_mask, masked_spatial_mean


def compute_class_prior(scene_logits: tf.Tensor) -> tf.Tensor:
    """A term [B, 1, K + 1] that lowers regions' logits of classes that are probably absent.

    It is zero from a probability of 0.5, which an untrained head predicts. Training omits it,
    because the head is more accurate on its training images than on others.
    """
    penalty = tf.minimum(tf.math.log_sigmoid(scene_logits) + math.log(2), 0.0)
    return tf.pad(penalty / 2, [[0, 0], [1, 0]])[:, tf.newaxis]


class SceneHead(DetectorPart, tf_keras.layers.Layer):
    def __init__(self, num_foreground_classes: int, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.classifier = tf_keras.layers.Dense(
            num_foreground_classes, kernel_initializer="zeros", dtype="float32"
        )

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        return cls(config.num_classes - 1)

    def call(self, feature_map: tf.Tensor, valid_size: tf.Tensor) -> tf.Tensor:
        """Logits [B, K] from the top left `valid_size` [B, 2] cells of a map [B, H, W, C]."""
        feature_map = tf.cast(feature_map, tf.float32)
        valid = compute_valid_mask(feature_map, valid_size)[..., tf.newaxis]
        maximum = tf.reduce_max(tf.where(valid, feature_map, 0.0), axis=[1, 2])
        mean = masked_spatial_mean(feature_map, valid_size)
        return self.classifier(
            tf.concat([normalize_features(mean), normalize_features(maximum)], axis=1)
        )

    @classmethod
    def get_loss_weights(cls, config: schema.Task) -> dict[str, float]:
        return {"scene_loss": config.losses.scene_weight}

    def compute_losses(self, logits: tf.Tensor, ground_truth: GroundTruth) -> Losses:
        return {"scene_loss": compute_scene_loss(logits, ground_truth)}

    def get_class_indexed_variables(self, layouts: BoxHeadLayouts) -> list[ClassIndexedVariable]:
        return describe_outputs(self.classifier, [CLASS_SCORES])
