"""Checks overrides against the schema's metadata, and the constraints that span several fields."""

import typing
from collections.abc import Iterator, Sequence
from typing import Any

from official.modeling import hyperparams

from ctx_tf.configs import schema
from ctx_tf.configs.keys import get_key
from ctx_tf.configs.schema.backbone import list_backbone_types
from ctx_tf.configs.settings import Settings, format_setting, format_value
from ctx_tf.utils.errors import UserError

_MODEL, _CONTEXT = "task.model.", "task.model.context."
_SEQUENCE_TYPES = (list, tuple, Sequence)


def check_types(overrides: Settings) -> None:
    """Checks that every key exists and that its value has the field's type."""
    for name, value in overrides.items():
        annotation = get_key(name).annotation
        if not _matches_type(value, annotation):
            raise UserError(f"{name} must have type {describe_type(annotation)}; got {value!r}.")


def check_overrides(config: schema.Experiment, changed: Settings) -> None:
    """Checks that `config` is consistent, and that each of its `changed` settings has an effect."""
    for name, value in changed.items():
        constraint = (info := get_key(name).info) and info.constraint
        if constraint and value is not None and not constraint.accepts(value):
            raise UserError(f"{name} must be {constraint.description}; got {format_value(value)}.")
    for name, value in changed.items():
        if name.endswith(".input_path"):
            raise UserError(f"{name} follows from --data; pass the dataset's directory there.")
        no_effect = f"{format_setting(name, value)} has no effect because"
        if not get_key(name).is_used:
            raise UserError(f"{no_effect} ctx-tf does not use this Model Garden setting.")
        for switch in get_key(name).switches:
            if not switch.is_on(config):
                raise UserError(f"{no_effect} {switch.describe_state(config)}.")
    for conflict in _find_conflicts(config):
        raise UserError(conflict)


def describe_type(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Union:
        return " or ".join(map(describe_type, arguments))
    if origin in _SEQUENCE_TYPES:
        return f"list of {describe_type(arguments[0])}"
    if annotation is type(None):
        return "null"
    return "mapping" if _is_section_type(annotation) else annotation.__name__


def _is_section_type(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, hyperparams.Config)


def _matches_type(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Union:
        return any(_matches_type(value, argument) for argument in arguments)
    if origin in _SEQUENCE_TYPES:
        return isinstance(value, list) and all(_matches_type(x, arguments[0]) for x in value)
    if _is_section_type(annotation):
        return value == {}
    return type(value) is annotation or (annotation is float and type(value) is int)


def _find_conflicts(config: schema.Experiment) -> Iterator[str]:
    task, context = config.task, config.task.model.context
    yield from _find_architecture_conflicts(task.model)
    if context.second_stage.duplicate_penalty and context.second_stage.type == "none":
        yield f"{_CONTEXT}second_stage.duplicate_penalty needs a second_stage.type."
    parts = context.rpn.enabled, context.second_stage.type != "none", context.pooling != "none"
    if task.freeze_detector and not (task.init_checkpoint and any(parts)):
        yield "task.freeze_detector needs task.init_checkpoint and context layers to train."
    if task.train_data.parser.aug_scale_min > task.train_data.parser.aug_scale_max:
        yield "task.train_data.parser.aug_scale_min cannot be above aug_scale_max."
    schedule = config.trainer.optimizer_config.learning_rate
    boundaries, rates = schedule.stepwise.boundaries or [], schedule.stepwise.values or []
    if schedule.type == "stepwise" and not 0 < len(boundaries) == len(rates) - 1:
        yield (
            "trainer.optimizer_config.learning_rate.stepwise needs boundaries, and one more value "
            f"than boundaries; got {len(boundaries)} boundaries and {len(rates)} values."
        )


def _find_architecture_conflicts(model: schema.Detector) -> Iterator[str]:
    head, backbone = model.detection_head.type, model.backbone.type
    has_fpn = model.decoder.type == "fpn"
    if backbone not in (backbone_types := list_backbone_types(model.stock_layers)):
        yield f"{_MODEL}backbone.type must be one of {', '.join(backbone_types)}; got {backbone}."
    if model.stock_layers and not (has_fpn and head == "fc"):
        yield f"{_MODEL}stock_layers needs decoder.type=fpn and detection_head.type=fc."
    if model.min_level > model.max_level:
        yield f"{_MODEL}min_level cannot be above max_level."
    if not has_fpn and (model.min_level, model.max_level) != (4, 4):
        yield f"{_MODEL}min_level and max_level must both be 4 with decoder.type=identity."
    if has_fpn and (head != "fc" or backbone == "vgg"):
        yield f"{_MODEL}decoder.type must be identity for {backbone} with the {head} head."
    if head != "fc" and backbone != ("vgg" if head == "vgg" else "resnet"):
        yield f"{_MODEL}detection_head.type={head} does not support backbone.type={backbone}."
    if backbone == "resnet" and model.backbone.resnet.deformable != (head == "position_sensitive"):
        yield (
            f"{_MODEL}backbone.resnet.deformable must be true with "
            "detection_head.type=position_sensitive, and false otherwise."
        )
    if head == "vgg" and model.roi_aligner.crop_size != 7 and model.backbone_weights != "random":
        yield f"{_MODEL}roi_aligner.crop_size must be 7 for the pretrained fc6."
    if head == "position_sensitive" and model.context.pooling == "gap":
        yield f"{_CONTEXT}pooling cannot be gap: R-FCN pools score maps, not features. Use rap."
