import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.format_detection import read_labels
from ctx_tf.data.conversion.source import Source
from ctx_tf.structures.mask_codec import rle_to_array
from ctx_tf.utils.errors import UserError
from tests.data.readers.reading import ReadResult
from tests.data.sources import (
    A,
    B,
    C,
    convert_files,
    create_expected_contents,
    create_yolo,
    read_contents,
    read_log_entries,
    read_records,
    write_files,
)


@pytest.mark.parametrize(
    ("row", "config", "mask_area"),
    [
        ("0 0.25 0.25 0.25 0.25 0.9", "", None),
        ("0 0.25 0.25 0.25 0.25 0.9 2", "", None),
        ("0 0.25 0.25 0.25 0.25 0.2 0.2 2 0 0 0", "", None),
        ("0.0;0,25;0,25;0,25;0,25", "", None),
        ("0 0.25 0.25 0.25 0.25 0.2 0.2 0.3 0.3", "kpt_shape: [2, 2]", None),
        ("0 0.125 0.125 0.375 0.125 0.375 0.375 0.125 0.375", "", 16 * 12),
    ],
)
def test_read_yolo_reads_each_row_layout(row, config, mask_area, tmp_path):
    dataset = convert_files(
        tmp_path, {"a.jpg": A, "a.txt": row, "d.yaml": f"names: [no]\n{config}"}
    )
    assert read_contents(dataset) == {"train": {"a": [("no", 8, 6, 24, 18)]}}
    (mask,) = read_records(dataset)[0].masks
    assert (mask and rle_to_array(mask).sum()) == mask_area


def test_read_yolo_without_names_uses_class_numbers(tmp_path):
    dataset = convert_files(tmp_path, {"a.jpg": A, "a.txt": "10 .5 .5 .1 .1\n2 .5 .5 .2 .2"})
    assert (dataset.classes, dataset.category_ids) == (("2", "10"), (2, 10))


@pytest.mark.parametrize(
    "names", ["0 cat\n1 dog", "1: dog\n0: cat", "0,cat\n1,dog", "cat\ndog", "cat, dog;"]
)
def test_read_yolo_accepts_numbered_and_single_line_class_lists(names, tmp_path):
    dataset = convert_files(tmp_path, create_yolo(".", ".", A) | {"classes.txt": names})
    assert read_contents(dataset) == create_expected_contents(train=[A])


def read_rows(rows, directory):
    """Returns the instances of a dataset that has `rows` in one label file."""
    text = "".join("0 " + " ".join(f"{value:.6g}" for value in row) + "\n" for row in rows)
    source = Source(write_files(directory, {"a.jpg": b"", "a.txt": text}))
    log = ConversionLog(source.root)
    _, labels = read_labels(source, log)
    log.raise_problems()
    return labels.samples[0].instances


@pytest.mark.parametrize("visibility", [None, (0, 1), (1,), (0, 1, 2), (0.4, 0.93)])
@pytest.mark.parametrize("keypoint_count", [1, 2, 4, 17])
def test_read_yolo_detects_keypoints_without_kpt_shape(keypoint_count, visibility, tmp_path):
    rng = np.random.default_rng(keypoint_count)
    rows, boxes = [], []
    for _ in range(12):
        size = rng.uniform(0.05, 0.4, 2)
        corner = rng.uniform(0, 1 - size)
        keypoints = corner + rng.uniform(size=(keypoint_count, 2)) * size
        if visibility:
            flags = rng.choice(visibility, (keypoint_count, 1))
            keypoints = np.hstack([keypoints * (flags > 0), flags])
        rows.append([*(corner + size / 2), *size, *keypoints.flat])
        boxes.append([*corner, *(corner + size)])
    instances = read_rows(rows, tmp_path)
    np.testing.assert_allclose([instance.box for instance in instances], boxes, atol=1e-5)
    assert not any(instance.polygons for instance in instances)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    vertex_count=st.sampled_from([3, 4, 5, 8, 11, 50]),
    row_count=st.sampled_from([1, 3, 30]),
)
def test_read_yolo_keeps_polygons_of_equal_length(seed, vertex_count, row_count):
    rng = np.random.default_rng(seed)
    polygons = []
    for _ in range(row_count):
        angles = rng.uniform(0, 7) + np.arange(vertex_count) * 2 * np.pi / vertex_count
        outline = np.stack([np.cos(angles), np.sin(angles)], axis=1) * rng.uniform(0.07, 0.2, 2)
        polygons.append(rng.uniform(0.2, 0.8, 2) + outline)
    with tempfile.TemporaryDirectory() as directory:
        instances = read_rows([polygon.flat for polygon in polygons], Path(directory))
    np.testing.assert_allclose([i.polygons[0] for i in instances], polygons, atol=1e-5)


