"""ResNets laid out as torchvision's, with frozen batch norm folded into the convolutions."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf
import tf_keras

from ctx_tf.configs import schema
from ctx_tf.configs.schema import backbone as backbone_configs
from ctx_tf.layers.deformable import build_offset_predictor, deform_conv2d
from ctx_tf.modeling.backbones.backbone import Backbone
from ctx_tf.modeling.backbones.registry import register_backbone
from ctx_tf.modeling.backbones.weights import (
    Assignments,
    HubFile,
    PretrainedTensors,
    build_weights_error,
)
from ctx_tf.ops.convolution import convolve

# The number of blocks in res2 to res5, by depth.
_BLOCK_COUNTS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
# torchvision's original weights, which detectors with frozen batch norm usually start from.
_HUB_REVISIONS = {
    18: "bbd144b3e5565108aad885f145491d11bc6ce807",
    34: "1b7b21cca82ff974d341713f777bf740c2db38c4",
    50: "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    101: "main",
    152: "main",
}
_FULL_WIDTH = 64
_FIRST_BOTTLENECK_DEPTH = 50
_BATCH_NORM_EPSILON = 1e-5


def get_hub_file(depth: int) -> HubFile:
    return HubFile(f"timm/resnet{depth}.tv_in1k", _HUB_REVISIONS[depth])


def compute_width(config: schema.Detector) -> int:
    """The stem's channels."""
    return round(_FULL_WIDTH * config.backbone.resnet.depth_multiplier)


def _count_channels(depth: int, width: int, level: int) -> int:
    """The output channels of a level. Level 1 is the stem."""
    if level == 1:
        return width
    return width * 2 ** (level - 2) * (4 if depth >= _FIRST_BOTTLENECK_DEPTH else 1)


