"""Arguments and error handling that the public functions share."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from ctx_tf.utils.errors import UserError

type PathLike = str | os.PathLike[str]
type Metrics = dict[str, Any]


class Options(TypedDict, total=False):
    """The flags of the same names. Those that would change a trained model are rejected."""

    experiment: str
    context: str
    config_file: str | Path | Sequence[str | Path]
    params_override: str | Mapping[str, Any] | list[str]
    epochs: float
    seed: int
    precision: str
    image_size: int | str | Sequence[int]
    batch_size: int
    learning_rate: float


@contextlib.contextmanager
def translate_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        raise UserError(f"{prefix}{error.strerror or error}") from error


def parse_path(path: PathLike) -> Path:
    if "://" in os.fspath(path):
        raise UserError(f"{path} is not a local path. Mount or copy it first.")
    return Path(path).expanduser()


def parse_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    return [
        parse_path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]
