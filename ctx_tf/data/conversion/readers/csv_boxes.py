"""CSV with a box on each row: TensorFlow, RetinaNet, Open Images, Kaggle and Vertex AI layouts."""

import dataclasses
import functools
import re
from collections.abc import Sequence, Set
from pathlib import Path

import numpy as np

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.image_index import get_file_name, normalize_stem, split_path
from ctx_tf.data.conversion.readers import class_field, csv_columns, csv_coordinates
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.csv_coordinates import BoxRow
from ctx_tf.data.conversion.readers.csv_table import (
    CSV_SUFFIXES,
    Row,
    Table,
    find_image_rows,
    find_table,
    has_image_suffix,
)
from ctx_tf.data.conversion.readers.image_entries import ImageEntry, resolve_entries
from ctx_tf.data.conversion.readers.parsing import (
    parse_class_name,
    parse_flag,
    parse_optional_number,
    parse_stated_size,
)
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.readers.scores import SCORE_NAME
from ctx_tf.data.conversion.samples import Instance, Labels

_ANNOTATION_STEM = re.compile("annot|label|box|train|val|test|truth", re.IGNORECASE)
_CLASS_MAP_STEM = re.compile("class|categor|label.?map", re.IGNORECASE)
_CLASS_ID = re.compile(r"\d+|/[mg]/\w+")  # The second form is Open Images'.
_MAX_CLASS_MAP_BYTES = 2**22
_METADATA_NAME = re.compile(
    r".*(id|path|url|date|time|source|domain|camera|annotator|comments?|notes?)|is\w+|folder|pose"
    r"|difficult|truncated|occluded|crowd|"
)


@register_reader("csv", display_name="CSV", suffixes=CSV_SUFFIXES, priority=25)
def read_csv_boxes(context: ReaderContext) -> Labels:
    entries, other_paths = [], []
    for path in context.source.list_files(*CSV_SUFFIXES):
        with context.log.reading(path):
            if table := _find_box_table(path):
                entries += _read_table(table, context)
            elif _is_likely_annotation(path, context):
                other_paths.append(path)
    labelled_stems = {_get_stem(entry.stated_path) for entry in entries}
    for path in other_paths:
        with context.log.reading(path):
            _check_unknown_layout(path, labelled_stems)
    _replace_class_ids([instance for entry in entries for instance in entry.instances], context)
    return Labels(resolve_entries(entries, context))


def _find_box_table(path: Path) -> Table | None:
    """Reads only the head of the file."""
    if table := find_table(path, lambda names: bool(csv_columns.find_box_columns(names))):
        return table
    table = find_image_rows(path)
    if table and not any(table.header) and (header := csv_columns.infer_header(table)):
        return dataclasses.replace(table, header=header, has_header_row=False)
    return None


def _check_unknown_layout(path: Path, labelled_stems: Set[str]) -> None:
    """Rejects a table that has four numbers for images that no table of boxes lists."""
    if not (table := find_image_rows(path)):
        return
    stems = {_get_stem(cell) for row in table.head_rows for cell in row if has_image_suffix(cell)}
    cells = max(table.head_rows, key=lambda row: csv_columns.get_cell_types(row).count("N"))
    has_numbers = csv_columns.get_cell_types(cells).count("N") >= 4
    has_json = any("{" in cell for cell in cells)
    if has_numbers and not has_json and not stems <= labelled_stems:
        layout = f"the header {', '.join(table.header)}" if any(table.header) else "no header"
        raise InvalidInputError(
            f"line {table.skipped_line_count + 1}: the box columns are unknown, as it has "
            f"{layout:.150}. Name the columns, such as filename, class, xmin, ymin, xmax, ymax."
        )


def _get_stem(stated_path: str) -> str:
    return normalize_stem(get_file_name(stated_path))


def _is_likely_annotation(path: Path, context: ReaderContext) -> bool:
    return context.is_format_forced or bool(_ANNOTATION_STEM.search(path.stem))


