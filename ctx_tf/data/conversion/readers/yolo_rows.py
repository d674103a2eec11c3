"""The rows of YOLO label files, whose columns have no header.

After the class, a row has a box or a polygon. Keypoints may follow a box, and a confidence or a
track id may follow either. One row is often ambiguous, so the layout is inferred from many.
"""

import array
import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.image_index import get_natural_sort_key
from ctx_tf.data.conversion.readers.parsing import parse_number
from ctx_tf.data.conversion.samples import (
    Instance,
    compute_enclosing_box,
    convert_center_to_corners,
)

_MAX_COORDINATE = 2  # A box may cross the edge of the image, but a larger value is in pixels.
_MAX_SAMPLED_ROWS = 200
_MAX_DEGREES = 360
_EDGE_TOLERANCE = 0.01  # as a fraction of the size of a box
_VISIBILITY_FLAGS = frozenset({0, 1, 2})

type Values = Sequence[float]


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    line_number: int
    class_id: int
    values: Values  # the columns after the class


def parse_row(line: str, line_number: int) -> Row | None:
    """Returns None for a blank line or a comment."""
    if not (fields := _split_fields(line)):
        return None
    if len(fields) < 5:
        raise InvalidInputError(f"{len(fields)} values, where a box has a class and four numbers")
    class_id, *values = map(parse_number, fields)
    if class_id < 0 or not class_id.is_integer():
        raise InvalidInputError(f"{fields[0]} is not a class number")
    return Row(line_number, int(class_id), array.array("d", values))


def check_normalized(coordinates: Values) -> None:
    if (magnitude := max(map(abs, coordinates))) > _MAX_COORDINATE:
        raise InvalidInputError(f"{magnitude:g} is not a fraction of the image's size, from 0 to 1")


