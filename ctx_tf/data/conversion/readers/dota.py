"""DOTA text labels: one file for each image, with rows of `x1 y1 ... x4 y4 class difficulty`."""

import collections
import itertools
import re
from pathlib import Path

import numpy as np

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.readers.context import ReaderContext, SidecarFile
from ctx_tf.data.conversion.readers.image_entries import ImageEntry, resolve_entries
from ctx_tf.data.conversion.readers.parsing import (
    parse_class_name,
    parse_number,
    parse_optional_number,
    read_head,
    read_text,
)
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.samples import Instance, Labels, compute_enclosing_box

_HEADER = re.compile(r"\s*(imagesource|gsd|acquisition dates?)\s*:|\W*x1\W+y1\b", re.IGNORECASE)
_COORDINATE_COUNT = 8
_PROBED_FILE_COUNT = 16  # non-empty files in each directory
_PROBED_LINE_COUNT = 4


@register_reader("dota", display_name="DOTA", suffixes=[".txt"], priority=35)
def read_dota(context: ReaderContext) -> Labels:
    by_directory = collections.defaultdict(list)
    for path in context.source.list_files(".txt"):
        by_directory[path.parent].append(path)
    files = []
    for directory, paths in by_directory.items():
        with context.log.reading(directory):
            files += [_read_file(path, context) for path in _select_label_files(paths, context)]
    entries = [
        ImageEntry(path, "", instances, is_sidecar=True)
        for path, instances in context.drop_detection_directories(files).items()
    ]
    return Labels(resolve_entries(entries, context))


def _select_label_files(paths: list[Path], context: ReaderContext) -> list[Path]:
    """Returns the label files among the `paths` of one directory, which is probed as a whole."""
    has_image = context.index.has_image
    if not (context.is_format_forced or paths[0].parent.name.lower().startswith("labeltxt")):
        candidates = (path for path in paths if has_image(path.stem) and path.stat().st_size)
        if not any(map(_has_dota_head, itertools.islice(candidates, _PROBED_FILE_COUNT))):
            return []
    return [path for path in paths if has_image(path.stem) or _has_dota_head(path)]


def _has_dota_head(path: Path) -> bool:
    lines = read_head(path).strip().splitlines()[:_PROBED_LINE_COUNT]
    return any(_HEADER.match(line) or _is_dota_row(line) for line in lines)


def _is_dota_row(line: str) -> bool:
    """Excludes YOLO polygons, which are all numbers, and ICDAR's `x1,...,y4,transcription`."""
    fields = _split_fields(line)
    is_number = [
        parse_optional_number(field) is not None for field in fields[: _COORDINATE_COUNT + 1]
    ]
    if is_number != [True] * _COORDINATE_COUNT + [False]:
        return False
    return len(line.split()) > _COORDINATE_COUNT or fields[_COORDINATE_COUNT + 1 :] in (
        ["0"],
        ["1"],
    )


def _split_fields(line: str) -> list[str]:
    """A comma is a decimal mark if white space or semicolons separate the fields."""
    fields = [field.strip(',"') for field in line.replace(";", " ").split()]
    if len(fields) <= _COORDINATE_COUNT:
        return re.findall(r'[^\s,;"]+', line)
    return [re.sub(r"^([-+]?\d+),(?=\d+$)", r"\1.", field) for field in fields if field]


def _read_file(path: Path, context: ReaderContext) -> SidecarFile[list[Instance]]:
    rows = []
    with context.log.reading(path):
        for line_number, line in enumerate(read_text(path).splitlines(), start=1):
            fields = _split_fields(line)
            if fields and not fields[0].startswith("#") and not _HEADER.match(line):
                with context.log.reading(path, f"line {line_number}"):
                    rows.append(_parse_row(fields))
    return SidecarFile(path, [instance for instance, _ in rows], [score for _, score in rows])


def _parse_row(fields: list[str]) -> tuple[Instance, float | None]:
    """Returns the object and its last number, which is a difficulty or a model's confidence."""
    coordinates, words = fields[:_COORDINATE_COUNT], fields[_COORDINATE_COUNT:]
    if not words:
        raise InvalidInputError(
            f"{' '.join(fields)!r:.80} is not a DOTA row of 8 coordinates and a class. "
            "Correct or remove the line."
        )
    corners = np.reshape([parse_number(field) for field in coordinates], (4, 2))
    last_number = parse_optional_number(words[-1]) if len(words) > 1 else None
    name = parse_class_name(" ".join(words if last_number is None else words[:-1]))
    # The development kit's tiling gives the difficulty 2 to an object that a tile cuts.
    instance = Instance(name, compute_enclosing_box((corners,)), difficult=last_number in (1, 2))
    return instance, None if last_number == 2 else last_number
