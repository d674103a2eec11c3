"""CSV files as scripts and spreadsheets save them: any usual delimiter, after any title rows."""

import csv
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.readers.class_field import normalize_field_name
from ctx_tf.data.conversion.readers.parsing import read_head, read_text
from ctx_tf.data.conversion.source import IMAGE_SUFFIXES

type Row = tuple[int, list[str]]  # the line number, from 1, and the stripped cells

CSV_SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",;\t| "
_PROBED_LINE_COUNT = 200
_MAX_TITLE_LINE_COUNT = 20
_LINE = re.compile(r"(?!\Z)([^\r\n]*)(?:\r\n?|\n|\Z)")


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    header: list[str]
    skipped_line_count: int  # the title rows and the header
    head_rows: list[list[str]]  # the first data rows, for detection without reading the file
    has_header_row: bool = True  # False if `header` is inferred from the cells

    @property
    def names(self) -> list[str]:
        """The normalized column names."""
        return [normalize_field_name(name) for name in self.header]

    def iterate_rows(self) -> Iterator[Row]:
        """Yields the data rows, padded to the header's length.

        Skips empty rows, comments and the repeated headers of concatenated files.
        """
        lines = itertools.islice(
            _iterate_lines(read_text(self.path)), self.skipped_line_count, None
        )
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        column_count, line_number = len(self.header), self.skipped_line_count + 1
        try:
            for raw_cells in reader:
                cells = _clean_cells(raw_cells)
                if any(cells[column_count:]):
                    raise InvalidInputError(
                        f"line {line_number}: {len(cells)} cells, but the table has {column_count} "
                        f"columns. Put quotes around a value that contains {self.delimiter!r}."
                    )
                cells = [*cells, *[""] * column_count][:column_count]
                is_comment = cells[0].startswith("#") and not has_image_suffix(cells[0])
                if any(cells) and cells != self.header and not is_comment:
                    yield line_number, cells
                line_number = self.skipped_line_count + reader.line_num + 1
        except csv.Error as error:
            raise InvalidInputError(f"line {line_number}: not valid CSV: {error}") from error


def find_table(path: Path, is_header: Callable[[list[str]], bool]) -> Table | None:
    """Returns the table under the first row whose normalized cells satisfy `is_header`."""
    for delimiter, rows in _iterate_head_rows(path):
        for line_index, cells in enumerate(rows[:_MAX_TITLE_LINE_COUNT]):
            if is_header([normalize_field_name(cell) for cell in cells]):
                return Table(path, delimiter, cells, line_index + 1, rows[line_index + 1 :])
    return None


def find_image_rows(path: Path) -> Table | None:
    """Returns the table that starts at the first row with an image path in a cell.

    Its header is the preceding row if that has as many cells, and consists of empty names if not.
    """
    tables = []
    for delimiter, rows in _iterate_head_rows(path):
        for line_index, cells in enumerate(rows[:_MAX_TITLE_LINE_COUNT]):
            if any(map(has_image_suffix, cells)):
                head_rows = rows[line_index:]
                header = [""] * max(map(len, head_rows))
                previous = next(filter(any, reversed(rows[:line_index])), [])
                if len(previous) >= len(cells) and 2 * sum(map(bool, previous)) > len(cells):
                    header = [*previous, *header][: max(len(previous), len(header))]
                tables.append(Table(path, delimiter, header, line_index, head_rows))
                break
    # File names may contain spaces, so a space is the delimiter only if nothing else splits a row.
    return max(tables, key=lambda t: len(t.header) if t.delimiter != " " else 0, default=None)


def parse_json_cell(cell: str) -> Any:
    try:
        return json.loads(cell)
    except (RecursionError, ValueError) as error:
        raise InvalidInputError(f"{cell!r:.60} is not valid JSON: {error}") from error


def has_image_suffix(text: str) -> bool:
    _, dot, suffix = text.rpartition(".")
    return dot + suffix.lower() in IMAGE_SUFFIXES


def _iterate_head_rows(path: Path) -> Iterator[tuple[str, list[list[str]]]]:
    """Yields each delimiter with the cells that it gives on each of the first lines."""
    head = read_head(path)
    lines = list(itertools.islice(_iterate_lines(head), _PROBED_LINE_COUNT))
    for delimiter in _DELIMITERS:
        if delimiter in head or delimiter == _DELIMITERS[0]:
            readers = (
                csv.reader([line], delimiter=delimiter, skipinitialspace=True) for line in lines
            )
            yield delimiter, [_clean_cells(next(reader)) for reader in readers]


def _iterate_lines(text: str) -> Iterator[str]:
    """Yields lines lazily, without the trailing spaces that `csv` rejects after a quote."""
    return (match[1].rstrip(" ") + "\n" for match in _LINE.finditer(text))


def _clean_cells(cells: Iterable[str]) -> list[str]:
    """Concatenated files have a byte order mark before each header."""
    return [cell.strip().strip("\ufeff") for cell in cells]
