import csv
import io
import json
import math

import pytest

from ctx_tf.utils.errors import UserError
from tests.data.readers.reading import ReadResult, approximate
from tests.data.readers.text_variations import parametrize_encoders
from tests.data.sources import (
    EMPTY,
    A,
    B,
    convert_files,
    create_expected_objects,
    create_images,
    read_objects_by_image,
)

SCENES = (A, B, EMPTY)
RECTANGLE = {"name": "rect", "x": 2, "y": 3, "width": 10, "height": 20}


def create_regions(scene):
    return [
        {
            "shape_attributes": {
                "name": "rect",
                "x": x0,
                "y": y0,
                "width": x1 - x0,
                "height": y1 - y0,
            },
            "region_attributes": {"label": name},
        }
        for name, x0, y0, x1, y1 in scene.objects
    ]


def create_entry(scene, regions):
    entry = {"filename": f"{scene.name}.jpg", "size": 9, "regions": regions, "file_attributes": {}}
    return {f"{scene.name}.jpg9": entry}


def create_export(convert=list):
    return {k: v for s in SCENES for k, v in create_entry(s, convert(create_regions(s))).items()}


def create_csv(delimiter=","):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerow(["#filename", "file_size", "region_shape_attributes", "region_attributes"])
    for scene in SCENES:
        for region in create_regions(scene) or [{"shape": {}, "attributes": {}}]:
            writer.writerow([f"{scene.name}.jpg", 9, *map(json.dumps, region.values())])
    return text.getvalue()


def read_regions(tmp_path, attributes, shape=RECTANGLE, definitions=None):
    regions = [{"shape_attributes": shape, "region_attributes": item} for item in attributes]
    project = {
        "_via_img_metadata": create_entry(A, regions),
        "_via_attributes": {"region": definitions},
    }
    return ReadResult(tmp_path, {"a.jpg": A, "project.json": project})


@pytest.mark.parametrize(
    "files",
    [
        {"via_region_data.json": create_export(lambda regions: dict(enumerate(regions)))},
        {"export.json": create_export()},
        {"export.json": list(create_export().values())},
        {"export.csv": create_csv(";")},
        {"project.json": {"_via_img_metadata": create_export()}, "export.csv": create_csv()},
    ],
    ids=["version_1", "version_2", "array", "csv", "project_and_csv"],
)
def test_read_via_reads_each_export(tmp_path, files):
    dataset = convert_files(tmp_path, create_images("images", *SCENES) | files)
    assert read_objects_by_image(dataset) == create_expected_objects(*SCENES)


@parametrize_encoders
@pytest.mark.parametrize("name", ["export.json", "export.csv"])
def test_read_via_accepts_text_variations(tmp_path, name, encode):
    text = (
        "Survey\n" + create_csv() if name.endswith("csv") else json.dumps(create_export(), indent=1)
    )
    result = ReadResult(tmp_path, create_images("images", *SCENES) | {name: encode(text)})
    assert result.objects == create_expected_objects(*SCENES)


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ({"name": "circle", "cx": 20, "cy": 15, "r": 5}, (15, 10, 25, 20)),
        ({"name": "ellipse", "cx": 20, "cy": 15, "rx": 10, "ry": 4}, (10, 11, 30, 19)),
        (
            {"name": "ellipse", "cx": 20, "cy": 15, "rx": 10, "ry": 4, "theta": math.pi / 2},
            (16, 5, 24, 25),
        ),
        ({"name": "polygon", "all_points_x": [1, 9, 5], "all_points_y": [2, 3, 8]}, (1, 2, 9, 8)),
        (
            {"name": "polyline", "all_points_x": [1, 9, 5, 1], "all_points_y": [2, 3, 8, 2]},
            (1, 2, 9, 8),
        ),
    ],
)
def test_read_via_encloses_shapes(tmp_path, shape, box):
    result = read_regions(tmp_path, [{"label": "cat"}], shape)
    assert result.objects["a"] == approximate(("cat", *box))
    assert result.instances["a"][0].polygons


def test_read_via_omits_open_polylines(tmp_path):
    shape = {"name": "polyline", "all_points_x": [1, 9, 30], "all_points_y": [2, 3, 8]}
    with pytest.raises(UserError, match="shape that is not an object"):
        read_regions(tmp_path, [{"label": "lane"}], shape)


@pytest.mark.parametrize(
    ("attributes", "definitions", "names"),
    [
        ([{}, {}], None, ["object", "object"]),
        ([{"pet": "cat", "blurred": "no", "note": ""}], None, ["cat"]),
        ([{"name": "Tom", "Class": "cat"}], None, ["cat"]),
        ([{"pet": {"cat": True, "dog": False}}], None, ["cat"]),
        ([{"name": "Tom", "type": "cat"}], {"type": {"type": "dropdown"}}, ["cat"]),
        (
            [{"pet": "2", "note": "asleep"}],
            {"pet": {"type": "radio", "options": {"2": "dog"}}},
            ["dog"],
        ),
    ],
)
def test_read_via_chooses_class_attribute(tmp_path, attributes, definitions, names):
    instances = read_regions(tmp_path, attributes, definitions=definitions).instances["a"]
    assert [instance.name for instance in instances] == names


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ([{"pet": "cat", "fur": "gray"}], "the class could be in 'pet' or 'fur'"),
        ([{"cat": "yes"}, {"dog": "yes"}], "the class could be in 'cat' or 'dog'"),
        ([{"name": "Tom", "type": "cat"}, {"name": "Kit", "type": "cat"}], "'name' or 'type'"),
        (
            [{"label": "cat"}, {}],
            r"a\.jpg, region 2: its class attribute 'label' has the values \[\]",
        ),
    ],
)
def test_read_via_rejects_ambiguous_class(tmp_path, attributes, message):
    with pytest.raises(UserError, match=message):
        read_regions(tmp_path, attributes)


def test_read_via_reports_csv_cell_that_is_not_json(tmp_path):
    text = "filename,region_shape_attributes,region_attributes\na.jpg,rect,{}"
    with pytest.raises(UserError, match=r"export\.csv: line 2: 'rect' is not valid JSON"):
        ReadResult(tmp_path, {"a.jpg": A, "export.csv": text})