def _read_table(table: Table, context: ReaderContext) -> list[ImageEntry]:
    names, path = table.names, table.path
    box_columns = csv_columns.find_box_columns(names)
    assert box_columns
    is_automl = csv_columns.is_automl_header(table.header)
    image_column = 1 if is_automl else csv_columns.find_image_column(table, context.index)
    if image_column is None:
        if _is_likely_annotation(path, context):
            raise InvalidInputError("no column names the images. Add a column 'filename'.")
        return []

    # A public dataset's file may list far more images than the source has, so only the rows of
    # those present are kept.
    has_image = functools.cache(context.index.has_image)
    rows: list[Row] = []
    missing_paths: dict[str, None] = {}
    for line_number, cells in table.iterate_rows():
        if is_automl and has_image_suffix(cells[0]):  # The split is optional on each row.
            cells = ["", *cells[:-1]]
        if has_image(cells[image_column]):
            rows.append((line_number, cells))
        elif cells[image_column]:
            missing_paths[cells[image_column]] = None
        elif any(re.search(r"\d", cells[column]) for column in box_columns.indices):
            raise InvalidInputError(
                f"line {line_number}: {table.header[image_column]} is empty. "
                "State the image on every row."
            )

    entries, box_rows, empty_rows = _group_rows(table, rows, image_column, box_columns, context)
    if (score_column := csv_columns.find_column(names, SCORE_NAME)) is not None:
        scores = (
            parse_optional_number(row.cells[score_column].replace(",", ".")) for row in box_rows
        )
        if context.skip_detections(path, scores):
            return []
    if box_rows:
        boxes = _compute_boxes(table, box_rows, box_columns, context)
        class_column = _find_class_column(table, box_rows, [image_column, *box_columns.indices])
        _add_instances(table, box_rows, boxes, class_column, context)
        if class_column is None:
            context.log.repair(path, class_field.NO_CLASS_NAMES)
        else:
            _check_empty_rows(empty_rows, box_rows, class_column)
    return entries + [ImageEntry(path, stated_path) for stated_path in missing_paths]


def _group_rows(
    table: Table,
    rows: Sequence[Row],
    image_column: int,
    box_columns: csv_columns.BoxColumns,
    context: ReaderContext,
) -> tuple[list[ImageEntry], list[BoxRow], list[Row]]:
    """Returns an entry for each image and split, the rows with a box, and the rows with none."""
    names = table.names
    size_columns = csv_columns.find_size_columns(names, box_columns)
    split_column = csv_columns.find_split_column(names, [cells for _, cells in rows])
    entries: dict[tuple[str | None, ...], ImageEntry] = {}
    box_rows, empty_rows = [], []
    for line_number, cells in rows:
        with context.log.reading(table.path, f"line {line_number}"):
            split = None if split_column is None else csv_columns.parse_split(cells[split_column])
            entry = ImageEntry(table.path, cells[image_column], split=split, is_partial=True)
            entry = entries.setdefault((split, *split_path(entry.stated_path)), entry)
            if size_columns and not entry.stated_size:
                sides = (cells[column].replace(",", ".") for column in size_columns)
                entry.stated_size = parse_stated_size(*sides)
            boxes = csv_coordinates.parse_box_cells(cells, box_columns, table.header)
            box_rows += [BoxRow(line_number, cells, entry, numbers) for numbers in boxes]
            if not boxes:
                empty_rows.append((line_number, cells))
    return list(entries.values()), box_rows, empty_rows


def _compute_boxes(
    table: Table, rows: Sequence[BoxRow], columns: csv_columns.BoxColumns, context: ReaderContext
) -> np.ndarray:
    """Returns [N, 4] as xmin, ymin, xmax, ymax. Marks the entries of a table of fractions."""
    csv_coordinates.check_decimal_marks(rows, columns, table.delimiter)
    angle_column = csv_columns.find_column(table.names, "(b?box)?(angle|theta|rotation).*")
    for row in rows:
        angle = "" if angle_column is None else row.cells[angle_column]
        if angle and parse_optional_number(angle.replace(",", ".")):
            raise InvalidInputError(
                f"line {row.line_number}: the unit and pivot of the angle {angle} are unknown. "
                "State the corners as x1, y1 to x4, y4, or remove the column if boxes are upright."
            )
    numbers = np.array([row.numbers for row in rows])
    mode = csv_coordinates.resolve_box_mode(rows, numbers, columns, table, context.index)
    if columns.mode == "unknown":
        convention = "xmin, ymin, xmax, ymax" if mode == "corners" else "xmin, ymin, width, height"
        context.log.repair(table.path, "box convention inferred from the values", convention)
    boxes = csv_coordinates.convert_to_corners(numbers, mode)
    is_reversed = (boxes[:, 2:] < boxes[:, :2]).any(axis=1)
    if not table.has_header_row and is_reversed.any():
        row = rows[int(is_reversed.argmax())]
        raise InvalidInputError(
            f"line {row.line_number}: {row.numbers} is not xmin, ymin, xmax, ymax. Add a header "
            "that names the columns, such as filename, x, y, w, h, class."
        )
    if csv_coordinates.is_normalized(numbers):
        for row in rows:
            row.entry.normalized, row.entry.stated_size = True, None
    return boxes


