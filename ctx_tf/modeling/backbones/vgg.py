"""VGG-16 as Faster R-CNN uses it: the convolutions as backbone, fc6 and fc7 as head."""

from collections.abc import Sequence
from typing import Any, Self

import tensorflow as tf
import tf_keras

from ctx_tf.configs import schema
from ctx_tf.configs.schema import backbone as backbone_configs
from ctx_tf.modeling.backbones.backbone import Backbone
from ctx_tf.modeling.backbones.registry import register_backbone
from ctx_tf.modeling.backbones.weights import (
    Assignments,
    HubFile,
    PretrainedTensors,
    build_weights_error,
)

# For each stage, its channels as a multiple of the width, and the indices of its convolutions
# in torchvision's `features`.
_STAGES = ((1, (0, 2)), (2, (5, 7)), (4, (10, 12, 14)), (8, (17, 19, 21)), (8, (24, 26, 28)))
_HUB_FILE = HubFile("timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f")
_FULL_WIDTH = 64
_FULL_UNITS = 4096
_FULL_ROI_MAP = (7, 7, 8 * _FULL_WIDTH)


@register_backbone("vgg", backbone_configs.VGG)
@tf_keras.utils.register_keras_serializable("ctx_tf")
class VGG16(Backbone):
    """Maps normalized images [B, H, W, 3] to {"4": conv5_3, [B, H/16, W/16, 8 * width]}.

    Args:
        width: The channels of conv1. Pretrained weights need 64.
        frozen_stages: How many of conv1 to conv5 do not train.
    """

    def __init__(self, width: int = _FULL_WIDTH, frozen_stages: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 <= frozen_stages <= len(_STAGES):
            raise ValueError(f"frozen_stages must be in [0, 5]; got {frozen_stages}.")
        self.width = width
        self.frozen_stages = frozen_stages
        # Flat, because the .keras format omits the layers of nested lists.
        self.convs = {
            str(index): tf_keras.layers.Conv2D(
                width * multiple,
                3,
                padding="same",
                activation="relu",
                kernel_initializer="he_uniform",
                trainable=stage > frozen_stages,
                name=f"features.{index}",
                dtype=self.dtype_policy,
            )
            for stage, (multiple, indices) in enumerate(_STAGES, 1)
            for index in indices
        }

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        return cls(round(_FULL_WIDTH * config.backbone.vgg.depth_multiplier), config.frozen_stages)

    @classmethod
    def get_pretrained_weights(cls, config: schema.Detector) -> Sequence[HubFile]:
        multiplier, head = config.backbone.vgg.depth_multiplier, config.detection_head
        if multiplier != 1:
            raise build_weights_error(
                "ImageNet weights need task.model.backbone.vgg.depth_multiplier=1; "
                f"got {multiplier}"
            )
        if head.type == "vgg" and head.fc_dims != _FULL_UNITS:
            raise build_weights_error(
                f"ImageNet weights need task.model.detection_head.fc_dims={_FULL_UNITS}; "
                f"got {head.fc_dims}"
            )
        return [_HUB_FILE]

    @property
    def output_specs(self) -> dict[str, tf.TensorShape]:
        return {"4": tf.TensorShape([None, None, None, 8 * self.width])}

    def call(self, images: tf.Tensor, image_sizes: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
        maps = images
        for stage, (_, indices) in enumerate(_STAGES, 1):
            if stage > 1:
                maps = tf.nn.max_pool2d(maps, 2, 2, "VALID")
            for index in indices:
                maps = self.convs[str(index)](maps)
            if stage == self.frozen_stages:
                maps = tf.stop_gradient(maps)
        return {"4": maps}

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        self(tf.zeros([1, 16, 16, 3]))  # Creates the variables.
        for conv in self.convs.values():
            yield conv.kernel, tensors.read_kernel(f"{conv.name}.weight", conv.kernel.shape)
            yield conv.bias, tensors.read_tensor(f"{conv.name}.bias", conv.filters)
        tensors.check_all_read("features.")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"width": self.width, "frozen_stages": self.frozen_stages}


@tf_keras.utils.register_keras_serializable("ctx_tf")
class VGGHead(tf_keras.layers.Layer):
    """Maps RoI maps [N, 7, 7, C] through fc6 and fc7, without dropout, to [N, units]."""

    def __init__(self, units: int = _FULL_UNITS, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.fc6, self.fc7 = (
            tf_keras.layers.Dense(
                units, "relu", kernel_initializer="he_uniform", name=name, dtype=self.dtype_policy
            )
            for name in ("fc6", "fc7")
        )

    def call(self, roi_maps: tf.Tensor) -> tf.Tensor:
        return self.fc7(self.fc6(tf.reshape(roi_maps, [-1, roi_maps.shape[1:].num_elements()])))

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        self(tf.zeros([1, *_FULL_ROI_MAP]))  # Creates the variables.
        height, width, channels = _FULL_ROI_MAP
        if "classifier.0.weight" in tensors:  # torchvision has matrices where timm has kernels.
            fc6, fc7 = "classifier.0", "classifier.3"
            shape6, shape7 = [height * width * channels], [self.units]
        else:
            fc6, fc7 = "pre_logits.fc1", "pre_logits.fc2"
            shape6, shape7 = [channels, height, width], [self.units, 1, 1]
        # Both flatten a map with its channels first.
        kernel = tensors.read_tensor(f"{fc6}.weight", self.units, *shape6)
        kernel = kernel.reshape(self.units, channels, height, width).transpose(2, 3, 1, 0)
        yield self.fc6.kernel, kernel.reshape(-1, self.units)
        yield self.fc6.bias, tensors.read_tensor(f"{fc6}.bias", self.units)
        kernel = tensors.read_tensor(f"{fc7}.weight", self.units, *shape7)
        yield self.fc7.kernel, kernel.reshape(self.units, self.units).T
        yield self.fc7.bias, tensors.read_tensor(f"{fc7}.bias", self.units)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units}
