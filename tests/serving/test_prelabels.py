import dataclasses
import io
import json

import av
import numpy as np
import pytest
import supervision
from PIL import ExifTags, Image
from pycocotools.coco import COCO

import ctx_tf
from ctx_tf.data.records import read_split
from ctx_tf.serving.predictor import Predictor
from ctx_tf.structures.mask_codec import rle_to_array
from ctx_tf.utils.errors import UserError
from tests.serving.fakes import FixedBackend, run_predict

FORMATS = ["coco", "yolo", "voc", "labelme"]
# Each image has its own width, which identifies it after renaming.
RED_BOXES = {
    "x/a.png": (10, 20, 50, 70),
    "y/a.png": (0, 0, 30, 40),
    "y/a.bmp": (60, 90, 96, 122),
    "rotated.jpg": (32, 16, 64, 80),
    "test <&> 猫.png": (5, 6, 47, 98),
    "train.png": None,
}
WIDTHS = {name: 120 + index for index, name in enumerate(RED_BOXES)}


@pytest.fixture(scope="module")
def images(paint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name, box in RED_BOXES.items():
        (directory / name).parent.mkdir(exist_ok=True)
        image = paint(96, WIDTHS[name], box, green=(70, 5, 90, 30))
        if name == "rotated.jpg":
            image.rotate(90, expand=True).save(directory / name, exif=exif, quality=100)
        else:
            image.save(directory / name)
    return directory


def read_records(source, output_directory):
    return list(read_split(ctx_tf.convert(source, output_directory), "all"))


def load_with_supervision(label_format, root):
    loader, arguments = {
        "coco": ("from_coco", ["images/default", "annotations/instances_default.json"]),
        "yolo": ("from_yolo", ["images", "labels", "data.yaml"]),
        "voc": ("from_pascal_voc", ["JPEGImages", "Annotations"]),
        "labelme": ("from_labelme", [".", "."]),
    }[label_format]
    options = {"mask_rasterizer": "supervision"} if label_format == "coco" else {}
    paths = [str(root / argument) for argument in arguments]
    return getattr(supervision.DetectionDataset, loader)(*paths, **options)


@pytest.mark.parametrize("label_format", FORMATS)
def test_labels_round_trip_through_convert_and_supervision(
    predictor, images, tmp_path, label_format
):
    result = run_predict(predictor, images, tmp_path / "out", labels=label_format)
    # The green patch scores 0.2, below the default threshold.
    expected = {WIDTHS[name]: predictor(images / name, min_score=0.3) for name in RED_BOXES}
    assert [len(prediction) for prediction in expected.values()] == [1, 1, 1, 1, 1, 0]

    def check_mask(mask, prediction):
        expected_mask = prediction.paste_masks()[0]
        assert (mask & expected_mask).sum() / (mask | expected_mask).sum() > 0.85

    for index, source in enumerate([result.labels, tmp_path / "out"]):
        records = read_records(source, tmp_path / f"records{index}")
        assert sorted((x.height, x.width) for x in records) == [(96, x) for x in WIDTHS.values()]
        for record in records:
            np.testing.assert_allclose(record.boxes, expected[record.width].boxes, atol=0.51)
            if len(record.boxes):
                check_mask(rle_to_array(record.masks[0]), expected[record.width])
                ymin, xmin, ymax, xmax = record.boxes[0].astype(int)
                center = ((xmin + xmax) // 2, (ymin + ymax) // 2)
                assert Image.open(io.BytesIO(record.encoded)).getpixel(center)[0] > 240

    dataset = load_with_supervision(label_format, result.labels)
    assert len(dataset) == len(RED_BOXES)
    for _, pixels, detections in dataset:
        prediction = expected[pixels.shape[1]]
        np.testing.assert_allclose(detections.xyxy, prediction.xyxy, atol=0.51)
        if len(prediction):
            assert dataset.classes[detections.class_id[0]] == "red"
            check_mask(detections.mask[0], prediction)


@pytest.mark.parametrize("mask", [None, np.zeros((4, 4))], ids=["no mask", "empty mask"])
@pytest.mark.parametrize("label_format", FORMATS)
def test_labels_keep_fractional_boxes_without_polygons(images, tmp_path, label_format, mask):
    box = (10.3, 0.4, 95.8, 50.6)
    predictor = Predictor(FixedBackend([0.9, 0.5], box, mask, score_threshold=0.6))
    result = run_predict(predictor, images / "y", tmp_path / "out", labels=label_format)
    records = read_records(result.labels, tmp_path / "records")
    np.testing.assert_allclose([record.boxes for record in records], [[box]] * 2, atol=0.5)
    for _, _, detections in load_with_supervision(label_format, result.labels):
        np.testing.assert_allclose(detections.xyxy[:, [1, 0, 3, 2]], [box], atol=0.5)


def test_coco_labels_load_in_pycocotools(predictor, images, tmp_path):
    result = run_predict(predictor, images, tmp_path, labels="coco", min_score=0.1)
    coco = COCO(result.labels / "annotations/instances_default.json")
    assert {key: value["name"] for key, value in coco.cats.items()} == {1: "red", 2: "绿 <b>"}
    assert len(coco.anns) == result.detections == 11
    for annotation in coco.anns.values():
        assert "score" not in annotation
        assert annotation["area"] == pytest.approx(coco.annToMask(annotation).sum(), rel=0.06)
    names = {image["file_name"] for image in coco.imgs.values()}
    assert {"x_a.png", "y_a.png", "y_a-2.png", "rotated.jpg", "train.png"} < names
    copy = result.labels / "images/default/x_a.png"
    assert copy.read_bytes() == (images / "x/a.png").read_bytes()


@pytest.mark.parametrize(
    ("category_ids", "expected_ids"), [((7, 3), [7, 3]), ((0, 1), [1, 2]), ((1, 1), [1, 2])]
)
def test_coco_labels_have_distinct_positive_ids(images, tmp_path, category_ids, expected_ids):
    backend = FixedBackend()
    backend.metadata = dataclasses.replace(
        backend.metadata, classes=("cat", "dog"), category_ids=category_ids
    )
    result = run_predict(Predictor(backend), images / "x", tmp_path, labels="coco")
    coco = COCO(result.labels / "annotations/instances_default.json")
    assert list(coco.cats) == expected_ids
    assert coco.cats[coco.anns[1]["category_id"]]["name"] == "cat"


def test_predict_never_overwrites_or_rereads_labels(predictor, paint, tmp_path):
    paint(96, 128, (10, 20, 50, 70)).save(tmp_path / "a.png")
    result = run_predict(predictor, tmp_path, tmp_path / "out", labels="labelme")
    (result.labels / "a.json").write_text("corrected")
    with pytest.raises(UserError, match="labels are never overwritten"):
        run_predict(predictor, tmp_path, tmp_path / "out", labels="coco")
    for source in (tmp_path, tmp_path / "**/*.png"):
        assert run_predict(predictor, source, tmp_path / "out").pictures == 1
    assert (result.labels / "a.json").read_text() == "corrected"
    assert run_predict(predictor, result.labels, tmp_path / "other").pictures == 1


def test_predict_labels_video_frames(predictor, paint, tmp_path):
    with av.open(str(tmp_path / "clip.mov"), "w") as container:
        stream = container.add_stream("png", 10, width=128, height=96, pix_fmt="rgb24")
        for left in (10, 40):
            frame = av.VideoFrame.from_image(paint(96, 128, (10, left, 50, left + 30)))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    result = run_predict(predictor, tmp_path / "clip.mov", tmp_path / "out", labels="coco")
    document = json.loads((result.labels / "annotations/instances_default.json").read_text())
    assert [x["file_name"] for x in document["images"]] == ["clip_000000.jpg", "clip_000001.jpg"]
    assert [x["bbox"][0] for x in document["annotations"]] == [10, 40]
