"""Splits from CSV files, for labels of any format: by a split column, or by the file's name."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path

from ctx_tf.data.conversion.image_index import ImageIndex
from ctx_tf.data.conversion.readers import csv_columns
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.csv_table import (
    CSV_SUFFIXES,
    Table,
    find_image_rows,
    find_table,
)
from ctx_tf.data.conversion.readers.parsing import parse_optional_number, read_head
from ctx_tf.data.conversion.readers.scores import SCORE_NAME
from ctx_tf.data.conversion.readers.split_lists import SplitList, register_split_list_reader
from ctx_tf.data.conversion.splits import infer_split, is_split_name

_FILLER_WORDS = re.compile(
    "annotations?|labels?|b?box(es)?|images?|data(set)?|split|names?|ids?|meta", re.IGNORECASE
)


@register_split_list_reader
def read_csv_splits(context: ReaderContext) -> Iterator[SplitList]:
    """Yields the lists of split columns, or else those of files such as `train_labels.csv`."""
    by_column: list[SplitList] = []
    by_name: list[SplitList] = []
    for path in context.source.list_files(*CSV_SUFFIXES):
        with context.log.reading(path):
            if not (match := _find_image_table(path, context.index)):
                continue
            table, image_column = match
            names = table.names
            if (split_column := csv_columns.find_split_column(names, table.head_rows)) is not None:
                by_column += _read_split_column(table, image_column, split_column, context)
            elif split := _infer_split_from_name(path):
                image_paths = (cells[image_column] for _, cells in table.iterate_rows())
                by_name.append(
                    SplitList(path, split, list(filter(None, dict.fromkeys(image_paths))))
                )
    yield from by_column or by_name


def _infer_split_from_name(path: Path) -> str | None:
    """Returns None for a name with other words, such as `test_results.csv`."""
    stem = _FILLER_WORDS.sub("", path.stem)
    return infer_split([stem]) if is_split_name(stem) else None


def _find_image_table(path: Path, index: ImageIndex) -> tuple[Table, int] | None:
    """Returns the table and its image column, if it lists images of the source and no scores."""
    table = find_table(path, csv_columns.has_image_column) or find_image_rows(path)
    if not table and _infer_split_from_name(path):  # one stem on each line
        table = Table(path, ",", ["image"], 0, [[line] for line in read_head(path).splitlines()])
    if not table or (column := csv_columns.find_image_column(table, index)) is None:
        return None
    rows = [row for row in table.head_rows if len(row) > column]
    if (score_column := csv_columns.find_column(table.names, SCORE_NAME)) is not None:
        scores = {
            parse_optional_number(row[score_column]) for row in rows if len(row) > score_column
        }
        if scores - {None, 1}:
            return None
    if not any(index.has_image(row[column]) for row in rows):
        return None
    return table, column


def _read_split_column(
    table: Table, image_column: int, split_column: int, context: ReaderContext
) -> list[SplitList]:
    image_paths: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for line_number, cells in table.iterate_rows():
        with context.log.reading(table.path, f"line {line_number}"):
            if context.index.has_image(image_path := cells[image_column]):
                image_paths[csv_columns.parse_split(cells[split_column])][image_path] = None
    return [SplitList(table.path, split, list(paths)) for split, paths in image_paths.items()]
