"""Settings as flat dictionaries with dotted keys, and their parsing from files and overrides."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from official.modeling import hyperparams

from ctx_tf.utils.errors import UserError
from ctx_tf.utils.yaml_loading import load_yaml, read_yaml_file

type Settings = dict[str, Any]


class _SettingsLoader(yaml.SafeLoader):
    """Also reads 1e-4 as a float, as YAML 1.2 does, and the tuples that the Model Garden dumps."""


def _construct_list(loader: yaml.SafeLoader, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


_SettingsLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)
_SettingsLoader.add_constructor("tag:yaml.org,2002:python/tuple", _construct_list)


def flatten_settings(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for name, value in nested.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value:
            flat |= flatten_settings(value, f"{key}.")
        elif isinstance(value, os.PathLike):
            flat[key] = os.fspath(value)
        else:
            flat[key] = list(value) if isinstance(value, tuple) else value
    return flat


def apply_settings(config: hyperparams.Config, settings: Settings) -> None:
    """Overrides `config` in place."""
    for key, value in settings.items():
        nested = functools.reduce(lambda inner, name: {name: inner}, key.split(".")[::-1], value)
        config.override(nested)


def get_setting(config: hyperparams.Config, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)


def has_setting(config: hyperparams.Config, key: str, value: Any) -> bool:
    try:
        current = get_setting(config, key)
    except AttributeError:  # The key is in a section that is None.
        return False
    return value == (list(current) if isinstance(current, tuple) else current)


def diff_configs(
    first: hyperparams.Config, second: hyperparams.Config
) -> dict[str, tuple[Any, Any]]:
    """Returns both values of each key that differs. A key that one config lacks is None there."""
    left, right = flatten_settings(first.as_dict()), flatten_settings(second.as_dict())
    pairs = {key: (left.get(key), right.get(key)) for key in left | right}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def format_value(value: Any) -> str:
    """Returns `value` in the syntax of --params_override."""
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def format_setting(key: str, value: Any) -> str:
    return f"{key}={format_value(value)}"


def list_recipes() -> dict[str, Path]:
    """Returns the recipes that ship in the package, by name."""
    directory = Path(str(resources.files("ctx_tf.recipes")))
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def read_file(name: str | Path) -> Settings:
    """Reads a YAML or JSON file, or the shipped recipe of that name."""
    path = Path(name).expanduser()
    if not path.is_file():
        if path.parent.as_posix() not in (".", "configs") or path.stem not in list_recipes():
            raise UserError(f"{name}: no such config file or recipe ({', '.join(list_recipes())})")
        path = list_recipes()[path.stem]
    try:
        document = read_yaml_file(path, _SettingsLoader) or {}
    except ValueError as error:
        raise UserError(f"Cannot parse the config file {path}: {error}") from error
    if not isinstance(document, dict):
        raise UserError(f"The config file {path} must hold a YAML mapping of settings.")
    return flatten_settings(document)


def parse_override(override: str | Path | Mapping[str, Any]) -> Settings:
    """Parses `a.b=1,c=2`, inline YAML or JSON, a file's path, or a nested or dotted dictionary."""
    if isinstance(override, Mapping):
        return flatten_settings(override)
    text = str(override).strip()
    with contextlib.suppress(ValueError):  # The text is not a list of key=value pairs.
        text = hyperparams.nested_csv_str_to_json_str(text)
    advice = "Write key=value,key=value, YAML, or the path of a YAML file."
    try:
        document = load_yaml(text or "{}", _SettingsLoader)
    except ValueError as error:
        raise UserError(f"Cannot parse --params_override: {error}. {advice}") from error
    if isinstance(document, dict):
        return flatten_settings(document)
    if not Path(text).expanduser().is_file():
        raise UserError(f"Cannot parse --params_override={override}. {advice}")
    return read_file(text)
