"""Builds a detector from its config, and initializes it from pretrained weights."""

from pathlib import Path
from typing import Any

import tensorflow as tf
import tf_keras
from official.vision.modeling import backbones as stock_backbones

from ctx_tf.configs import schema
from ctx_tf.modeling.backbones import Backbone, weights
from ctx_tf.modeling.backbones.backbone import BACKBONE_SCOPE
from ctx_tf.modeling.backbones.registry import BACKBONES
from ctx_tf.modeling.batch_norm import create_mirrored_variable, freeze_batch_norms
from ctx_tf.modeling.context.proposal_refiner import ProposalRefiner
from ctx_tf.modeling.context.refiners import PaperRefiner, RepooledRefiner
from ctx_tf.modeling.context.region_pooling import RegionPooling
from ctx_tf.modeling.context.scene_head import SceneHead
from ctx_tf.modeling.detector import Detector
from ctx_tf.modeling.fpn import build_fpn
from ctx_tf.modeling.heads.boundary_head import BoundaryHead
from ctx_tf.modeling.heads.box_heads import BOX_HEADS, PretrainedHead
from ctx_tf.modeling.heads.mask_head import MaskHead
from ctx_tf.modeling.parameter_groups import assign_parameter_groups
from ctx_tf.modeling.part import DetectorPart
from ctx_tf.modeling.rpn.head import RPNHead
from ctx_tf.ops.convolution import install_convolve
from ctx_tf.ops.preprocessing import Preprocessor
from ctx_tf.runtime.private_apis import use_scratch_graph
from ctx_tf.utils.errors import UserError


def build_detector(config: schema.Detector) -> Detector:
    """A detector with all its variables, randomly initialized and assigned to optimizer groups."""
    preprocessor = build_preprocessor(config)
    with tf.variable_creator_scope(create_mirrored_variable):
        backbone = _build_backbone(config)
        decoder = None
        if config.decoder.type != "identity":
            decoder = build_fpn(config, backbone.output_specs)
        heads: dict[str, Any] = {
            name: head_class.from_detector_config(config)
            for name, head_class in _select_heads(config).items()
        }
        model = Detector(config, preprocessor, backbone=backbone, decoder=decoder, **heads)
        side = 2 * preprocessor.size_divisibility
        trace = tf.autograph.experimental.do_not_convert(model.__call__)
        with use_scratch_graph():
            trace(tf.zeros([1, side, side, 3]), tf.fill([1, 2], float(side)))
    install_convolve(model)
    for part in model.get_parts().values():
        if isinstance(part, DetectorPart):  # A stock backbone trains in the default group.
            assign_parameter_groups(part.get_parameter_groups())
    return model


def build_preprocessor(config: schema.Detector) -> Preprocessor:
    """The resizing, normalization and padding that the detector's backbone declares."""
    backbone = Backbone if config.stock_layers else BACKBONES.get(config.backbone.type)
    return Preprocessor(
        config.input_size,
        backbone.pixel_mean,
        backbone.pixel_std,
        backbone.size_divisibility,
        config.tiling.scale,
    )


def get_loss_weights(config: schema.Task) -> dict[str, float]:
    """The weight of each loss of `Detector.compute_losses`, by name."""
    return {
        name: weight
        for head_class in _select_heads(config.model).values()
        for name, weight in head_class.get_loss_weights(config).items()
    }


def check_pretrained_weights(config: schema.Task) -> None:
    """Downloads or opens the weights that a new model starts from, or raises `UserError`."""
    if not config.init_checkpoint and config.model.backbone_weights != "random":
        _open_pretrained_weights(config.model)


def load_pretrained_weights(model: Detector) -> None:
    """Loads `backbone_weights` into the backbone, and into a box head from the same network."""
    head = model.detection_head
    layers = [model.backbone, *([head.trunk] if isinstance(head, PretrainedHead) else [])]
    weights.load_weights(layers, _open_pretrained_weights(model.config))


def _open_pretrained_weights(config: schema.Detector) -> weights.PretrainedTensors:
    if config.stock_layers:
        raise UserError("task.model.stock_layers=true needs a stock task.init_checkpoint.")
    if config.backbone_weights != "imagenet":
        path = Path(config.backbone_weights).expanduser()
        return weights.PretrainedTensors(sorted(path.rglob("*.safetensors")) or [path])
    hub_files = BACKBONES.get(config.backbone.type).get_pretrained_weights(config)
    return weights.PretrainedTensors([weights.download_weights(file) for file in hub_files])


def _build_backbone(config: schema.Detector) -> tf_keras.layers.Layer:
    with tf.name_scope(BACKBONE_SCOPE):
        if not config.stock_layers:
            return BACKBONES.get(config.backbone.type).from_detector_config(config)
        spec = tf_keras.layers.InputSpec(shape=[None, None, None, 3])
        norms = config.norm_activation.replace(use_sync_bn=False)
        stock = stock_backbones.factory.build_backbone(spec, config.backbone, norms)
        return freeze_batch_norms(stock)


def _select_heads(config: schema.Detector) -> dict[str, type[DetectorPart]]:
    """The parts after the backbone and decoder, by attribute name, in the order of creation."""
    context, stage = config.context, config.context.second_stage
    heads: dict[str, tuple[type[DetectorPart], bool]] = {
        "rpn_head": (RPNHead, True),
        "detection_head": (BOX_HEADS[config.detection_head.type], True),
        "mask_head": (MaskHead, config.include_mask),
        "proposal_refiner": (ProposalRefiner, context.rpn.enabled),
        "region_pooling": (RegionPooling, context.pooling != "none"),
        "paper_refiner": (PaperRefiner, stage.type == "paper"),
        "repooled_refiner": (RepooledRefiner, stage.type == "repooled"),
        "edge_reader": (BoundaryHead, stage.reads_edges()),
        "scene_head": (SceneHead, context.scene_loss),
    }
    return {name: head_class for name, (head_class, enabled) in heads.items() if enabled}