def _find_class_column(table: Table, rows: Sequence[BoxRow], used: Sequence[int]) -> int | None:
    """Returns None only if no other column could hold class names."""
    names = table.names
    split_column = csv_columns.find_split_column(names, [row.cells for row in rows])
    fields = {
        title: [row.cells[column] for row in rows]
        for column, title in enumerate(table.header)
        if column not in (*used, split_column)
    }
    if title := class_field.find_class_field(fields):
        return table.header.index(title)
    candidates = [
        title
        for title, values in fields.items()
        if not _METADATA_NAME.fullmatch(class_field.normalize_field_name(title))
        and class_field.has_text(values)
        and len(set(values)) > 1
    ]
    if candidates:
        raise class_field.create_ambiguous_class_error(candidates)
    return None


def _add_instances(
    table: Table,
    rows: Sequence[BoxRow],
    boxes: np.ndarray,
    class_column: int | None,
    context: ReaderContext,
) -> None:
    crowd_column = csv_columns.find_column(table.names, "(is)?(crowd|groupof)")
    difficult_column = csv_columns.find_column(table.names, "(is)?difficult")
    for row, box in zip(rows, boxes.tolist(), strict=True):
        with context.log.reading(table.path, f"line {row.line_number}"):
            name = class_field.DEFAULT_CLASS if class_column is None else row.cells[class_column]
            if name.startswith("[") and name.endswith("]"):
                raise InvalidInputError(
                    f"the class {name:.60} is a list. State one box on each row."
                )
            # pandas writes integer ids as 1.0 if their column has an empty cell.
            instance = Instance(parse_class_name(re.sub(r"^(\d+)\.0$", r"\1", name)), tuple(box))
            instance.crowd = crowd_column is not None and parse_flag(row.cells[crowd_column])
            if difficult_column is not None:
                instance.difficult = parse_flag(row.cells[difficult_column])
            row.entry.instances.append(instance)


def _check_empty_rows(empty_rows: Sequence[Row], rows: Sequence[BoxRow], class_column: int) -> None:
    """A row with no box may have a class such as "No finding", but not the class of an object."""
    object_names = {row.cells[class_column] for row in rows} - {"0"}
    for line_number, cells in empty_rows:
        if cells[class_column] in object_names:
            raise InvalidInputError(
                f"line {line_number}: it has the class {cells[class_column]!r} but no box. "
                "Add the box, or clear the class if the image has no objects."
            )


def _replace_class_ids(instances: Sequence[Instance], context: ReaderContext) -> None:
    """Applies a two-column CSV of ids and names, such as Open Images' class descriptions."""
    class_ids = {instance.name for instance in instances}
    if not class_ids or not all(map(_CLASS_ID.fullmatch, class_ids)):
        return
    for path in context.source.list_files(*CSV_SUFFIXES):
        with context.log.reading(path):
            if not _CLASS_MAP_STEM.search(path.stem) or path.stat().st_size > _MAX_CLASS_MAP_BYTES:
                continue
            if not (table := find_table(path, lambda names: len(names) == 2)):
                continue
            rows = [table.header, *(cells for _, cells in table.iterate_rows())]
            for names in ({row[key]: row[1 - key] for row in rows} for key in (0, 1)):
                if class_ids <= names.keys() and not any(map(has_image_suffix, names.values())):
                    for instance in instances:
                        instance.name = parse_class_name(names[instance.name])
                    return
