"""Lists the user's files under a directory, for conversion and prediction."""

import fnmatch
import json
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from ctx_tf.utils import limits
from ctx_tf.utils.errors import UserError

DRAWN_MARKER = ".ctx-tf-drawn"  # Marks a directory that holds only drawn copies of images.
LABELS_MARKER = ".ctx-tf-labels"  # Marks a dataset that `predict --labels` wrote.

_OUTPUT_MANIFESTS = ".ctx-tf-*.json"  # See `OutputDirectory`.
_OS_METADATA_NAMES = {"$recycle.bin", ".ds_store", "@eadir", "__macosx", "desktop.ini", "thumbs.db"}
_OS_METADATA_NAMES |= {"lost+found", "system volume information"}

# Maps a directory and the names of its entries to the names that the walk skips.
type EntryFilter = Callable[[Path, Collection[str]], Collection[str]]


def is_os_metadata(name: str) -> bool:
    """Whether an operating system created this file or directory for its own use."""
    return name.startswith("._") or name.lower() in _OS_METADATA_NAMES


def is_ignored_name(name: str) -> bool:
    """Whether a file or directory is hidden or OS metadata."""
    return (name.startswith(".") and name != "..") or is_os_metadata(name)


def list_recorded_outputs(directory: Path, names: Collection[str]) -> set[Path]:
    """Returns the files that the output manifests among `names`, in `directory`, list."""
    outputs: set[Path] = set()
    for manifest in fnmatch.filter(names, _OUTPUT_MANIFESTS):
        try:
            recorded = json.loads((directory / manifest).read_bytes()).keys()
        except AttributeError, OSError, ValueError:
            continue  # The next run that writes to this directory reports the manifest.
        outputs |= {directory / name for name in recorded}
    return outputs


def walk_directory(
    root: Path,
    select_skipped: EntryFilter | None = None,
    *,
    visit_once: bool = False,
    include_broken_links: bool = False,
) -> Iterator[Path]:
    """Yields the files under `root` depth first, in name order, following symbolic links.

    Skips hidden entries, OS metadata, links to an ancestor, and the files that ctx-tf recorded as
    its output.

    Args:
        root: A directory.
        select_skipped: Selects further entries to skip in each directory.
        visit_once: Whether a directory with several paths is listed under only one. Links then
            come after their siblings.
        include_broken_links: Whether to yield links whose target does not exist.
    """
    outputs: set[Path] = set()
    visited: set[Path] = set()

    def walk(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
        resolved = directory.resolve()
        if resolved in visited or any(path.is_relative_to(resolved) for path in ancestors):
            return
        if visit_once:
            visited.add(resolved)
        if len(ancestors) > limits.MAX_DIRECTORY_DEPTH:
            raise UserError(
                f"{directory} is nested past the limit of {limits.MAX_DIRECTORY_DEPTH} directories."
            )
        with os.scandir(directory) as listing:
            entries = {entry.name: entry for entry in listing}
        if ancestors and DRAWN_MARKER in entries:
            return
        outputs.update(list_recorded_outputs(directory, entries))
        skipped = set(select_skipped(directory, entries.keys()) if select_skipped else ())
        for name in sorted(entries, key=lambda x: (visit_once and entries[x].is_symlink(), x)):
            entry, path = entries[name], directory / name
            if name in skipped or is_ignored_name(name) or (outputs and path in outputs):
                continue
            if entry.is_dir():
                yield from walk(path, (*ancestors, resolved))
            elif entry.is_file() or (include_broken_links and not path.exists()):
                yield path

    try:
        yield from walk(root, ())
    except OSError as error:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from error
