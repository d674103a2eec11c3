"""YAML loading with limits on the size of the source and on what its aliases expand to."""

from pathlib import Path
from typing import Any

import yaml

MAX_YAML_BYTES = 2**21
_MAX_ALIAS_CHARACTERS = 200_000
_MAX_DEPTH = 64
_MAX_NUMBER_LENGTH = 1000  # PyYAML parses base-60 numbers in quadratic time.

type LoaderClass = type[yaml.SafeLoader] | type[yaml.BaseLoader]


def load_yaml(source: str | bytes, loader_class: LoaderClass = yaml.SafeLoader) -> Any:
    """Parses one document. Raises `ValueError`, in one line, if it is invalid or past a limit."""
    if len(source) > MAX_YAML_BYTES:
        raise ValueError(f"it is larger than {MAX_YAML_BYTES // 2**20} MiB")
    try:
        loader = loader_class(source)
        if (root := loader.get_single_node()) is None:
            return None
        _check_expanded_size(root, 2 * len(source) + _MAX_ALIAS_CHARACTERS)
        return loader.construct_document(root)
    except RecursionError:
        raise ValueError(f"it nests more than {_MAX_DEPTH} levels deep") from None
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error


def read_yaml_file(path: Path, loader_class: LoaderClass = yaml.SafeLoader) -> Any:
    """As `load_yaml`. It reads no more of the file than the size limit."""
    with path.open("rb") as file:
        return load_yaml(file.read(MAX_YAML_BYTES + 1), loader_class)


def _check_expanded_size(root: yaml.Node, character_budget: int) -> None:
    """Walks the node graph as a tree, so that an anchored node counts once for each alias."""
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        character_budget -= max(len(node.value), 1)
        if character_budget < 0:
            raise ValueError(f"its aliases expand to over {_MAX_ALIAS_CHARACTERS:,} characters")
        if depth > _MAX_DEPTH:
            raise ValueError(f"it nests more than {_MAX_DEPTH} levels deep")
        if isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif node.tag.endswith((":int", ":float")) and len(node.value) > _MAX_NUMBER_LENGTH:
            raise ValueError(f"it has a number of over {_MAX_NUMBER_LENGTH:,} characters")
