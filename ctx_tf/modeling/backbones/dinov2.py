"""DINOv2 for levels 4 and 5, with the first stages of a ResNet-18 for the finer levels."""

from collections.abc import Sequence
from typing import Any, Self

import tensorflow as tf
import tf_keras

from ctx_tf.configs import schema
from ctx_tf.configs.schema import backbone as backbone_configs
from ctx_tf.modeling.backbones import resnet
from ctx_tf.modeling.backbones.backbone import Backbone
from ctx_tf.modeling.backbones.registry import register_backbone
from ctx_tf.modeling.backbones.vision_transformer import PATCH_STRIDE, VisionTransformer
from ctx_tf.modeling.backbones.weights import (
    Assignments,
    HubFile,
    PretrainedTensors,
    build_weights_error,
)
from ctx_tf.ops.padding_masks import compute_valid_mask

_HEAD_COUNTS = {"small": 6, "base": 12}
_HUB_REVISIONS = {
    "small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
}
_FULL_WIDTH = 64
_RESNET_DEPTH = 18


@register_backbone("dinov2", backbone_configs.DINOv2)
@tf_keras.utils.register_keras_serializable("ctx_tf")
class DINOv2(Backbone):
    """Maps normalized images [B, H, W, 3] to {"2": [B, H/4, W/4, C], ...} up to level 5.

    Levels 2 and 3 are the ResNet's res2 and res3. Level 4 concatenates the transformer's blocks
    6, 9 and 12, and level 5 is block 12 average-pooled. Levels 4 and 5 are zero in the padding,
    and do not depend on its size.

    Args:
        size: "small" or "base".
        width: The channels of an attention head and of the ResNet's stem. Pretrained weights
            need 64.
        trainable_blocks: How many of the transformer's last blocks train.
        frozen_stages: The ResNet's. 3 or more freezes all of it.
    """

    def __init__(
        self,
        size: str = "small",
        width: int = _FULL_WIDTH,
        trainable_blocks: int = 0,
        frozen_stages: int = 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        if size not in _HEAD_COUNTS:
            raise ValueError(f"size must be one of {list(_HEAD_COUNTS)}; got {size!r}.")
        self.size = size
        self.width = width
        self.trainable_blocks = trainable_blocks
        self.frozen_stages = frozen_stages
        self.resnet = resnet.ResNet(
            _RESNET_DEPTH, width, frozen_stages, 3, name="resnet", dtype=self.dtype_policy
        )
        self.transformer = VisionTransformer(
            _HEAD_COUNTS[size], width, trainable_blocks, name="transformer", dtype=self.dtype_policy
        )

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        settings = config.backbone.dinov2
        width = max(round(_FULL_WIDTH * settings.depth_multiplier), 1)
        return cls(settings.size, width, settings.trainable_blocks, config.frozen_stages)

    @classmethod
    def get_pretrained_weights(cls, config: schema.Detector) -> Sequence[HubFile]:
        settings = config.backbone.dinov2
        if settings.depth_multiplier != 1:
            raise build_weights_error(
                "Pretrained weights need task.model.backbone.dinov2.depth_multiplier=1; "
                f"got {settings.depth_multiplier}"
            )
        return [
            HubFile(f"facebook/dinov2-{settings.size}", _HUB_REVISIONS[settings.size]),
            resnet.get_hub_file(_RESNET_DEPTH),
        ]

    @property
    def output_specs(self) -> dict[str, tf.TensorShape]:
        return self.resnet.output_specs | {
            "4": tf.TensorShape([None, None, None, self.transformer.output_channels]),
            "5": tf.TensorShape([None, None, None, self.transformer.width]),
        }

    def call(self, images: tf.Tensor, image_sizes: tf.Tensor) -> dict[str, tf.Tensor]:
        maps = self.resnet(images) | {"4": self._run_transformer(images, image_sizes)}
        return self._add_level5(maps, image_sizes)

    @property
    def has_frozen_maps(self) -> bool:
        return self.resnet.has_frozen_maps and not self.trainable_blocks

    def compute_frozen_maps(
        self, images: tf.Tensor, image_sizes: tf.Tensor, min_level: int
    ) -> dict[str, tf.Tensor]:
        maps = self.resnet.compute_frozen_maps(images, image_sizes, min_level)
        return maps | {"4": self._run_transformer(images, image_sizes)}

    def complete_maps(
        self, maps: dict[str, tf.Tensor], image_sizes: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        return self._add_level5(self.resnet.complete_maps(maps, image_sizes), image_sizes)

    def _run_transformer(self, images: tf.Tensor, image_sizes: tf.Tensor) -> tf.Tensor:
        block_maps = self.transformer(images, image_sizes)
        return tf.concat([tf.cast(maps, self.compute_dtype) for maps in block_maps], axis=-1)

    def _add_level5(
        self, maps: dict[str, tf.Tensor], image_sizes: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        last_block = tf.cast(maps["4"][..., -self.transformer.width :], tf.float32)
        level5 = _pool_valid_cells(last_block, image_sizes / PATCH_STRIDE)
        return maps | {"5": tf.cast(level5, self.compute_dtype)}

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        yield from self.transformer.read_pretrained_values(tensors)
        yield from self.resnet.read_pretrained_values(tensors)

    def get_config(self) -> dict[str, Any]:
        names = ("size", "width", "trainable_blocks", "frozen_stages")
        return super().get_config() | {name: getattr(self, name) for name in names}


def _pool_valid_cells(maps: tf.Tensor, valid_size: tf.Tensor) -> tf.Tensor:
    """The mean of the valid cells of each 2x2 window of [B, H, W, C], whose padding is zero."""
    valid = tf.cast(compute_valid_mask(maps, valid_size), maps.dtype)[..., None]
    valid_fractions = tf.maximum(tf.nn.avg_pool2d(valid, 2, 2, "VALID"), 1 / 4)
    return tf.nn.avg_pool2d(maps, 2, 2, "VALID") / valid_fractions
