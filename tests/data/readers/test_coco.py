import math

import numpy as np
import pytest

from ctx_tf.structures.mask_codec import rle_to_array
from tests.data.sources import (
    A,
    Scene,
    convert_files,
    create_coco,
    create_expected_contents,
    edit_entry,
    read_contents,
    read_log_entries,
    read_objects_by_image,
    read_records,
)


def test_read_coco_keeps_ids_areas_and_crowds(tmp_path):
    document = create_coco([A], {"dog": 18, "bird": 3, "cat": 17})
    document["images"][0]["id"] = "frame-9"
    for annotation, area, crowd in zip(document["annotations"], (99.5, 0), (0, "1"), strict=True):
        annotation.update(image_id="frame-9", area=area, iscrowd=crowd)
    dataset = convert_files(tmp_path, {"a.jpg": A, "dataset.json": document})
    (record,) = read_records(dataset)
    assert (dataset.classes, dataset.category_ids) == (("bird", "cat", "dog"), (3, 17, 18))
    assert (record.image_id, record.source_id) == ("frame-9", 1)
    assert (record.areas.tolist(), record.crowd.tolist()) == ([99.5, 900], [False, True])


def test_read_coco_reads_each_mask_encoding(tmp_path):
    square = np.zeros((48, 64), bool)
    square[2:4, 1:3] = True
    segmentations = [
        [[1, 2, 3, 2, 3, 4, 1, 4], [5, 5]],
        [[1, 2], [3, 2], [3, 4], [1, 4]],
        {"size": [48, 64], "counts": [50, 2, 46, 2, 2972]},
        {"size": [48, 64], "counts": [50, 2, 46, 2]},
        {"size": [48, 64], "counts": "b12^10^k2"},
        [],
    ]
    document = create_coco([Scene("a", [("cat", 1, 2, 3, 4)] * 6)])
    for annotation, segmentation in zip(document["annotations"], segmentations, strict=True):
        annotation["segmentation"] = segmentation
        if segmentation:
            del annotation["bbox"]
    dataset = convert_files(tmp_path, {"a.jpg": A, "labels.json": document})
    (record,) = read_records(dataset)
    np.testing.assert_allclose(record.boxes, [[2, 1, 4, 3]] * 6, atol=1e-4)
    assert all((rle_to_array(mask) == square).all() for mask in record.masks[:5])
    assert (record.masks[5], dataset.splits["train"].masks) == (None, 5)


def test_read_coco_merges_image_listed_once_for_each_object(tmp_path):
    document = create_coco([Scene("a", [entry]) for entry in A.objects * 2])
    dataset = convert_files(tmp_path, {"a.jpg": A, "labels.json": document})
    assert read_contents(dataset) == create_expected_contents(train=[A])
    assert {file for _, file in read_log_entries(dataset, "repairs")} == {"a.jpg"}


def encode_rle(scene, box):
    """Returns the uncompressed, column-major RLE of a filled box."""
    xmin, ymin, xmax, ymax = box
    mask = np.zeros((scene.height, scene.width), bool)
    mask[ymin:ymax, xmin:xmax] = True
    edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    counts = np.diff([0, *edges, mask.size]).tolist()
    return {"size": [scene.height, scene.width], "counts": counts}


def create_document(scene, get_fields):
    """`get_fields(xmin, ymin, xmax, ymax)` returns the fields to set on each annotation."""
    document = create_coco([scene])
    for annotation, (_, *box) in zip(document["annotations"], scene.objects, strict=True):
        annotation.update(get_fields(*box))
    return document


CVAT = {"attributes": {"occluded": False}}


@pytest.mark.parametrize(
    ("mask_fields", "box_fields", "expected_crowd"),
    [
        (CVAT, CVAT | {"iscrowd": 0}, [False, False]),
        (CVAT, CVAT | {"iscrowd": 1}, [False, True]),
        ({}, {"iscrowd": 0}, [True, False]),
        ({"attributes": {"occluded": False, "iscrowd": True}}, CVAT, [True, False]),
        ({}, {"iscrowd": 1, "segmentation": encode_rle(A, A.objects[1][1:])}, [False, False]),
    ],
    ids=["CVAT mask", "crowd box", "COCO crowd", "crowd attribute", "only masks"],
)
def test_read_coco_distinguishes_masks_from_crowds(
    mask_fields, box_fields, expected_crowd, tmp_path
):
    document = create_coco([A])
    rle = encode_rle(A, A.objects[0][1:])
    edit_entry(document, "annotations", 0, iscrowd=1, segmentation=rle, **mask_fields)
    edit_entry(document, "annotations", 1, **box_fields)
    (record,) = read_records(convert_files(tmp_path, {"a.jpg": A, "l.json": document}))
    assert record.crowd.tolist() == expected_crowd
    assert rle_to_array(record.masks[0]).sum() == 16 * 16


