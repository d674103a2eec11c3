"""Backbones and their pretrained weights. Importing a backbone's module registers it."""

from ctx_tf.modeling.backbones import dinov2, resnet, vgg
from ctx_tf.modeling.backbones.backbone import Backbone
from ctx_tf.modeling.backbones.registry import register_backbone
from ctx_tf.modeling.backbones.weights import Assignments, HubFile, PretrainedTensors

__all__ = [
    "Assignments",
    "Backbone",
    "HubFile",
    "PretrainedTensors",
    "dinov2",
    "register_backbone",
    "resnet",
    "vgg",
]
