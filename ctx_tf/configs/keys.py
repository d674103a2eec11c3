"""Looks up dotted keys in the schema, combining each field's metadata with that of its sections."""

import difflib
import functools
import typing
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from official.modeling import hyperparams

from ctx_tf.configs import schema
from ctx_tf.configs.fields import FieldInfo, Scope, Switch, find_field_info, when
from ctx_tf.configs.schema.backbone import list_backbone_types
from ctx_tf.configs.schema.optimization import MovingAverage
from ctx_tf.utils.errors import UserError


class Key(NamedTuple):
    name: str
    annotation: Any
    info: FieldInfo | None  # None if the schema does not declare the field.
    is_section: bool
    is_used: bool  # Whether any config gives the key an effect.
    switches: Sequence[Switch]  # It has an effect if all of these are on.
    scope: Scope
    passthrough: Sequence[Switch] | None


_ROOT = Key("", schema.Experiment, None, True, True, (), Scope.MODEL, None)


def index_keys() -> dict[str, Key]:
    """Returns every section and setting by dotted name, those of registered backbones included."""
    return _build_index(tuple(list_backbone_types(stock_layers=False)))


@functools.cache
def _build_index(backbone_types: tuple[str, ...]) -> dict[str, Key]:
    """`backbone_types` is the cache key only: registering a backbone adds keys."""
    template = schema.Experiment()
    template.trainer.optimizer_config.ema = MovingAverage()
    return {key.name: key for key in _walk_keys(template, _ROOT)}


def get_key(name: str) -> Key:
    if name not in (keys := index_keys()):
        used = [key.name for key in keys.values() if key.is_used and not key.is_section]
        matches = [key for key in used if key.endswith(f".{name}")]
        matches = matches or difflib.get_close_matches(name, used, n=1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        raise UserError(f"Unknown config key {name}.{hint}")
    return keys[name]


def _walk_keys(config: hyperparams.Config, parent: Key) -> Iterator[Key]:
    annotations = typing.get_type_hints(type(config))
    for name, value in vars(config).items():
        if name in config.RESERVED_ATTR:
            continue
        info = find_field_info(config, name)
        switches = list(parent.switches)
        if isinstance(config, hyperparams.OneOfConfig) and name != "type":
            switches.append(when(f"{parent.name}.type", name))
        switches += (parent.passthrough or ()) if info is None else info.requires
        key = Key(
            name=f"{parent.name}.{name}".lstrip("."),
            annotation=annotations.get(name, type(value)),
            info=info,
            is_section=isinstance(value, hyperparams.Config),
            is_used=parent.is_used and (info is not None or parent.passthrough is not None),
            switches=switches,
            scope=(info and info.scope) or parent.scope,
            passthrough=parent.passthrough
            if info is None or info.passthrough is None
            else info.passthrough,
        )
        yield key
        if key.is_section:
            yield from _walk_keys(value, key)
