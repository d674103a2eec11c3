import csv
import io
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from ctx_tf.data.conversion.readers.label_studio_regions import decode_brush
from ctx_tf.structures.mask_codec import rle_to_array
from ctx_tf.utils.errors import UserError
from tests.data.readers.reading import ReadResult, approximate
from tests.data.readers.text_variations import parametrize_encoders
from tests.data.sources import (
    EMPTY,
    A,
    B,
    C,
    convert_files,
    create_expected_objects,
    create_images,
    read_objects_by_image,
)

SIZE = {"original_width": 64, "original_height": 48}
RECTANGLE = {"x": 25, "y": 25, "width": 50, "height": 25}  # from 16, 12 to 48, 24


def create_values(scene):
    return [
        {"x": x0 / 0.64, "y": y0 / 0.48, "width": (x1 - x0) / 0.64, "height": (y1 - y0) / 0.48}
        | {"rotation": 0, "rectanglelabels": [name]}
        for name, x0, y0, x1, y1 in scene.objects
    ]


def create_result(value, **fields):
    return {"from_name": "label", "to_name": "image", "value": value, **SIZE, **fields}


def create_annotation(scene, **fields):
    return {"result": [*map(create_result, create_values(scene))], "was_cancelled": False, **fields}


def create_task(scene, annotations=None, url="/data/upload/3/0f3a9c1e-{}.jpg"):
    annotations = [create_annotation(scene)] if annotations is None else annotations
    data = {"image": url.format(scene.name)}
    return {"id": ord(scene.name[0]), "data": data, "annotations": annotations}


def create_minimal_entry(scene, **fields):
    regions = {"label": [value | SIZE for value in create_values(scene)]} if scene.objects else {}
    return (
        {"image": f"/data/upload/3/{scene.name}.jpg", "id": 1, "annotator": 1, "annotation_id": 5}
        | regions
        | fields
    )


def read_export(tmp_path, content, name="export.json"):
    return ReadResult(tmp_path, create_images("images", A, B, C, EMPTY) | {name: content})


def read_results(tmp_path, *results):
    return read_export(tmp_path, [create_task(A, [{"result": list(results)}])])


def encode_brush(alpha, color=(200, 0, 90)):
    """Writes runs of up to 3 equal values as literal blocks, and longer runs as repeat blocks."""
    rgba = np.dstack([*(np.where(alpha, channel, 0) for channel in color), alpha])
    bits = f"{rgba.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for value, group in itertools.groupby(rgba.flat):
        if (length := len(list(group))) <= 3:
            bits += f"000{length - 1:03b}" + f"{value:08b}" * length
        else:
            bits += f"111{length - 1:016b}{value:08b}"
    return np.packbits([int(bit) for bit in bits]).tolist()


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/0f3a9c1e-{}.jpg",
        "/data/local-files/?d=my%20set%2Fimages%2F{}.jpg",
        "https://storage.example/bucket/{}.jpg?signature=a/b",
    ],
)
def test_read_label_studio_converts_percentages(tmp_path, url):
    tasks = [create_task(scene, url=url) for scene in (A, B, EMPTY)]
    dataset = convert_files(tmp_path, create_images("images", A, B, EMPTY) | {"export.json": tasks})
    assert read_objects_by_image(dataset) == create_expected_objects(A, B, EMPTY)


@parametrize_encoders
def test_read_label_studio_accepts_text_variations(tmp_path, encode):
    content = encode(json.dumps([create_task(A)], indent=1))
    assert read_export(tmp_path, content).objects == create_expected_objects(A)


@pytest.mark.parametrize(
    ("value", "box"),
    [
        (RECTANGLE | {"rotation": 90}, (4, 12, 16, 44)),
        (RECTANGLE | {"rotation": 30}, (10, 12, 43.71, 38.39)),
        ({"points": [[25, 25], [50, 25], [50, 75]]}, (16, 12, 32, 36)),
        ({"x": 50, "y": 50, "radiusX": 25, "radiusY": 12.5}, (16, 18, 48, 30)),
        ({"x": 50, "y": 50, "radiusX": 25, "radiusY": 12.5, "rotation": 90}, (26, 8, 38, 40)),
    ],
)
def test_parse_region_encloses_shapes(tmp_path, value, box):
    result = read_results(tmp_path, create_result(value | {"labels": ["cat"]}))
    assert result.objects["a"] == approximate(("cat", *box))


def test_parse_region_decodes_brush_without_faint_edge(tmp_path):
    alpha = np.zeros((48, 64), np.uint8)
    alpha[9:21, 15:41] = 30
    alpha[10:20, 16:40] = 255
    value = {"format": "rle", "rle": encode_brush(alpha), "brushlabels": ["cat"]}
    result = read_results(tmp_path, create_result(value))
    assert result.objects["a"] == [("cat", 16, 10, 40, 20)]
    np.testing.assert_array_equal(rle_to_array(result.instances["a"][0].rle), alpha == 255)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2)), st.sampled_from([0, 90, 255]))
