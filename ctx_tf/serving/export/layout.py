"""The directory layout of an export: one numbered subdirectory for each version."""

from pathlib import Path

from ctx_tf.serving.export.metadata import METADATA_PATH
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.output_files import SAVED_MODEL_FILE

BYTES_SIGNATURE = "serving_default"
PIXELS_SIGNATURE = "serving_pixels"


def is_export(path: str | Path) -> bool:
    """Whether `path` is an export's version or holds numbered versions."""
    return find_version(Path(path)) is not None


def find_version(path: Path) -> Path | None:
    """Returns the version that `path` is or is a file of, or else the newest version in `path`."""
    candidates = [path.parent] if path.is_file() else [path, *reversed(_list_numbered(path))]
    return next(filter(_is_version, candidates), None)


def get_next_version(output_directory: Path) -> Path:
    if output_directory.is_file() or _is_version(output_directory):
        raise UserError(
            f"Cannot export to {output_directory}: name a directory for the numbered versions."
        )
    numbers = (int(path.name) for path in _list_numbered(output_directory))
    return output_directory / str(max(numbers, default=0) + 1)


def _is_version(directory: Path) -> bool:
    """A foreign SavedModel counts, so that it is rejected for its missing metadata."""
    return any((directory / name).is_file() for name in (METADATA_PATH, SAVED_MODEL_FILE))


def _list_numbered(directory: Path) -> list[Path]:
    paths = (path for path in directory.glob("*") if path.name.isdecimal())
    return sorted(paths, key=lambda path: int(path.name))
