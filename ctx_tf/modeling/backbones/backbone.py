"""The base class of backbones."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from ctx_tf.configs import schema
from ctx_tf.modeling.backbones.weights import (
    Assignments,
    HubFile,
    PretrainedTensors,
    build_weights_error,
)
from ctx_tf.modeling.parameter_groups import ParameterGroup, ParameterGroups
from ctx_tf.modeling.part import DetectorPart
from ctx_tf.ops.preprocessing import DEFAULT_SIZE_DIVISIBILITY, IMAGENET_MEAN, IMAGENET_STD

# The name scope of pretrained variables, which the default `exclude_from_weight_decay` lists.
BACKBONE_SCOPE = "backbone"


class Backbone(DetectorPart, tf_keras.layers.Layer):
    """Maps normalized images to feature maps by level, where level "n" has stride 2**n.

    A subclass implements `from_detector_config`, `output_specs` and `call`. One with pretrained
    weights also implements `get_pretrained_weights` and `read_pretrained_values`. The FPN needs
    consecutive levels, from `task.model.min_level` up.

    Attributes:
        pixel_mean, pixel_std: the input normalization by RGB channel, for values from 0 to 255.
        size_divisibility: images are padded to a multiple of it, at the bottom and right.
    """

    pixel_mean: Sequence[float] = IMAGENET_MEAN
    pixel_std: Sequence[float] = IMAGENET_STD
    size_divisibility: int = DEFAULT_SIZE_DIVISIBILITY

    def __init__(self, name: str = BACKBONE_SCOPE, **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    @property
    def output_specs(self) -> dict[str, tf.TensorShape]:
        """The shape [None, None, None, C] of each output, by level."""
        raise NotImplementedError(f"{type(self).__name__} must implement output_specs.")

    def call(self, images: tf.Tensor, image_sizes: tf.Tensor) -> dict[str, tf.Tensor]:
        """Maps images [B, H, W, 3] to [B, H / 2**n, W / 2**n, C] by level.

        `image_sizes`, float32 [B, 2], holds each image's height and width without padding. A
        backbone with global attention needs it to mask the padding.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement call.")

    @property
    def has_frozen_maps(self) -> bool:
        """Whether `call` is `complete_maps` after `compute_frozen_maps`, which can be cached."""
        return False

    def compute_frozen_maps(
        self, images: tf.Tensor, image_sizes: tf.Tensor, min_level: int
    ) -> dict[str, tf.Tensor]:
        """The outputs that no trainable variable affects and that levels from `min_level` need."""
        raise NotImplementedError(f"{type(self).__name__} must implement compute_frozen_maps.")

    def complete_maps(
        self, maps: dict[str, tf.Tensor], image_sizes: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """Adds the remaining levels to the `maps` of `compute_frozen_maps`."""
        raise NotImplementedError(f"{type(self).__name__} must implement complete_maps.")

    @classmethod
    def get_pretrained_weights(cls, config: schema.Detector) -> Sequence[HubFile]:
        """The files that `task.model.backbone_weights=imagenet` downloads.

        A backbone that combines networks lists one file for each. Their tensor names must differ.
        """
        raise build_weights_error(f"The backbone {cls.__name__} declares no pretrained weights")

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        """Pairs each pretrained variable with its value."""
        raise build_weights_error(f"The backbone {type(self).__name__} cannot read a weights file")

    def get_parameter_groups(self) -> ParameterGroups:
        return {ParameterGroup.BACKBONE: self.variables}
