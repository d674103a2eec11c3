"""The config files of YOLO datasets, which state the class names and the splits."""

import dataclasses
import re
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from ctx_tf.data.conversion.errors import InvalidInputError, raise_as_invalid_input
from ctx_tf.data.conversion.image_index import count_common_prefix, normalize_name, split_path
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.parsing import (
    parse_class_name,
    read_head,
    read_lines,
    read_text,
)
from ctx_tf.data.conversion.samples import ClassTable
from ctx_tf.data.conversion.source import Source
from ctx_tf.data.conversion.splits import infer_split, is_split_name
from ctx_tf.utils.yaml_loading import MAX_YAML_BYTES, load_yaml

_CLASS_LIST_STEMS = frozenset(
    {"class", "classes", "classnames", "label", "labels", "names", "predefinedclasses"}
)
_MAX_CLASS_LIST_BYTES = 2**21
_TOP_LEVEL_YAML_KEY = re.compile(r"""(^|\A\{[^{}]*?)["']?(names|nc)["']? *:""", re.MULTILINE)
_DARKNET_KEY = re.compile(r"^\s*names\s*=", re.MULTILINE)
_NUMBERED_NAME = re.compile(r"(\d{1,9})[\s:,]+(.+)")


@dataclasses.dataclass(frozen=True, eq=False)
class YoloConfig:
    path: Path
    names: ClassTable
    splits: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # split, stated path
    has_keypoints: bool = False

    def get_class_name(self, class_id: int) -> str:
        if class_id not in self.names:
            id_range = f"{min(self.names)} to {max(self.names)}"
            raise InvalidInputError(
                f"class {class_id} is not in {self.path.name}, which has {id_range}"
            )
        return self.names[class_id]


def read_configs(context: ReaderContext, label_paths: set[Path]) -> list[YoloConfig]:
    """Reads Ultralytics' YAML files; else Darknet's .data files; else plain class lists."""
    source, log = context.source, context.log
    class_lists = source.list_files(".names", ".labels") + [
        path
        for path in source.list_files(".txt")
        if normalize_name(path.stem).replace("_", "") in _CLASS_LIST_STEMS
        and path not in label_paths
    ]

    def read_files(
        paths: list[Path], read: Callable[[Path], YoloConfig | None]
    ) -> list[YoloConfig]:
        configs = []
        for path in paths:
            with log.reading(path):
                configs.append(read(path))
        return list(filter(None, configs))

    yaml_configs = read_files(source.list_files(".yaml", ".yml"), _read_ultralytics_config)
    if configs := [config for config in yaml_configs if config.names]:
        label_directories = {path.parent for path in label_paths}
        for path in class_lists:
            if path.parent in label_directories:
                _check_class_order(path, configs, log)
        return configs
    darknet_configs = read_files(
        source.list_files(".data"), lambda path: _read_darknet_config(path, class_lists, source)
    )
    if configs := [config for config in darknet_configs if config.names]:
        return configs
    splits = [split for config in yaml_configs for split in config.splits]
    configs = read_files(class_lists, lambda path: YoloConfig(path, _read_class_list(path), splits))
    return [config for config in configs if config.names]


def find_nearest_config(
    directory: Path, configs: list[YoloConfig], log: ConversionLog
) -> YoloConfig | None:
    """Logs a problem if two configs with different names are equally near `directory`."""

    def get_proximity(config: YoloConfig) -> tuple[int, int]:
        common_count = count_common_prefix(directory.parts, config.path.parent.parts)
        return common_count, -len(config.path.parts)

    nearest = max(configs, key=get_proximity, default=None)
    for config in configs:
        is_tied = nearest and get_proximity(config) == get_proximity(nearest)
        if nearest and is_tied and config.names != nearest.names:
            log.problem(nearest.path, f"{log.name(config.path)} names other classes. Remove one.")
    return nearest


