"""The meaning of a CSV's columns, from their normalized names or from the types of their cells."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Literal

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.image_index import ImageIndex
from ctx_tf.data.conversion.readers.csv_table import Table, has_image_suffix
from ctx_tf.data.conversion.splits import infer_split

# "xy_size" is "corner_size" with columns named x and y, which could also be a center.
type BoxMode = Literal["corners", "corner_size", "xy_size", "center_size", "polygon", "unknown"]

_IMAGE_NAMES = [
    "(image|img)?(file|f)?(name|path)(?<!^name)|(image|img)?file|(image|img)s?|(image|img)ur[il]",
    "(image|img|file|frame|patient)id",
    "frame|ur[il]|name|id|stem",
]
_SPLIT_NAME = (
    "(data|dataset|image)?(split|subset|set)|partition|phase|stage|usage|mluse|fold|dataset"
)
_UNASSIGNED = ("", "unassigned")
_SPLIT_SYNONYMS = dict.fromkeys(_UNASSIGNED, "train") | {"holdout": "test"}
_PREFIXES = ("bbox", "boundingbox", "bndbox", "box", "bb", "roi", "rect", "")
_TOP_LEFT = ["xmin ymin", "minx miny", "left top", "xtl ytl", "x0 y0", "x1 y1", "x y"]
_BOTTOM_RIGHT = ["xmax ymax", "maxx maxy", "right bottom", "xbr ybr", "x2 y2", "x1 y1"]
_CENTER = ["xcenter ycenter", "centerx centery", "xcentre ycentre", "cx cy", "xc yc"]
_SIZE = ["w h", "width height"]
_LAYOUTS: list[tuple[BoxMode, list[str]]] = [
    ("polygon", [f"{axis}{number}" for number in range(1, 5) for axis in "xy"]),
    *(("corners", f"{a} {b}".split()) for a in _TOP_LEFT for b in _BOTTOM_RIGHT if a != b),
    *(("center_size", f"{a} {b}".split()) for b in _SIZE for a in _CENTER),
    *(("corner_size", f"{a} {b}".split()) for b in _SIZE for a in _TOP_LEFT[:-1]),
    *(("xy_size", f"x y {b}".split()) for b in _SIZE),
]
_LIST_NAMES: dict[BoxMode, str] = {
    "corners": "(b?box(es)?)?xyxy",
    "corner_size": "(b?box(es)?)?xywh",
    "center_size": "(b?box(es)?)?cxcywh",
    "unknown": "(b|bounding)?box(es)?",
}
# The cell types of a row (I: image path, N: number, T: text, E: empty) and the implied header.
_AUTOML_HEADER = "split image class xmin ymin - - xmax ymax - -"
_HEADERLESS_LAYOUTS = {
    "INNNNT": "image xmin ymin xmax ymax class",  # RetinaNet
    "INNNNTNN": "image xmin ymin xmax ymax class width height",  # SKU-110K
    "INNTNNNN": "image width height class xmin ymin xmax ymax",  # TensorFlow
    "[TN]NNNNINN": "class xmin ymin w h image width height",  # Make Sense
    "[TE]?I[TN]NN(EENN|NNNNNN)": _AUTOML_HEADER,  # Vertex AI
}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class BoxColumns:
    mode: BoxMode
    indices: list[int]  # one index if a cell holds a list of numbers


def find_column(names: Sequence[str], pattern: str) -> int | None:
    return next((i for i, name in enumerate(names) if re.fullmatch(pattern, name)), None)


def find_box_columns(names: Sequence[str]) -> BoxColumns | None:
    """Prefers `bbox_width` and `w` to `width`, which is then the width of the image."""
    indices = {name: index for index, name in reversed(list(enumerate(names)))}
    for prefix in _PREFIXES:
        unprefixed = {n.removeprefix(prefix): i for n, i in indices.items() if n.startswith(prefix)}
        available = indices | unprefixed
        for mode, layout in _LAYOUTS if unprefixed else ():
            if all(name in available for name in layout) and layout[-1] in unprefixed:
                return BoxColumns(mode, [available[name] for name in layout])
    for mode, pattern in _LIST_NAMES.items():
        if (index := find_column(names, pattern)) is not None:
            return BoxColumns(mode, [index])
    return None


def find_size_columns(names: Sequence[str], box_columns: BoxColumns) -> list[int]:
    """Returns the indices of the image's width and height, or an empty list."""
    names = ["" if index in box_columns.indices else name for index, name in enumerate(names)]
    for prefix in ("image", "img", "im", ""):
        for width, height in [("width", "height"), *([("w", "h")] if prefix else [])]:
            if prefix + width in names and prefix + height in names:
                return [names.index(prefix + width), names.index(prefix + height)]
    return []


def has_image_column(names: Sequence[str]) -> bool:
    return any(find_column(names, pattern) is not None for pattern in _IMAGE_NAMES)


def find_image_column(table: Table, index: ImageIndex) -> int | None:
    """Prefers a column whose first values are images of the source, and then goes by name."""
    names = table.names
    ranks = {}
    for column, name in enumerate(names):
        values = {row[column] for row in table.head_rows if column < len(row)} - {""}
        tiers = [tier for tier, pattern in enumerate(_IMAGE_NAMES) if re.fullmatch(pattern, name)]
        has_suffix = any(map(has_image_suffix, values))
        if tiers or has_suffix:
            has_image = any(map(index.has_image, values))
            ranks[column] = (not has_image, not has_suffix, min(tiers, default=len(_IMAGE_NAMES)))
    return min(ranks, key=ranks.__getitem__, default=None)


def find_split_column(names: Sequence[str], rows: Sequence[Sequence[str]]) -> int | None:
    """Returns a column that is unnamed or named as a split column, and mostly holds splits."""
    for column, name in enumerate(names):
        if not name or re.fullmatch(_SPLIT_NAME, name):
            values = {row[column] for row in rows if column < len(row)}
            values = {value for value in values if value.lower() not in _UNASSIGNED}
            split_count = sum(value.isalpha() and bool(infer_split([value])) for value in values)
            if split_count and 2 * split_count >= len(values):
                return column
    return None


def parse_split(value: str) -> str:
    """An unassigned image is in train, from which val is sampled if no row names it."""
    if split := _SPLIT_SYNONYMS.get(value.lower()) or infer_split([value]):
        return split
    raise InvalidInputError(f"the split {value!r} is not train, val or test. Change it to one.")


def infer_header(table: Table) -> list[str] | None:
    """Returns the header of the first headerless layout that one of the first rows has."""
    for cell_types in map(get_cell_types, table.head_rows):
        for pattern, header in _HEADERLESS_LAYOUTS.items():
            if re.fullmatch(pattern, cell_types):
                return header.split()
    return None


def is_automl_header(header: Sequence[str]) -> bool:
    return list(header) == _AUTOML_HEADER.split()


def get_cell_types(cells: Sequence[str]) -> str:
    """Returns a letter for each cell, as in `_HEADERLESS_LAYOUTS`, without trailing empty cells."""
    return "".join(
        "I" if has_image_suffix(cell) else "N" if _NUMBER.fullmatch(cell) else "T" if cell else "E"
        for cell in cells
    ).rstrip("E")
