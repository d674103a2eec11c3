"""The numbers of a CSV of boxes: their decimal mark, their units and their box convention."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.image_index import ImageIndex, ImageReference
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.csv_columns import BoxColumns, BoxMode
from ctx_tf.data.conversion.readers.csv_table import Table
from ctx_tf.data.conversion.readers.image_entries import ImageEntry
from ctx_tf.data.conversion.readers.parsing import parse_number, read_image_size

_MISSING_VALUES = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "[]"})
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_MAX_FRACTION = 1.5  # A normalized box may cross the edge of its image.
_EDGE_TOLERANCE = 0.02  # as a fraction of the image's size


@dataclasses.dataclass(slots=True)
class BoxRow:
    line_number: int
    cells: list[str]
    entry: ImageEntry
    numbers: list[float]  # as stated: 4 of a box, or 8 of a quadrilateral


def is_missing_value(cell: str) -> bool:
    return cell.lower() in _MISSING_VALUES


def parse_decimal(cell: str) -> float:
    """Accepts a decimal comma. `check_decimal_marks` excludes a thousands separator."""
    try:
        return parse_number(cell.replace(",", "."))
    except InvalidInputError:
        raise InvalidInputError(f"{cell!r:.60} is not a number") from None


def parse_box_cells(
    cells: Sequence[str], columns: BoxColumns, header: Sequence[str]
) -> list[list[float]]:
    """Returns the numbers of each box of a row. Empty cells and four zeros state no box."""
    missing = [index for index in columns.indices if is_missing_value(cells[index])]
    if len(missing) == len(columns.indices):
        return []
    if missing:
        raise InvalidInputError(
            f"{header[missing[0]]} is empty. Complete the box or remove the row."
        )
    if len(columns.indices) > 1:
        boxes = [[parse_decimal(cells[index]) for index in columns.indices]]
    else:
        cell = cells[columns.indices[0]]
        groups = (re.findall(r"[^\s,;\[(]+", group) for group in re.split(r"[\])]", cell))
        boxes = [[parse_number(text) for text in group] for group in groups if group]
        if any(len(box) != 4 for box in boxes):
            raise InvalidInputError(f"{cell!r:.60} is not a list of 4 numbers with decimal points")
    return [box for box in boxes if any(box)]


def check_decimal_marks(rows: Sequence[BoxRow], columns: BoxColumns, delimiter: str) -> None:
    """Rejects a table in which a comma or a point occurs only as a thousands separator would."""
    if len(columns.indices) == 1:
        return
    values = [(row.line_number, row.cells[index]) for row in rows for index in columns.indices]
    for mark in "," if delimiter == "," else ",.":
        marked = [(line_number, value) for line_number, value in values if mark in value]
        has_unmarked = any(mark not in value and value != "0" for _, value in values)
        if marked and has_unmarked and all(_GROUPED_DIGITS.fullmatch(v) for _, v in marked):
            line_number, value = marked[0]
            raise InvalidInputError(
                f"line {line_number}: {value!r} could be {value.replace(mark, '')} or a decimal "
                "fraction. Save the file without thousands separators, or with 2 decimal places."
            )


def is_normalized(numbers: np.ndarray) -> bool:
    return bool(np.abs(numbers).max() <= _MAX_FRACTION and (numbers % 1).any())


def convert_to_corners(numbers: np.ndarray, mode: BoxMode) -> np.ndarray:
    """Converts `numbers`, [N, 4] or [N, 8], to [N, 4] as xmin, ymin, xmax, ymax."""
    first, second = numbers[:, :2], numbers[:, 2:]
    if mode == "polygon":
        points = numbers.reshape(-1, 4, 2)
        return np.hstack([points.min(axis=1), points.max(axis=1)])
    if mode == "center_size":
        return np.hstack([first - second / 2, first + second / 2])
    return numbers if mode == "corners" else np.hstack([first, first + second])


def resolve_box_mode(
    rows: Sequence[BoxRow],
    numbers: np.ndarray,
    columns: BoxColumns,
    table: Table,
    index: ImageIndex,
) -> BoxMode:
    """Returns the box convention where the column names leave it open and the values decide it.

    Raises `InvalidInputError` if two conventions fit the values, or only an unusual one does.
    """
    mode = columns.mode
    if mode not in ("unknown", "xy_size"):
        return mode
    normalized = is_normalized(numbers)
    first, second = numbers[:, :2], numbers[:, 2:]

    read_size = functools.cache(lambda stated: _find_image_size(table.path, stated, index))

    def iterate_overflows(candidate: BoxMode) -> Iterator[BoxRow]:
        far_corners = convert_to_corners(numbers, candidate)[:, 2:]
        for row, far_corner in zip(rows, far_corners, strict=True):
            size = (
                (1, 1) if normalized else row.entry.stated_size or read_size(row.entry.stated_path)
            )
            if size and (far_corner > np.multiply(size, 1 + _EDGE_TOLERANCE)).any():
                yield row

    example = f"line {rows[0].line_number}: {rows[0].numbers}"
    list_name = table.header[columns.indices[0]]
    if mode == "unknown" and (second > first).all():
        if any(iterate_overflows("corner_size")) and not any(iterate_overflows("corners")):
            return "corners"
        raise InvalidInputError(
            f"{example} could be two corners, or a corner and a size, as could every box. "
            f"Rename the column {list_name!r} to bbox_xyxy or bbox_xywh."
        )
    if (first >= second / 2 - (_EDGE_TOLERANCE if normalized else 1)).all():
        # Fractions are usually centers, and pixels usually corners. One overflow is an outlier.
        is_suspect = normalized or len(list(iterate_overflows("corner_size"))) > 1
        if is_suspect and not any(iterate_overflows("center_size")):
            fix = "the columns x, y to xmin, ymin or to x_center, y_center"
            if mode == "unknown":
                fix = f"the column {list_name!r} to bbox_xywh or bbox_cxcywh"
            raise InvalidInputError(
                f"{example} could start with the top left corner or the center. Rename {fix}."
            )
    return "corner_size"


def _find_image_size(
    annotation: Path, stated_path: str, index: ImageIndex
) -> tuple[int, int] | None:
    """Returns the upright width and height, or None if the image is missing or corrupt."""
    reference = ImageReference(annotation, stated_path)
    # `resolve_entries` logs the result of the lookup, so this log is discarded.
    [path] = index.resolve_references([reference], ConversionLog(Path(annotation.anchor)))
    return read_image_size(path) if path else None
