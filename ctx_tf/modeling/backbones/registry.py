"""The backbones that `task.model.backbone.type` can name."""

from collections.abc import Callable

from official.modeling import hyperparams

from ctx_tf.configs import schema
from ctx_tf.modeling.backbones.backbone import Backbone
from ctx_tf.utils.registry import Registry

BACKBONES = Registry[type[Backbone]]("task.model.backbone.type")


def register_backbone[BackboneClass: type[Backbone]](
    name: str, config_class: type[hyperparams.Config] = hyperparams.Config
) -> Callable[[BackboneClass], BackboneClass]:
    """A class decorator that makes a backbone available as `task.model.backbone.type=<name>`.

    The fields of the dataclass `config_class` become the keys `task.model.backbone.<name>.*`.
    A program must register the backbone before it creates or loads a model that uses it.
    """

    def decorate(backbone_class: BackboneClass) -> BackboneClass:
        # The schema already has the sections of the built-in backbones.
        if type(getattr(schema.Backbone(), name, None)) is not config_class:
            schema.register_backbone_config(name, config_class)
        BACKBONES.add(name, backbone_class)
        return backbone_class

    return decorate
