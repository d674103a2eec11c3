"""The registry of readers. Every module of this package is imported on its first use."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable

from ctx_tf.data.conversion import readers
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.samples import Labels
from ctx_tf.utils.registry import Registry

type ReadFunction = Callable[[ReaderContext], Labels]


@dataclasses.dataclass(frozen=True)
class Reader:
    name: str
    display_name: str
    suffixes: tuple[str, ...]
    priority: int
    is_fallback: bool
    read: ReadFunction


_READERS = Registry[Reader]("format")


def register_reader(
    name: str,
    *,
    display_name: str,
    suffixes: Iterable[str],
    priority: int = 0,
    is_fallback: bool = False,
) -> Callable[[ReadFunction], ReadFunction]:
    """Returns a decorator that registers a function as the reader of one annotation format.

    The function returns empty `Labels` for a source that has no file of its format.

    Args:
        name: The value of `--format`, in lower case.
        display_name: The name in messages and in `dataset.json`.
        suffixes: The suffixes of its annotation files, such as ".json". A change to such a file
            makes a conversion out of date.
        priority: Of two formats that label equally many images, the higher priority is read.
            COCO has 90, LabelMe 70, Pascal VOC 50 and YOLO 30.
        is_fallback: Whether format detection runs it only if no other reader finds an object.
    """

    def decorate(read: ReadFunction) -> ReadFunction:
        lower_suffixes = tuple(suffix.lower() for suffix in suffixes)
        _READERS.add(name, Reader(name, display_name, lower_suffixes, priority, is_fallback, read))
        return read

    return decorate


def get_reader(name: str) -> Reader:
    """Raises `UserError`, with the registered names, for an unknown `name`."""
    _import_builtin_readers()
    return _READERS.get(name)


def list_readers() -> list[Reader]:
    """Returns the readers in order of descending priority."""
    _import_builtin_readers()
    return sorted(_READERS.entries.values(), key=lambda reader: (-reader.priority, reader.name))


def get_annotation_suffixes() -> frozenset[str]:
    return frozenset(suffix for reader in list_readers() for suffix in reader.suffixes)


@functools.cache
def _import_builtin_readers() -> None:
    for module in pkgutil.iter_modules(readers.__path__):
        importlib.import_module(f"{readers.__name__}.{module.name}")
