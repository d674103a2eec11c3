"""The layout of `predict`'s output directory, and the checks that protect the user's files."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from ctx_tf.serving.file_names import UniqueNames, split_relative_path, truncate_stem
from ctx_tf.utils.directory_walk import DRAWN_MARKER, list_recorded_outputs
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.output_directory import OutputDirectory
from ctx_tf.utils.output_files import PREDICTIONS_FILE

DRAWN_DIRECTORY = "drawn"
LABELS_DIRECTORY = "labels"
DRAWN_MARKER_PATH = f"{DRAWN_DIRECTORY}/{DRAWN_MARKER}"


def name_drawings(file_names: Iterable[str], suffix: str) -> list[str]:
    """Returns a distinct path for each input's drawing, relative to the output directory."""
    unique_names = UniqueNames()

    def name_drawing(file_name: str) -> str:
        *directories, name = split_relative_path(file_name)
        stem = truncate_stem(name[: -len(suffix)] if name.lower().endswith(suffix) else name)
        return unique_names.allocate("/".join([DRAWN_DIRECTORY, *directories, stem]), suffix)

    return [name_drawing(file_name) for file_name in file_names]


def open_output_directory(
    path: Path, drawing_names: Collection[str], input_paths: Iterable[Path]
) -> OutputDirectory:
    """Rejects `path` if the run would replace or remove an input or a file of the user's."""
    drawn_directory = path / DRAWN_DIRECTORY
    resolved_drawn_directory = drawn_directory.resolve()
    for input_path in input_paths:
        if input_path.resolve().is_relative_to(resolved_drawn_directory):
            raise UserError(
                f"The input {input_path} is in {drawn_directory}. Choose another output directory."
            )
    owned_names: set[str] = set()
    if (path / DRAWN_MARKER_PATH).exists():
        owned_names = {DRAWN_MARKER_PATH} | _list_unrecorded_outputs(path, drawing_names)
    elif not _is_absent_or_empty(drawn_directory):  # The marker would hide them from later runs.
        raise UserError(
            f"ctx-tf did not write {drawn_directory}. Move it, or choose another output directory."
        )
    output = OutputDirectory(path, "predict", owned_names)
    output.check_replaceable({PREDICTIONS_FILE, *drawing_names})
    return output


def check_no_labels(path: Path) -> None:
    """Users correct labels in place, so not even those of an earlier run are replaced."""
    if not _is_absent_or_empty(path / LABELS_DIRECTORY):
        raise UserError(
            f"{path / LABELS_DIRECTORY} already exists, and labels are never overwritten. Move it, "
            "or choose another output directory."
        )


def _is_absent_or_empty(directory: Path) -> bool:
    if directory.is_dir():
        return not any(directory.iterdir())
    return not directory.exists(follow_symlinks=False)


def _list_unrecorded_outputs(path: Path, drawing_names: Collection[str]) -> set[str]:
    """Returns the replaceable files of a run of 0.4.0, which wrote a marker but no manifest."""
    if path / DRAWN_MARKER_PATH in list_recorded_outputs(path, [x.name for x in path.iterdir()]):
        return set()
    try:
        entries = json.loads((path / PREDICTIONS_FILE).read_bytes())
        videos = {entry["file_name"] for entry in entries if "frame" in entry}
        images = {entry["file_name"] for entry in entries} - videos
        previous_names = name_drawings(images, ".jpg") + name_drawings(videos, ".mp4")
    except AttributeError, FileNotFoundError, KeyError, TypeError, ValueError:
        return set()
    return {PREDICTIONS_FILE, *previous_names, *drawing_names}
