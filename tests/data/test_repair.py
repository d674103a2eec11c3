"""Images and boxes that need repair."""

import dataclasses
import struct
import zlib

import numpy as np
import pytest

from ctx_tf.structures.mask_codec import array_to_rle, rle_to_array
from ctx_tf.utils import limits
from ctx_tf.utils.errors import UserError
from tests.data.sources import (
    STORED_FROM_UPRIGHT,
    Scene,
    convert_files,
    create_coco,
    create_flat_voc,
    get_objects,
    read_log_entries,
    read_records,
)

SCENE = Scene("a")


def get_image_objects(dataset, name="a.jpg"):
    return next(get_objects(dataset, r) for r in read_records(dataset) if r.file_name == name)


def label_stored_pixels(scene, orientation):
    mask = STORED_FROM_UPRIGHT[orientation](scene.render_pixels()[..., 0] == 255)
    rows, columns = mask.nonzero()
    box = int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1
    return Scene(scene.name, [("cat", *box)], mask.shape[1], mask.shape[0]), mask


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("segmentation", ["polygon", "rle"])
def test_infer_frames_rotates_objects_labelled_on_stored_pixels(
    orientation, segmentation, tmp_path
):
    """The second image's stated size shows the tool's convention where the first's cannot."""
    stored, mask = label_stored_pixels(SCENE, orientation)
    document = create_coco([stored, label_stored_pixels(Scene("b"), 6)[0]])
    _, x0, y0, x1, y1 = stored.objects[0]
    rle = array_to_rle(mask)
    document["annotations"][0]["segmentation"] = {
        "polygon": [[x0, y0, x1, y0, x1, y1, x0, y1]],
        "rle": rle | {"counts": rle["counts"].decode()},
    }[segmentation]
    files = {
        "a.jpg": SCENE.encode_image(orientation=orientation),
        "b.jpg": Scene("b").encode_image(orientation=6),
    }
    dataset = convert_files(tmp_path, files | {"labels.json": document})
    assert get_image_objects(dataset) == SCENE.objects
    (record,) = (record for record in read_records(dataset) if record.file_name == "a.jpg")
    assert (rle_to_array(record.masks[0]) == (SCENE.render_pixels()[..., 0] == 255)).all()


def test_infer_frames_prefers_boxes_to_stated_size(tmp_path):
    scene = Scene("a", [("cat", 40, 4, 62, 20)])
    files = {"a.jpg": scene.encode_image(orientation=6), "a.xml": scene.to_voc(size=(48, 64))}
    assert get_image_objects(convert_files(tmp_path, files)) == scene.objects


@pytest.mark.parametrize(
    ("size", "box", "expected"),
    [
        ((128, 96), (16, 8, 48, 40), (8, 4, 24, 20)),  # halved after labelling
        ((640, 96), (80, 8, 240, 40), (8, 4, 24, 20)),  # resized in width after labelling
        ((48, 64), (8, 4, 24, 20), (8, 4, 24, 20)),  # width and height swapped
        ((4, 3), (8, 4, 24, 20), (8, 4, 24, 20)),  # a placeholder
    ],
)
def test_infer_frames_handles_wrong_stated_size(size, box, expected, tmp_path):
    dataset = convert_files(
        tmp_path, {"a.jpg": SCENE, "a.xml": Scene("a", [("cat", *box)]).to_voc(size=size)}
    )
    assert get_image_objects(dataset) == [("cat", *expected)]
    assert [file for _, file in read_log_entries(dataset, "repairs")] == ["a.jpg"]


def test_repair_objects_logs_each_repair(tmp_path, capsys):
    boxes = [(-5, 4, 70, 20), (24, 20, 8, 4), (5, 5, 5, 9), (70, 4, 80, 20)]
    document = create_coco([Scene("a", [("cat", *box) for box in boxes])])
    dataset = convert_files(tmp_path, {"a.jpg": SCENE, "labels.json": document})
    assert get_image_objects(dataset) == [("cat", 0, 4, 64, 20), ("cat", 8, 4, 24, 20)]
    repairs, omissions = (
        read_log_entries(dataset, "repairs"),
        read_log_entries(dataset, "omissions"),
    )
    assert repairs == [
        ("box clipped to its image", "a.jpg"),
        ("box corners put in order", "a.jpg"),
    ]
    assert omissions == [("box outside its image", "a.jpg"), ("box with no area", "a.jpg")]
    output = capsys.readouterr().out
    assert all(f"(1): {cause}: a.jpg" in output for cause, _ in repairs + omissions)


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGB")])
def test_convert_dataset_copies_valid_images(kind, mode, tmp_path):
    data = SCENE.encode_image(kind, mode)
    assert (
        read_records(convert_files(tmp_path, {"a.jpg": data, "a.xml": SCENE.to_voc()}))[0].encoded
        == data
    )