def test_read_yolo_keeps_polygon_whose_edge_vertices_resemble_visibility_flags(tmp_path):
    ambiguous = [0.4, 0.8, 0.3, 0.3, 0.5, 0.7, 1, 0.9, 0.4, 1]
    triangle = [0.1, 0.1, 0.3, 0.1, 0.2, 0.4]
    instances = read_rows([ambiguous, triangle, triangle], tmp_path)
    assert instances[0].polygons[0].ravel().tolist() == ambiguous


@pytest.mark.parametrize(
    "column", [[90, 0], [37.5, 12], [-0.3, 0.4], [1.2, 0.7], [0, 0.78], [45, 45], [3, 3]]
)
def test_read_yolo_rejects_angle_column(column, tmp_path):
    with pytest.raises(UserError, match=r"^[^\n]*a\.txt: line \d: the sixth value.* angle[^\n]*$"):
        read_rows([[0.5, 0.5, 0.4, 0.2, value] for value in column], tmp_path)


@pytest.mark.parametrize(
    "extras", [[[0.9], [1]], [[1], [2], [4]], [[512], [977]], [[0], [1]], [[0.9, 1], [0.5, 1]]]
)
def test_read_yolo_ignores_confidences_and_track_ids(extras, tmp_path):
    instances = read_rows([[0.5, 0.5, 0.5, 0.25, *extra] for extra in extras], tmp_path)
    assert [instance.box for instance in instances] == [(0.25, 0.375, 0.75, 0.625)] * len(extras)


def test_read_yolo_rejects_yaml_alias_expansion(tmp_path):
    lines = ["a0: &a0 [x, x, x, x, x, x, x, x, x]"]
    lines += [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    files = create_yolo(".", ".", A) | {"data.yaml": "\n".join([*lines, "names: *a11"])}
    with pytest.raises(UserError, match=r"data\.yaml: its aliases expand"):
        convert_files(tmp_path, files)


@pytest.mark.parametrize("text", ["Not a label", "0 32 24 10 10", "0 .5 .5"])
def test_read_yolo_rejects_split_whose_only_label_file_is_invalid(text, tmp_path):
    files = create_yolo("train/images", "train/labels", A, B)
    files |= {"val/images/c.jpg": C, "val/labels/c.txt": text}
    with pytest.raises(UserError, match=r"val/labels/c\.txt: line 1"):
        convert_files(tmp_path, files)


def test_read_yolo_logs_split_path_that_matches_nothing(tmp_path):
    files = create_yolo("images", "labels", A) | {"data.yaml": "val: imgaes\nnames: [cat, dog]"}
    repairs = read_log_entries(convert_files(tmp_path, files), "repairs")
    assert ("split path not found, and ignored", "data.yaml") in repairs


@pytest.mark.parametrize("keypoints", ["corners", "first absent"])
@pytest.mark.parametrize("keypoint_count", [2, 3, 4])
def test_read_yolo_detects_derived_and_absent_keypoints(keypoints, keypoint_count, tmp_path):
    # Near the origin, the size of a box is a plausible vertex.
    boxes = [(0.17, 0.15, 0.29, 0.39), (0.18, 0.31, 0.35, 0.53), (0.1, 0.2, 0.3, 0.6)]
    rows = []
    for xmin, ymin, xmax, ymax in boxes:
        points = [xmin, ymin, xmax, ymin, xmax, ymax, xmin, ymax][: 2 * keypoint_count]
        points[:2] = points[:2] if keypoints == "corners" else (-1, -1)
        rows.append([(xmin + xmax) / 2, (ymin + ymax) / 2, xmax - xmin, ymax - ymin, *points])
    np.testing.assert_allclose([i.box for i in read_rows(rows, tmp_path)], boxes, atol=1e-5)


@pytest.mark.parametrize("is_track_id", [False, True])
def test_read_yolo_tells_integer_angles_from_track_ids(is_track_id, tmp_path):
    column = np.arange(1, 41) if is_track_id else np.random.default_rng(0).permutation(40)
    files = {f"{n}.txt": f"0 .5 .5 .5 .25 {value}" for n, value in enumerate(column)}
    files |= {f"{n}.jpg": b"" for n in range(40)}
    if is_track_id:
        assert len(ReadResult(tmp_path, files).objects) == 40
    else:
        with pytest.raises(UserError, match="angle"):
            ReadResult(tmp_path, files)


def test_read_yolo_does_not_read_numeric_log(tmp_path):
    files = create_yolo("images", "labels", A) | {"classes.txt": "cat\ndog"}
    files["results.txt"] = "0 0.5 0.2 0.3 0.1\n1 0.4 0.2 0.3 0.1\nfinished\n"
    assert ReadResult(tmp_path, files).objects == {"a": A.objects}


def test_read_yolo_keeps_val_that_train_includes(tmp_path):
    files = create_yolo("x", "x", A, B) | create_yolo("y", "y", C)
    dataset = convert_files(
        tmp_path, files | {"d.yaml": "train: [x, y]\nval: y\nnames: [cat, dog]"}
    )
    assert read_contents(dataset) == create_expected_contents(train=[A, B], val=[C])