class _FoldedConv(tf_keras.layers.Layer):
    """A convolution and its frozen batch norm: conv(x, kernel * scale) + shift.

    Scaling the kernel instead of the map leaves a convolution and a bias, which TensorFlow fuses
    with the sum and the ReLU that follow.
    """

    def __init__(
        self,
        channels: int,
        filters: int,
        size: int,
        stride: int = 1,
        *,
        variance: float = 2.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size = size
        self.stride = stride
        initializer = tf_keras.initializers.VarianceScaling(variance, distribution="uniform")
        self.kernel = self._add_variable(
            "kernel", (size, size, channels, filters), initializer, True
        )
        self.scale = self._add_variable("scale", (filters,), "ones", False)
        self.shift = self._add_variable("shift", (filters,), "zeros", False)

    def _add_variable(
        self, name: str, shape: tuple[int, ...], initializer: Any, trainable: bool
    ) -> tf.Variable:
        # Without autocast the kernel is folded in float32 and rounded once.
        return self.add_weight(
            f"{self.name}/{name}",
            shape,
            initializer=initializer,
            trainable=trainable,
            experimental_autocast=False,
        )

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        kernel = tf.cast(self.kernel * self.scale, maps.dtype)
        return tf.nn.bias_add(self._convolve(maps, kernel), tf.cast(self.shift, maps.dtype))

    def _convolve(self, maps: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if self.stride == 1:
            return convolve(maps, kernel)
        if self.size == 1:
            return tf.nn.conv2d(maps, kernel, self.stride, "SAME")
        # With a stride, SAME pads one side more than the other, which the weights do not expect.
        return tf.nn.conv2d(_pad_maps(maps, self.size // 2), kernel, self.stride, "VALID")

    def read_pretrained_values(self, tensors: PretrainedTensors, norm: str) -> Assignments:
        yield self.kernel, tensors.read_kernel(f"{self.name}.weight", self.kernel.shape)
        gamma, beta, mean, variance = (
            tensors.read_tensor(f"{norm}.{part}", *self.scale.shape)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gamma / np.sqrt(variance + _BATCH_NORM_EPSILON)
        yield self.scale, scale
        yield self.shift, beta - mean * scale


class _DeformableFoldedConv(_FoldedConv):
    """The convolution of Deformable R-FCN's res5. Its offsets have no pretrained values."""

    dilation = 2
    offset_groups = 4

    def __init__(self, channels: int, *args: int, **kwargs: Any) -> None:
        super().__init__(channels, *args, **kwargs)
        self.offsets = build_offset_predictor(
            self.size, self.dilation, self.offset_groups, name="offsets", dtype=self.dtype_policy
        )
        with tf.name_scope(f"{self.name}/offsets"):
            self.offsets.build([None, None, None, channels])

    def _convolve(self, maps: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return deform_conv2d(maps, self.offsets(maps), kernel, self.dilation)


def _pad_maps(maps: tf.Tensor, margin: int) -> tf.Tensor:
    return tf.pad(maps, [[0, 0], [margin, margin], [margin, margin], [0, 0]])


class _Stem(tf_keras.layers.Layer):
    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(name="stem", **kwargs)
        self.conv = _FoldedConv(3, width, 7, 2, name="conv1", dtype=self.dtype_policy)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        # After a ReLU, padding with zeros cannot change a maximum.
        return tf.nn.max_pool2d(_pad_maps(tf.nn.relu(self.conv(images)), 1), 3, 2, "VALID")

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        return self.conv.read_pretrained_values(tensors, "bn1")


class _Block(tf_keras.layers.Layer):
    """A basic or bottleneck residual block, the one at `index` in its level."""

    def __init__(
        self, depth: int, width: int, level: int, index: int, deformable: bool, **kwargs: Any
    ) -> None:
        super().__init__(name=f"layer{level - 1}.{index}", **kwargs)
        channels = _count_channels(depth, width, level if index else level - 1)
        filters = _count_channels(depth, width, level)
        stride = 2 if index == 0 and level > 2 and not deformable else 1

        def build_conv(name: str, *shape: int, variance: float = 2.0) -> _FoldedConv:
            conv_class = _DeformableFoldedConv if deformable and shape[2] == 3 else _FoldedConv
            name = f"{self.name}.{name}"
            return conv_class(*shape, variance=variance, name=name, dtype=self.dtype_policy)

        # Nothing normalizes a random network, so each branch starts small enough for the sum of
        # all of them to keep the scale of the input.
        last_variance = 1 / sum(_BLOCK_COUNTS[depth])
        if depth >= _FIRST_BOTTLENECK_DEPTH:
            inner_filters = filters // 4
            self.branch = [
                build_conv("conv1", channels, inner_filters, 1),
                build_conv("conv2", inner_filters, inner_filters, 3, stride),
                build_conv("conv3", inner_filters, filters, 1, variance=last_variance),
            ]
        else:
            self.branch = [
                build_conv("conv1", channels, filters, 3, stride),
                build_conv("conv2", filters, filters, 3, variance=last_variance),
            ]
        self.projection = (
            build_conv("downsample.0", channels, filters, 1, stride)
            if channels != filters
            else None
        )

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        shortcut = maps if self.projection is None else self.projection(maps)
        for conv in self.branch[:-1]:
            maps = tf.nn.relu(conv(maps))
        # Unlike +, add_n cannot broadcast, so it fuses into the convolution at any image size.
        return tf.nn.relu(tf.add_n([self.branch[-1](maps), shortcut]))

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        for index, conv in enumerate(self.branch, 1):
            yield from conv.read_pretrained_values(tensors, f"{self.name}.bn{index}")
        if self.projection is not None:
            yield from self.projection.read_pretrained_values(tensors, f"{self.name}.downsample.1")


class _Stage(tf_keras.layers.Layer):
    """The blocks of one level, res2 to res5."""

    def __init__(
        self, depth: int, width: int, level: int, deformable: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(name=f"layer{level - 1}", **kwargs)
        if depth not in _BLOCK_COUNTS:
            raise ValueError(f"depth must be one of {list(_BLOCK_COUNTS)}; got {depth}.")
        self.blocks = [
            _Block(depth, width, level, index, deformable, dtype=self.dtype_policy)
            for index in range(_BLOCK_COUNTS[depth][level - 2])
        ]

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        for block in self.blocks:
            maps = block(maps)
        return maps

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        for block in self.blocks:
            yield from block.read_pretrained_values(tensors)
        tensors.check_all_read(f"{self.name}.")


@register_backbone("resnet", backbone_configs.ResNet)
@tf_keras.utils.register_keras_serializable("ctx_tf")
class ResNet(Backbone):
    """Maps normalized images [B, H, W, 3] to {"2": [B, H/4, W/4, C], ...} up to `last_level`.

    Args:
        depth: 10, 18, 34, 50, 101 or 152.
        width: The stem's channels. Pretrained weights need 64.
        frozen_stages: 0 trains everything, 1 freezes the stem, 2 res2 as well, and so on to 5.
        last_level: The last level built, 2 to 5.
        deformable: Gives res5 stride 1 and deformable 3x3 convolutions of dilation 2, so that
            output "5" has the size of output "4".
    """

    def __init__(
        self,
        depth: int,
        width: int = _FULL_WIDTH,
        frozen_stages: int = 2,
        last_level: int = 5,
        deformable: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not 0 <= frozen_stages <= 5:
            raise ValueError(f"frozen_stages must be in [0, 5]; got {frozen_stages}.")
        if not 2 <= last_level <= 5:
            raise ValueError(f"last_level must be in [2, 5]; got {last_level}.")
        if deformable and last_level != 5:
            raise ValueError(f"deformable=True needs last_level=5; got {last_level}.")
        self.depth = depth
        self.width = width
        self.frozen_stages = frozen_stages
        self.last_level = last_level
        self.deformable = deformable
        self.stages = [_Stem(width, dtype=self.dtype_policy)] + [
            _Stage(depth, width, level, deformable and level == 5, dtype=self.dtype_policy)
            for level in range(2, last_level + 1)
        ]
        for stage in self.stages[:frozen_stages]:
            stage.trainable = False

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        return cls(
            config.backbone.resnet.model_id,
            compute_width(config),
            config.frozen_stages,
            last_level=4 if config.detection_head.type == "res5" else 5,
            deformable=config.backbone.resnet.deformable,
        )

    @classmethod
    def get_pretrained_weights(cls, config: schema.Detector) -> Sequence[HubFile]:
        depth, multiplier = config.backbone.resnet.model_id, config.backbone.resnet.depth_multiplier
        if depth not in _HUB_REVISIONS or compute_width(config) != _FULL_WIDTH:
            raise build_weights_error(
                f"ImageNet weights need task.model.backbone.resnet.model_id in "
                f"{list(_HUB_REVISIONS)} and depth_multiplier=1; got {depth} and {multiplier}"
            )
        return [get_hub_file(depth)]

    @property
    def output_specs(self) -> dict[str, tf.TensorShape]:
        return {
            str(level): tf.TensorShape(
                [None, None, None, _count_channels(self.depth, self.width, level)]
            )
            for level in range(2, self.last_level + 1)
        }

    def call(self, images: tf.Tensor, image_sizes: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
        return self._run_stages(images, 1, self.last_level)

    @property
    def has_frozen_maps(self) -> bool:
        return self.frozen_stages > 1

    def compute_frozen_maps(
        self, images: tf.Tensor, image_sizes: tf.Tensor, min_level: int
    ) -> dict[str, tf.Tensor]:
        last_level = min(self.frozen_stages, self.last_level)
        maps = self._run_stages(tf.cast(images, self.compute_dtype), 1, last_level)
        return {level: maps[level] for level in maps if int(level) >= min(min_level, last_level)}

    def complete_maps(
        self, maps: dict[str, tf.Tensor], image_sizes: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        level = min(self.frozen_stages, self.last_level)
        return maps | self._run_stages(maps[str(level)], level + 1, self.last_level)

    def _run_stages(
        self, maps: tf.Tensor, first_level: int, last_level: int
    ) -> dict[str, tf.Tensor]:
        outputs = {}
        for level in range(first_level, last_level + 1):
            maps = self.stages[level - 1](maps)
            if level <= self.frozen_stages:
                maps = tf.stop_gradient(maps)
            if level > 1:
                outputs[str(level)] = maps
        return outputs

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        for stage in self.stages:
            yield from stage.read_pretrained_values(tensors)

    def get_config(self) -> dict[str, Any]:
        names = ("depth", "width", "frozen_stages", "last_level", "deformable")
        return super().get_config() | {name: getattr(self, name) for name in names}


@tf_keras.utils.register_keras_serializable("ctx_tf")
class Res5Head(tf_keras.layers.Layer):
    """Maps RoI maps of level 4, [N, h, w, C4], through res5 and a spatial mean to [N, C5]."""

    def __init__(self, depth: int, width: int = _FULL_WIDTH, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.depth = depth
        self.width = width
        self.res5 = _Stage(depth, width, 5, dtype=self.dtype_policy)

    def call(self, roi_maps: tf.Tensor) -> tf.Tensor:
        # oneDNN's convolutions give an empty batch the wrong shape, so it is padded to one map.
        count = tf.shape(roi_maps)[0]
        roi_maps = tf.pad(roi_maps, [[0, tf.maximum(1 - count, 0)], [0, 0], [0, 0], [0, 0]])
        return tf.reduce_mean(self.res5(roi_maps), axis=[1, 2])[:count]

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        return self.res5.read_pretrained_values(tensors)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"depth": self.depth, "width": self.width}