def test_convert_dataset_keeps_image_with_corrupt_exif(tmp_path):
    data = SCENE.encode_image(orientation=3).replace(b"MM\0*", b"????").replace(b"II*\0", b"????")
    assert (
        read_records(convert_files(tmp_path, {"a.jpg": data, "a.xml": SCENE.to_voc()}))[0].encoded
        == data
    )


JPEG, PNG = SCENE.encode_image(), SCENE.encode_image("PNG")


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>",
        JPEG[:-300],
        JPEG[:-300] + JPEG[-2:],
        PNG[:-99],
        PNG[:-16] + b"crc!" + PNG[-12:],
    ],
    ids=["empty", "text", "truncated JPEG", "JPEG with a gap", "truncated PNG", "PNG checksum"],
)
def test_convert_dataset_omits_corrupt_images(data, tmp_path):
    dataset = convert_files(tmp_path, create_flat_voc([SCENE, Scene("b")]) | {"a.jpg": data})
    assert [record.file_name for record in read_records(dataset)] == ["b.jpg"]
    assert read_log_entries(dataset, "omissions") == [("damaged image", "a.jpg")]


def test_convert_dataset_rejects_split_of_only_corrupt_images(tmp_path):
    files = create_flat_voc([Scene("b"), Scene("c")], "train/") | create_flat_voc([SCENE], "val/")
    with pytest.raises(UserError, match=r"val/a\.jpg.*val"):
        convert_files(tmp_path, files | {"val/a.jpg": b""})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_convert_dataset_rejects_too_many_pixels_from_header(side, tmp_path):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    data = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    with pytest.raises(UserError, match=r"a\.jpg: more pixels than the limit"):
        convert_files(tmp_path, {"a.jpg": data, "a.xml": SCENE.to_voc()})


@pytest.mark.parametrize(
    "limit", ["MAX_OBJECTS", "MAX_IMAGE_BYTES", "MAX_ANNOTATION_BYTES", "MAX_DIRECTORY_DEPTH"]
)
def test_convert_dataset_enforces_limits(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(UserError, match="limit of 1 "):
        convert_files(
            tmp_path,
            create_flat_voc([dataclasses.replace(SCENE, objects=SCENE.objects * 2)], "x/y/"),
        )


def test_repair_objects_clips_distant_polygon_points(tmp_path):
    document = create_coco([SCENE])
    document["annotations"][0]["segmentation"] = [[0, 0, 1e12, 0, 1e12, 10, 0, 10]]
    (record,) = read_records(convert_files(tmp_path, {"a.jpg": SCENE, "labels.json": document}))
    assert np.count_nonzero(rle_to_array(record.masks[0])) == 640


def test_infer_frames_ignores_box_that_crosses_edge(tmp_path):
    scene = Scene("a", [("cat", 8, 4, 24, 20), ("cat", 10, 30, 40, 55)])
    dataset = convert_files(
        tmp_path, {"a.jpg": scene.encode_image(orientation=6), "a.xml": scene.to_voc()}
    )
    assert get_image_objects(dataset) == [("cat", 8, 4, 24, 20), ("cat", 10, 30, 40, 48)]


@pytest.mark.parametrize(
    ("orientation", "size", "scale"),
    [
        (6, (48, 64), (1, 1)),  # labelled upright, with the stored size
        (1, (32, 24), (1, 1)),  # one size written for every image
        (1, (32, 32), (1, 1)),
        (1, (128, 48), (2, 1)),  # resized in width after labelling
    ],
)
def test_infer_frames_follows_other_images_when_ambiguous(orientation, size, scale, tmp_path):
    files = {}
    for scene in (SCENE, Scene("b", [("cat", 40, 4, 62, 20)])):
        stated = [(name, *np.multiply(box, scale * 2)) for name, *box in scene.objects]
        files[f"{scene.name}.jpg"] = scene.encode_image(orientation=orientation)
        files[f"{scene.name}.xml"] = Scene(scene.name, stated).to_voc(size=size)
    assert get_image_objects(convert_files(tmp_path, files)) == SCENE.objects


def test_convert_dataset_restores_jpeg_end_marker(tmp_path):
    dataset = convert_files(tmp_path, create_flat_voc([SCENE, Scene("b")]) | {"a.jpg": JPEG[:-2]})
    assert {x.file_name: x.encoded for x in read_records(dataset)}["a.jpg"] == JPEG
    assert ("JPEG end marker added", "a.jpg") in read_log_entries(dataset, "repairs")
