"""Lists the images and videos that `predict` reads."""

import dataclasses
import glob
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ctx_tf.data.conversion.source import IMAGE_SUFFIXES
from ctx_tf.data.dataset import Dataset, is_converted_dataset
from ctx_tf.data.records import read_split
from ctx_tf.images.loading import read_image_bytes
from ctx_tf.utils.directory_walk import DRAWN_MARKER, LABELS_MARKER, is_ignored_name, walk_directory
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import path_exists

_VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv")


class InputImage(NamedTuple):
    display_name: str  # For messages.
    entry_keys: dict[str, Any]  # Identify its entries in predictions.json.
    read_bytes: Callable[[], bytes]


@dataclasses.dataclass(frozen=True)
class Inputs:
    image_names: list[str]  # The `file_name` of each of `images`. A dataset may repeat one.
    images: Iterable[InputImage]
    videos: dict[str, Path]  # By `file_name`.
    paths: list[Path]  # Every file that is read.


def collect_inputs(source: Path, split: str | None) -> Inputs:
    """`source` is an image, a video, a directory, a glob or a converted dataset."""
    if is_converted_dataset(source):
        return _collect_split(Dataset.load(source), split)
    if split is not None:
        raise UserError(f"{source} is not a converted dataset, so it has no {split} split.")
    files = find_files(source)
    videos = {name: path for name, path in files.items() if _is_video(path)}
    images = {
        name: InputImage(str(path), {"file_name": name}, partial(read_image_bytes, path))
        for name, path in files.items()
        if name not in videos
    }
    return Inputs(list(images), images.values(), videos, list(files.values()))


def _collect_split(dataset: Dataset, split: str | None) -> Inputs:
    split = split or next((name for name in ("val", "test") if name in dataset.splits), "train")
    names = [record.file_name for record in read_split(dataset, split, images=False, masks=False)]
    images = (
        InputImage(
            record.file_name,
            {"file_name": record.file_name, "image_id": record.image_id},
            partial(bytes, record.encoded),
        )
        for record in read_split(dataset, split, masks=False)
    )
    return Inputs(names, images, {}, dataset.list_files(split))


def find_files(source: Path) -> dict[str, Path]:
    """Returns the images and videos of a file, directory or glob.

    The keys are their paths relative to the directory, or to the glob's wildcard-free prefix.
    """
    if source.is_file():
        return {source.name: source}
    if source.is_dir():
        root, paths = source, _walk_inputs(source)
    else:
        root = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, source.parts))
        if root == source:
            cause = "is not a file or a directory" if path_exists(source) else "does not exist"
            raise UserError(f"{source} {cause}.")
        paths = _expand_glob(source, root)
    files = {path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES or _is_video(path)}
    if not files:
        raise UserError(f"Found no image or video in {source}.")
    return {path.relative_to(root).as_posix(): path for path in sorted(files)}


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES


def _walk_inputs(root: Path) -> Iterator[Path]:
    def select_image_copies(directory: Path, names: Collection[str]) -> Collection[str]:
        return names if LABELS_MARKER in names and directory != root else ()

    return walk_directory(root, select_image_copies, visit_once=True, include_broken_links=True)


def _expand_glob(pattern: Path, root: Path) -> Iterator[Path]:
    """Yields the matching files, and the files under the matching directories."""

    def is_excluded(path: Path) -> bool:
        markers = (path / DRAWN_MARKER, path / LABELS_MARKER)
        return is_ignored_name(path.name) or any(marker.exists() for marker in markers)

    walked: set[Path] = set()
    # Path.glob would not follow links under `**`.
    for path in map(Path, glob.iglob(str(pattern), recursive=True)):  # noqa: PTH207
        ancestry = [path, *path.parents][: len(path.parts) - len(root.parts)]
        if walked.intersection(path.parents) or any(map(is_excluded, ancestry)):
            continue
        if path.is_dir():
            walked.add(path)
            yield from _walk_inputs(path)
        elif path.is_file() or not path.exists():
            yield path
