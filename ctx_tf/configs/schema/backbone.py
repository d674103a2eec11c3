"""`task.model.backbone`."""

from dataclasses import dataclass
from typing import Any

from official.modeling import hyperparams
from official.vision.configs import backbones

from ctx_tf.configs.fields import POSITIVE, Constraint, one_of, section, setting

_REGISTERED_CONFIGS: dict[str, type[hyperparams.Config]] = {}


@dataclass
class ResNet(backbones.ResNet):
    model_id: int = setting(50, "The depth.", one_of(10, 18, 34, 50, 101, 152))
    depth_multiplier: float = setting(1.0, "Scales the width. Pretrained weights need 1.", POSITIVE)
    deformable: bool = setting(False, "Deformable convolutions in res5, for Deformable R-FCN.")


@dataclass
class VGG(hyperparams.Config):
    depth_multiplier: float = setting(1.0, "Scales the width. Pretrained weights need 1.", POSITIVE)


@dataclass
class DINOv2(hyperparams.Config):
    size: str = setting("small", "ViT-S or ViT-B.", one_of("small", "base"))
    depth_multiplier: float = setting(1.0, "Scales the width. Pretrained weights need 1.", POSITIVE)
    trainable_blocks: int = setting(
        0,
        "How many of the last transformer blocks train. 12 by default with random weights.",
        Constraint("in [0, 12]", lambda count: 0 <= count <= 12),
    )


@dataclass
class Backbone(backbones.Backbone):
    type: str = setting("resnet", "`resnet`, `vgg`, `dinov2`, or a registered backbone's name.")
    resnet: ResNet = section(ResNet)
    vgg: VGG = section(VGG)
    dinov2: DINOv2 = section(DINOv2)

    def __post_init__(self, *init_vars: Any) -> None:
        for name, config_class in _REGISTERED_CONFIGS.items():
            setattr(self, name, config_class())
        super().__post_init__(*init_vars)


def register_backbone_config(name: str, config_class: type[hyperparams.Config]) -> None:
    """Makes `task.model.backbone.type=<name>` and `task.model.backbone.<name>.*` valid keys."""
    if not name.isidentifier() or hasattr(Backbone(), name):
        raise ValueError(f"A backbone's name must be an unused identifier; got {name!r}.")
    _REGISTERED_CONFIGS[name] = config_class


def list_backbone_types(stock_layers: bool) -> list[str]:
    """Returns the Model Garden's backbones if `stock_layers`, and otherwise those of ctx-tf."""
    if stock_layers:
        return [name for name in backbones.Backbone.__annotations__ if name != "type"]
    return ["resnet", "vgg", "dinov2", *_REGISTERED_CONFIGS]
