import math

import numpy as np
import pytest

from ctx_tf.structures.mask_codec import rle_to_array
from ctx_tf.utils.errors import UserError
from tests.data.sources import (
    A,
    Scene,
    convert_files,
    create_expected_contents,
    create_voc,
    encode_png,
    read_contents,
    read_objects_by_image,
    read_records,
)


@pytest.mark.parametrize("is_rgb", [False, True])
def test_read_voc_reads_masks_and_difficult_flags_and_ignores_parts(is_rgb, tmp_path):
    instance_ids = np.zeros((48, 64), np.uint8)
    instance_ids[3:21, 7:25], instance_ids[5:19, 9:23], instance_ids[12:30, 35:50] = 255, 1, 2
    palette = np.zeros((256, 3), np.uint8)
    palette[[1, 2, 255]] = (128, 0, 0), (0, 128, 0), (224, 224, 192)
    part = "<part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
    files = create_voc(".", A) | {
        "SegmentationObject/a.png": encode_png(palette[instance_ids] if is_rgb else instance_ids)
    }
    files["./Annotations/a.xml"] = A.to_voc().replace("<name>dog", f"{part}<name>dog")
    dataset = convert_files(tmp_path, files)
    (record,) = read_records(dataset)
    assert read_contents(dataset) == create_expected_contents(train=[A])
    assert record.difficult.tolist() == record.crowd.tolist() == [False, True]
    assert [rle_to_array(m).tolist() for m in record.masks] == [
        (instance_ids == n).tolist() for n in (1, 2)
    ]


def test_read_voc_reads_polygons(tmp_path):
    corners = [(8, 4), (24, 4), (24, 20), (8, 20)]
    roboflow = "".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(corners, 1))
    labelme = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in corners)
    text = (
        Scene("a")
        .to_voc()
        .replace(
            "</object>",
            f"<polygon>{roboflow}</polygon></object>"
            f"<object><name>dog</name><polygon><username/>{labelme}</polygon></object>",
        )
    )
    dataset = convert_files(tmp_path, {"a.jpg": A, "a.xml": text})
    assert read_contents(dataset) == {
        "train": {"a": [("cat", 8, 4, 24, 20), ("dog", 8, 4, 24, 20)]}
    }
    assert [rle_to_array(mask).sum() for mask in read_records(dataset)[0].masks] == [256, 256]


@pytest.mark.parametrize(
    ("degrees", "expected_box"),
    [
        (0, (22, 19, 42, 29)),
        (90, (27, 14, 37, 34)),
        (math.degrees(math.asin(0.6)), (21, 14, 43, 34)),
    ],
)
@pytest.mark.parametrize("tool", ["CVAT", "roLabelImg"])
def test_read_voc_encloses_rotated_boxes(tool, degrees, expected_box, tmp_path):
    if tool == "CVAT":
        attributes = (
            "<attributes><attribute><name>tilt</name><value>5</value></attribute>"
            f"<attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
        )
        text = Scene("a", [("cat", 22, 19, 42, 29)]).to_voc()
        text = text.replace("<object>", f"<object>{attributes}")
    else:
        text = (
            "<annotation><object><type>robndbox</type><name>cat</name><robndbox><cx>32</cx><cy>24"
            f"</cy><w>20</w><h>10</h><angle>{math.radians(degrees)}</angle></robndbox></object>"
            "</annotation>"
        )
    dataset = convert_files(tmp_path, {"a.jpg": A, "a.xml": text})
    assert read_objects_by_image(dataset) == {"a": [("cat", *expected_box)]}


@pytest.mark.parametrize(
    ("declared", "actual", "class_name"),
    [
        ("GBK", "gbk", "螺絲"),
        ("gb2312", "gbk", "螺絲"),
        ("Shift_JIS", "cp932", "ねじ①"),
        ("Big5", "big5", "螺絲"),
        ("windows-1251", "cp1251", "болт"),
        ("ISO-8859-1", "latin-1", "écrou"),
        ("UTF-16", "utf-16", "écrou"),
        ("utf-16", "utf-8", "écrou"),
        ("GBK", "utf-8-sig", "螺絲"),
    ],
)
def test_read_voc_uses_declared_encoding(declared, actual, class_name, tmp_path):
    scene = Scene("a", [(class_name, 8, 4, 24, 20)])
    text = f"<?xml version='1.0' encoding='{declared}'?>\n<!-- <b> -->{scene.to_voc()}"
    dataset = convert_files(tmp_path, {"a.jpg": A, "a.xml": text.encode(actual)})
    assert read_contents(dataset) == create_expected_contents(train=[scene])


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("", "not UTF-8 text at byte"),
        ('<?xml version="1.0" encoding="utf-8"?>', "not utf-8 text, as it declares"),
        ('<?xml version="1.0" encoding="ANSI"?>', "unknown encoding ANSI"),
    ],
)
def test_read_voc_rejects_undeclared_encoding(declaration, message, tmp_path):
    text = declaration + Scene("a", [("螺絲", 8, 4, 24, 20)]).to_voc()
    with pytest.raises(UserError, match=rf"a\.xml: .*{message}"):
        convert_files(tmp_path, {"a.jpg": A, "a.xml": text.encode("gbk")})
