import json

import pytest

from ctx_tf.utils.errors import UserError
from tests.data.readers.reading import ReadResult
from tests.data.readers.text_variations import parametrize_encoders
from tests.data.sources import (
    EMPTY,
    A,
    B,
    C,
    convert_files,
    create_expected_contents,
    create_expected_objects,
    create_images,
    read_contents,
)


def create_item(scene, image_key="image", objects_key="annotations", **fields):
    annotations = [
        {
            "label": name,
            "coordinates": {
                "x": (x0 + x1) / 2,
                "y": (y0 + y1) / 2,
                "width": x1 - x0,
                "height": y1 - y0,
            },
            **fields,
        }
        for name, x0, y0, x1, y1 in scene.objects
    ]
    return {image_key: f"{scene.name}.jpg", objects_key: annotations}


def test_read_createml_converts_centers_and_keeps_splits(tmp_path):
    files = create_images("train", A, EMPTY) | create_images("valid", B)
    files["train/_annotations.createml.json"] = [create_item(A), create_item(EMPTY)]
    files["valid/_annotations.createml.json"] = [create_item(B)]
    assert read_contents(convert_files(tmp_path, files)) == create_expected_contents(
        train=[A, EMPTY], val=[B]
    )


@parametrize_encoders
def test_read_createml_accepts_apples_keys_in_any_text_variation(tmp_path, encode):
    text = json.dumps([create_item(A, "imagefilename", "annotation")], indent=1)
    result = ReadResult(tmp_path, {"a.jpg": A, "boxes.json": encode(text)})
    assert result.objects == create_expected_objects(A)


def test_read_createml_matches_labelimg_files_by_stem(tmp_path):
    files = {"test_1.jpg": A, "test_1.json": [create_item(A) | {"verified": False}]}
    files |= {"empty.jpg": EMPTY, "empty.json": [create_item(EMPTY) | {"verified": False}]}
    result = ReadResult(tmp_path, files)
    assert result.objects == {"test_1": A.objects, "empty": []}
    assert result.splits == [("empty", None), ("test_1", None)]


def test_read_createml_skips_detections(tmp_path):
    files = create_images("images", A, C) | {"labels.json": [create_item(A)]}
    files["output.json"] = [create_item(A, confidence=0.4), create_item(C, confidence=0.9)]
    assert ReadResult(tmp_path, files).objects == create_expected_objects(A)


def test_read_createml_reports_missing_coordinate(tmp_path):
    item = create_item(B)
    del item["annotations"][0]["coordinates"]["width"]
    with pytest.raises(UserError, match=r"labels\.json: image 2: 'width' is missing"):
        ReadResult(
            tmp_path, create_images("images", A, B) | {"labels.json": [create_item(A), item]}
        )


def test_resolve_entries_reads_equal_copies_once_and_rejects_conflicts(tmp_path):
    files = create_images("images", A) | {
        "one.json": [create_item(A)],
        "two.json": [create_item(A)],
    }
    assert len(ReadResult(tmp_path, files).labels.samples) == 1
    files["two.json"] = [create_item(B) | {"image": "a.jpg"}]
    with pytest.raises(
        UserError, match=r"two\.json: it and one\.json give images/a\.jpg different"
    ):
        ReadResult(tmp_path, files)