def resolve_config_path(
    stated_path: str, config_path: Path, candidates: Iterable[Path], source: Source
) -> list[Path]:
    """Returns the `candidates` that best match `stated_path`, which may be another machine's."""
    stated_names = [normalize_name(part) for part in split_path(stated_path)]
    if not stated_names:
        return [config_path.parent]
    ranks = {}
    for candidate in candidates:
        is_below_config = candidate.is_relative_to(config_path.parent)
        names = [normalize_name(part) for part in source.parts(candidate)]
        if is_below_config:
            names = names[len(source.parts(config_path)) - 1 :]
        suffix_length = count_common_prefix(names[::-1], stated_names[::-1])
        is_full_match = suffix_length == min(len(names), len(stated_names))
        # "valid/images" must not match a directory that is only "images".
        is_same_split = infer_split(stated_names[-2:]) in (None, infer_split(names))
        if suffix_length and is_same_split and (is_full_match or candidate.is_file()):
            ranks[candidate] = (is_below_config, suffix_length, -len(names))
    best_rank = max(ranks.values(), default=None)
    return [candidate for candidate, rank in ranks.items() if rank == best_rank]


def _check_class_order(class_list: Path, configs: list[YoloConfig], log: ConversionLog) -> None:
    """A labelling tool writes `class_list`, whereas a user types the YAML file."""
    config = find_nearest_config(class_list.parent, configs, log)
    with log.reading(class_list):
        names = _read_class_list(class_list)
        if config and names != config.names and set(names.values()) == set(config.names.values()):
            raise InvalidInputError(
                f"{log.name(config.path)} has these classes in another order. Remove the wrong one."
            )


def _read_class_list(path: Path) -> ClassTable:
    """Accepts one name a line, optionally after its id from 0, or all names on one line."""
    lines = read_lines(path, _MAX_CLASS_LIST_BYTES)
    numbered = {int(m[1]): m[2] for m in map(_NUMBERED_NAME.fullmatch, lines) if m}
    if sorted(numbered) == list(range(len(lines))):
        lines = [numbered[class_id] for class_id in sorted(numbered)]
    elif len(lines) == 1:
        lines = [name for name in re.split(r"[,;\t]", lines[0]) if name.strip()]
    return dict(enumerate(map(parse_class_name, lines)))


def _get_stated_splits(settings: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        (split, stated_path)
        for key, value in settings.items()
        if is_split_name(key) and (split := infer_split([key]))
        for stated_path in (value if isinstance(value, list) else [value])
        if isinstance(stated_path, str) and stated_path
    ]


def _read_ultralytics_config(path: Path) -> YoloConfig | None:
    head_lines = [line for line in read_head(path).splitlines() if not line.startswith("#")]
    if not _TOP_LEVEL_YAML_KEY.search(textwrap.dedent("\n".join(head_lines))):
        return None
    text = read_text(path, MAX_YAML_BYTES).replace("\\", "/").expandtabs(2)
    with raise_as_invalid_input(ValueError):
        # BaseLoader keeps scalars as strings, so that classes "no" and "010" keep their names.
        settings = load_yaml(text, yaml.BaseLoader)
    if not isinstance(settings, dict):
        return None
    if not isinstance(names := settings.get("names"), list | dict):
        names = []
    entries = enumerate(names) if isinstance(names, list) else names.items()
    table: ClassTable = dict(
        sorted((_parse_class_id(key), parse_class_name(name)) for key, name in entries)
    )
    return YoloConfig(path, table, _get_stated_splits(settings), "kpt_shape" in settings)


def _parse_class_id(key: int | str) -> int:
    try:
        return int(key)
    except ValueError:
        raise InvalidInputError(f"the keys of names must be class numbers; got {key!r}") from None


def _read_darknet_config(path: Path, class_lists: list[Path], source: Source) -> YoloConfig | None:
    if not _DARKNET_KEY.search(read_head(path)):
        return None
    pairs = (line.partition("=") for line in read_lines(path, _MAX_CLASS_LIST_BYTES))
    settings = {key.strip(): value.strip() for key, _, value in pairs}
    if not split_path(settings.get("names", "")):
        return None
    if not (matches := resolve_config_path(settings["names"], path, class_lists, source)):
        return None
    return YoloConfig(path, _read_class_list(matches[0]), _get_stated_splits(settings))