def test_decode_brush_inverts_encoding(mask, gray):
    encoded = encode_brush(mask * np.uint8(255), (gray,) * 3)
    np.testing.assert_array_equal(decode_brush(encoded, *mask.shape[::-1]), mask)


@pytest.mark.parametrize(
    "class_value", [{"labels": ["cat"]}, {"choices": ["cat"]}, {"taxonomy": [["pet", "cat"]]}]
)
def test_read_label_studio_joins_results_of_one_region(tmp_path, class_value):
    result = read_results(
        tmp_path,
        create_result(RECTANGLE, id="r1", from_name="bbox"),
        create_result(RECTANGLE | class_value, id="r1"),
        create_result(RECTANGLE | {"text": ["Tom"]}, id="r1", from_name="transcription"),
        create_result({"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["nose"]}, id="r2"),
        {"from_name": "weather", "value": {"choices": ["sunny"]}},
    )
    assert result.objects["a"] == [("cat", 16, 12, 48, 24)]
    assert "shape that is not an object" in result.omissions


def test_read_label_studio_omits_cancelled_and_predicted_tasks(tmp_path):
    tasks = [
        create_task(A, [create_annotation(A), create_annotation(B, was_cancelled=True)]),
        create_task(B, [create_annotation(EMPTY, was_cancelled=True)]),
        create_task(C, []) | {"predictions": [create_annotation(C)]},
    ]
    result = read_export(tmp_path, tasks)
    assert result.objects == create_expected_objects(A)
    assert {"task with no submitted annotation", "task with only predictions"} <= {
        *result.omissions
    }
    with pytest.raises(UserError, match="task with only predictions"):
        read_export(tmp_path, tasks[2:])


@pytest.mark.parametrize(("fields", "scene"), [({}, C), ({"ground_truth": True}, B)])
def test_read_label_studio_prefers_ground_truth_then_latest(tmp_path, fields, scene):
    annotations = [
        create_annotation(B, updated_at="2026-01-01T10:00:00Z", **fields),
        create_annotation(C, updated_at="2026-03-01T10:00:00Z"),
        create_annotation(A, updated_at="2026-02-01T10:00:00Z"),
    ]
    result = read_export(tmp_path, [create_task(A, annotations)])
    assert result.objects == {"a": scene.objects}
    assert any(cause.startswith("several annotations") for cause in result.repairs)


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_read_label_studio_reads_minimal_exports(tmp_path, suffix):
    content = entries = [
        create_minimal_entry(A, updated_at="2026-02-01"),
        create_minimal_entry(C, image="/data/upload/3/a.jpg", updated_at="2026-01-01"),
        create_minimal_entry(EMPTY, id=2),
        {"image": "/data/upload/3/b.jpg", "id": 3},
    ]
    if suffix == "csv":
        writer = csv.DictWriter(text := io.StringIO(), entries[0])
        writer.writeheader()
        writer.writerows(
            e | ({"label": json.dumps(e["label"])} if "label" in e else {}) for e in entries
        )
        content = text.getvalue()
    result = read_export(tmp_path, content, f"export.{suffix}")
    assert result.objects == create_expected_objects(A, EMPTY)


def test_read_label_studio_reads_target_storage(tmp_path):
    files = create_images("images", A)
    for name, scene in [("1", B), ("2", A)]:
        annotation = create_annotation(scene, updated_at=f"2026-01-0{name}")
        files[f"storage/{name}.json"] = annotation | {"task": create_task(A, [])}
    assert ReadResult(tmp_path, files).objects == create_expected_objects(A)


def test_read_label_studio_assigns_regions_by_item_index(tmp_path):
    results = [create_result(create_values(B)[0], item_index=1)]
    task = {"data": {"pages": ["empty.jpg", "b.jpg"]}, "annotations": [{"result": results}]}
    assert read_export(tmp_path, [task]).objects == create_expected_objects(EMPTY, B)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (RECTANGLE | {"rectanglelabels": []}, r"a region has the labels \[\]"),
        (
            RECTANGLE | {"rectanglelabels": ["cat", "dog"]},
            r"a region has the labels \['cat', 'dog'\]",
        ),
        (RECTANGLE | {"x": "2,5", "rectanglelabels": ["cat"]}, "'2,5' is not a usable number"),
        ({"rle": [0, 0, 48, 0, 57], "brushlabels": ["cat"]}, "its rle is truncated"),
        ({"imageDataURL": "data:", "bitmasklabels": ["cat"]}, "a region with 'imageDataURL'"),
    ],
)
def test_read_label_studio_reports_invalid_region(tmp_path, value, message):
    with pytest.raises(UserError, match=rf"export\.json: task 97: {message}"):
        read_results(tmp_path, create_result(create_values(B)[0]), create_result(value))