@pytest.mark.parametrize(
    ("fields", "expected_box"),
    [
        ({"attributes": {"rotation": 90.0}}, (27, 14, 37, 34)),
        # cos = 0.8 and sin = 0.6, so the size is 20 * 0.8 + 10 * 0.6 by 20 * 0.6 + 10 * 0.8.
        ({"attributes": {"rotation": math.degrees(math.asin(0.6))}}, (21, 14, 43, 34)),
        ({"attributes": {"rotation": "270"}}, (27, 14, 37, 34)),
        ({"attributes": {"rotation": "left"}}, (22, 19, 42, 29)),
        ({"bbox": [32, 24, 20, 10, 90], "bbox_mode": 4}, (27, 14, 37, 34)),
        (
            {"attributes": {"rotation": 90.0}, "segmentation": encode_rle(A, (22, 19, 42, 29))},
            (22, 19, 42, 29),
        ),
    ],
)
def test_read_coco_encloses_rotated_boxes(fields, expected_box, tmp_path):
    document = create_document(Scene("a", [("cat", 22, 19, 42, 29)]), lambda *_: fields)
    dataset = convert_files(tmp_path, {"a.jpg": A, "l.json": document})
    assert read_objects_by_image(dataset) == {"a": [("cat", *expected_box)]}


def create_polygon(xmin, ymin, xmax, ymax):
    return [[xmin, ymin, xmax, ymin, xmax, ymax, xmin, ymax]]


BBOX_FIELDS = {
    "bbox_mode": lambda *box: {"bbox": box, "bbox_mode": 0},
    "bbox_mode as text": lambda *box: {"bbox": box, "bbox_mode": "BoxMode.XYXY_ABS"},
    "relative": lambda *box: {"bbox": np.divide(box, (64, 48) * 2).tolist(), "bbox_mode": 2},
    "polygons": lambda *box: {"bbox": box, "segmentation": create_polygon(*box)},
    "RLE": lambda *box: {"bbox": box, "segmentation": encode_rle(A, box)},
    "areas": lambda x0, y0, x1, y1: {"bbox": [x0, y0, x1, y1], "area": (x1 - x0) * (y1 - y0)},
    "polygons, area from corners": lambda *box: {
        "bbox": box,
        "segmentation": create_polygon(*box),
        "area": box[2] * box[3],
    },
    "centers": lambda x0, y0, x1, y1: {
        "bbox": [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0],
        "segmentation": create_polygon(x0, y0, x1, y1),
    },
    "sizes with bbox_mode": lambda *box: {"bbox_mode": 1},
    "sizes with wrong bbox_mode": lambda *box: {
        "bbox_mode": 0,
        "segmentation": create_polygon(*box),
    },
    "sizes with areas": lambda x0, y0, x1, y1: {"area": (x1 - x0) * (y1 - y0)},
    "sizes alone": lambda *box: {},
}


@pytest.mark.parametrize("evidence", BBOX_FIELDS)
def test_read_coco_infers_bbox_convention(evidence, tmp_path):
    # Each size exceeds its offset, so that every bbox is valid in both conventions.
    scene = Scene("a", [("cat", 8, 4, 24, 20), ("dog", 12, 10, 36, 30)])
    document = create_document(scene, BBOX_FIELDS[evidence])
    dataset = convert_files(tmp_path, {"a.jpg": scene, "l.json": document})
    assert read_contents(dataset) == create_expected_contents(train=[scene])
    assert read_records(dataset)[0].areas.tolist() == [256, 480]


@pytest.mark.parametrize("level", ["file", "image"])
def test_read_coco_applies_inherited_bbox_mode(level, tmp_path):
    scene = Scene("a", [("cat", 8, 4, 24, 20)])
    document = create_document(scene, lambda *box: {"bbox": box})
    (document if level == "file" else document["images"][0])["bbox_mode"] = "XYXY_ABS"
    dataset = convert_files(tmp_path, {"a.jpg": scene, "l.json": document})
    assert read_contents(dataset) == create_expected_contents(train=[scene])


def test_read_coco_infers_corners_from_image_bounds(tmp_path):
    scene = Scene("a", [("cat", 4 * n, 3 * n, 4 * n + 9, 3 * n + 8) for n in range(12)])
    document = create_document(scene, lambda *box: {"bbox": box})
    dataset = convert_files(tmp_path, {"a.jpg": scene, "l.json": document})
    assert read_contents(dataset) == create_expected_contents(train=[scene])


@pytest.mark.parametrize("long_key", ["images", "annotations", "categories"])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_read_coco_finds_keys_beyond_sampled_bytes(long_key, position, tmp_path):
    document = create_coco([A])
    document[long_key][0]["note"] = "x" * 400_000
    keys = [key for key in document if key != long_key]
    keys.insert(position, long_key)
    files = {"a.jpg": A, "l.json": {key: document[key] for key in keys}}
    assert read_contents(convert_files(tmp_path, files)) == create_expected_contents(train=[A])