def create_instance(class_name: str, values: Values, has_polygons: bool) -> Instance:
    """`has_polygons` is the result of `detect_polygons` for the dataset of the row."""
    if not has_polygons or len(values) < 6 or _has_box_only_columns(values):
        check_normalized(values[:4])
        return Instance(class_name, convert_center_to_corners(*values[:4]))
    coordinates = values[: len(values) // 2 * 2]
    check_normalized(coordinates)
    polygons = (np.reshape(coordinates, (-1, 2)),)
    return Instance(class_name, compute_enclosing_box(polygons), polygons)


def detect_polygons(rows: Sequence[Row]) -> bool:
    """Returns whether the rows of 6 or more values are polygons, and not boxes with extras."""
    long_rows = _sample_long_rows(rows)
    return not (
        _detect_tracks(long_rows)
        or _detect_keypoints(long_rows)
        or _detect_keypoints([values[:-1] for values in long_rows])
    )


def get_scores(rows: Sequence[Row]) -> list[float | None]:
    """Returns the confidence of each row, as Ultralytics' `save_conf` appends it, or None."""
    long_rows = _sample_long_rows(rows)
    has_tracks, has_keypoints = _detect_tracks(long_rows), _detect_keypoints(long_rows)
    has_scored_keypoints = not has_keypoints and _detect_keypoints([v[:-1] for v in long_rows])

    def get_score(values: Values) -> float | None:
        if len(values) == 5 or (len(values) == 6 and has_tracks):
            score = values[4]
        elif len(values) > 5 and (has_scored_keypoints or (len(values) % 2 and not has_keypoints)):
            score = values[-1]
        else:
            return None
        return score if 0 < score <= 1 else None

    return [get_score(row.values) for row in rows]


def find_angle(files: dict[Path, list[Row]]) -> tuple[Path, Row] | None:
    """Returns a row whose sixth column is neither a confidence nor a track id, with its file.

    A confidence is in (0, 1].
    """
    entries = [(path, row) for path, rows in files.items() for row in rows if len(row.values) == 5]
    columns = {row.values[4] for _, row in entries}
    if columns <= {0, 1} or all(0 < value <= 1 for value in columns):
        return None
    if _are_track_ids([(path, row.values[4]) for path, row in entries]):
        return None
    return max(entries, key=lambda entry: abs(entry[1].values[4] - 0.5))


def _are_track_ids(entries: list[tuple[Path, float]]) -> bool:
    """Tests for integers that exceed any angle, or that a tracker has counted up.

    A tracker starts near 0, skips few ids, uses an id once in a frame, and gives higher ids to
    objects that first appear in later frames.
    """
    ids = {value for _, value in entries}
    if not all(value >= 0 and value.is_integer() for value in ids):
        return False
    if max(ids) > _MAX_DEGREES:
        return True
    if len(set(entries)) < len(entries) or max(ids) > 2 * len(ids) + 2:
        return False
    ordered = sorted(entries, key=lambda entry: (get_natural_sort_key(entry[0].name), entry[1]))
    new_ids = list(dict.fromkeys(value for _, value in ordered))
    return 5 * sum(first > second for first, second in itertools.pairwise(new_ids)) <= len(new_ids)


def _split_fields(line: str) -> list[str]:
    """A comma is a decimal mark if another separator gives five fields, and else a separator."""
    line = line.partition("#")[0]
    fields = [field.strip(",").replace(",", ".") for field in line.replace(";", " ").split()]
    return list(filter(None, fields)) if len(fields) >= 5 else re.findall(r"[^\s,;]+", line)


def _sample_long_rows(rows: Sequence[Row]) -> list[Values]:
    long_rows = [row.values for row in rows if len(row.values) >= 6]
    return long_rows[:: len(long_rows) // _MAX_SAMPLED_ROWS + 1]


def _has_box_only_columns(values: Values) -> bool:
    """Returns whether the row has a track id or a visibility above 1, which no vertex has."""
    if len(values) == 6:
        return _has_track_id(values) and values[5] >= 2
    return _has_visibility_flags(values) and 2 in values[6::3]


def _has_track_id(values: Values) -> bool:
    return len(values) == 6 and 0 <= values[4] <= 1 and values[5] >= 1 and values[5].is_integer()


def _has_visibility_flags(values: Values) -> bool:
    return len(values) % 3 == 1 and _VISIBILITY_FLAGS.issuperset(values[6::3])


def _detect_tracks(long_rows: list[Values]) -> bool:
    """A single row that ends in 1 may be a triangle on the bottom edge."""
    has_evidence = len(long_rows) > 1 or any(values[5] > 1 for values in long_rows)
    return has_evidence and all(map(_has_track_id, long_rows))


def _detect_keypoints(long_rows: list[Values]) -> bool:
    """Returns whether the rows are boxes followed by x, y or by x, y, visibility.

    Without visibility flags, nearly all rows must have one length and keypoints inside their
    box, and a quarter of them must be implausible as polygons.
    """
    if not long_rows:
        return False
    flagged_count = sum(
        _has_visibility_flags(values)
        and (len(values) % 2 == 1 or 2 in values[6::3] or _are_keypoints_in_box(values, 3))
        for values in long_rows
    )
    if 2 * flagged_count > len(long_rows):
        return True
    length = collections.Counter(map(len, long_rows)).most_common(1)[0][0]
    for stride in (2, 3):
        if length > 5 and (length - 4) % stride == 0:
            fitting = [
                v for v in long_rows if len(v) == length and _are_keypoints_in_box(v, stride)
            ]
            if len(fitting) >= 0.9 * len(long_rows) and (
                4 * sum(map(_is_implausible_polygon, fitting)) > len(fitting)
            ):
                return True
    return False


def _get_visible_keypoints(values: Values, stride: int) -> np.ndarray:
    """Returns [N, 2]. An absent keypoint is written as 0, 0 or as -1, -1."""
    keypoints = np.reshape(values[4:], (-1, stride))[:, :2]
    return keypoints[(keypoints > 0).any(axis=1)]


def _are_keypoints_in_box(values: Values, stride: int) -> bool:
    center, half_size = np.array(values[:2]), np.array(values[2:4]) / 2
    is_box_in_image = (np.abs(center - 0.5) + half_size <= 0.55).all()
    offsets = np.abs(_get_visible_keypoints(values, stride) - center)
    is_inside = (offsets <= 1.25 * half_size + 0.01).all(axis=1)
    return bool(is_box_in_image and is_inside.sum() >= 0.75 * len(is_inside))


def _is_implausible_polygon(values: Values) -> bool:
    """As a polygon, a pose row has the box center as vertex 1 and the box size as vertex 2."""
    center, size = np.array(values[:2]), np.array(values[2:4])
    keypoints = _get_visible_keypoints(values[: len(values) // 2 * 2], 2)
    if not len(keypoints):
        return True
    others = np.vstack([center, keypoints])
    low, high = others.min(axis=0), others.max(axis=0)
    extent = (high - low).max()
    # The third vertex of a triangle is less constrained by the other two.
    max_distance = (3 if len(keypoints) == 1 else 1.25) * extent
    if np.maximum(low - size, size - high).max() > max_distance:
        return True
    if _are_keypoints_on_box_edges(center, size, keypoints):
        return True
    if len(keypoints) > 2:
        return _is_self_intersecting(np.vstack([center, size, keypoints]))
    # Four corners also intersect if listed row by row, but none lies between two others.
    return bool(np.abs(center - keypoints.mean(axis=0)).max() < 0.25 * extent)


def _are_keypoints_on_box_edges(
    center: np.ndarray, size: np.ndarray, keypoints: np.ndarray
) -> bool:
    """True if the box was derived from its keypoints, such as the corners of a license plate."""
    max_offsets = np.abs(keypoints - center).max(axis=0)
    return np.allclose(2 * max_offsets, size, rtol=_EDGE_TOLERANCE, atol=0)


def _is_self_intersecting(polygon: np.ndarray) -> bool:
    """Tests the first 64 edges of `polygon`, [N, 2], for a proper crossing."""
    starts, ends = polygon[:64], np.roll(polygon, -1, axis=0)[:64]
    normals = (ends - starts)[:, ::-1] * (1, -1)
    start_sides = ((starts[None] - starts[:, None]) * normals[:, None]).sum(axis=2)
    end_sides = ((ends[None] - starts[:, None]) * normals[:, None]).sum(axis=2)
    straddles = start_sides * end_sides < -1e-12
    return bool((straddles & straddles.T).any())
