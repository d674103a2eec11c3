import io
import json
import pickle
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

import ctx_tf
from ctx_tf.api import prediction as prediction_api
from ctx_tf.images.pixel_format import PixelFormat
from ctx_tf.serving.backends import ModelMetadata
from ctx_tf.serving.export.metadata import write_metadata
from ctx_tf.serving.predictor import Predictor
from ctx_tf.utils.errors import UserError
from tests.serving.fakes import FixedBackend

RED, GREEN = (10, 20, 50, 70), (60, 80, 90, 120)
BLANK = np.zeros((40, 60, 3), np.uint8)


@pytest.fixture
def prediction(predictor, paint):
    return predictor(paint(96, 128, RED, GREEN))


def test_predictor_accepts_every_image_type(predictor, paint, tmp_path):
    image = paint(96, 128, red=RED)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = image.rotate(90, expand=True)
    rotated.save(tmp_path / "rotated.png", exif=exif)
    rotated.save(tmp_path / "rotated.tiff", exif=exif)
    rotated.save(tmp_path / "rotated.webp", exif=exif, lossless=True)
    image.convert("P").save(tmp_path / "palette.bmp")
    image.save(
        tmp_path / "animated.webp", lossless=True, save_all=True, append_images=[paint(96, 128)]
    )
    plain, chunk = io.BytesIO(), b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    rotated.save(plain, "PNG")
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    exif_after_pixels = plain.getvalue()[:-12] + chunk + plain.getvalue()[-12:]
    paths = sorted(tmp_path.iterdir())
    with Image.open(tmp_path / "rotated.png") as opened:
        images = [*paths, str(paths[0]), exif_after_pixels, image, opened]
        images += [np.asarray(image), np.asarray(image.convert("RGBA"))]
        predictions = predictor(images)
    assert len(predictions) == len(images)
    for prediction in predictions:
        assert prediction.boxes.tolist() == [list(RED)]
        assert prediction.labels.tolist() == [1]
        assert prediction.masks.shape == (1, 4, 4)
        assert prediction.image_size == prediction.draw().size[::-1] == (96, 128)


def test_predictor_returns_empty_prediction(predictor):
    prediction = predictor(np.zeros((1, 300), np.uint8))
    assert len(prediction) == 0
    assert prediction.boxes.shape == prediction.xyxy.shape == (0, 4)
    assert prediction.paste_masks().shape == (0, 1, 300)
    assert prediction.to_json() == "[]"
    assert len(prediction.to_supervision()) == 0


def test_predictor_applies_pixel_format():
    backend = FixedBackend(pixel_format=PixelFormat(12, "white"))
    transparent, twelve_bit = np.zeros((4, 4, 4), np.uint8), np.full((4, 4), 4095, np.uint16)
    Predictor(backend)([transparent, Image.fromarray(transparent), Image.fromarray(twelve_bit)])
    assert np.array_equal(backend.received_pixels, np.full((3, 4, 4, 3), 255))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((5, 5, 3)), "not float64"),
        (np.zeros((3, 5, 5), np.uint8), r"shape \[3, 5, 5\]"),
        (np.zeros((0, 5, 3), np.uint8), r"shape \[0, 5, 3\]"),
        (b"text", "not an image"),
        (b"P5 20000 20000 255 ", "more pixels than the limit"),
        ("absent.jpg", "absent.jpg: No such file"),
        (None, "the image: it must be a path.* got NoneType"),  # From a failed `cv2.imread`.
        ([BLANK, None], r"images\[1\]: it must be a path"),
        ([BLANK, b"text"], r"images\[1\]: not an image"),
        ([BLANK, BLANK / 255], r"images\[1\]: pixels must be uint8"),
        ([[BLANK]], "got list"),
    ],
)
def test_predictor_rejects_invalid_images(predictor, image, message):
    with pytest.raises(UserError, match=message):
        predictor(image)


def test_predictor_applies_min_score():
    backend = FixedBackend([0.9, 0.5, 0.1])
    assert len(Predictor(backend)(BLANK)) == 3
    assert len(Predictor(backend, min_score=0.5)(BLANK)) == 2
    assert len(Predictor(backend, min_score=0.5)([BLANK], min_score=0)[0]) == 3
    with pytest.raises(UserError, match=r"min_score must be in \[0, 1\]; got 50"):
        Predictor(backend)(BLANK, min_score=50)


@pytest.mark.parametrize(
    ("last_score", "min_score", "expected"),
    [(0.4, None, True), (0.1, None, False), (0.1, 0.05, True), (0.4, 0.5, False)],
)
def test_predictor_reports_reached_limit_once(capsys, last_score, min_score, expected):
    predictions = Predictor(FixedBackend([0.9, last_score]), min_score)([BLANK, BLANK])
    assert [prediction.reached_limit for prediction in predictions] == [expected] * 2
    assert capsys.readouterr().out.count("max_num_detections") == expected


def test_prediction_supports_indexing_and_filtering(prediction):
    assert len(prediction) == 2
    assert prediction.class_names.tolist() == ["red", "绿 <b>"]
    assert [item.labels.tolist() for item in prediction] == [[1], [2]]
    for index in (1, -1, slice(1, None), [1], prediction.scores < 0.5, [False, True]):
        selected = prediction[index]
        assert selected.xyxy.tolist() == [[80, 60, 120, 90]]
        assert selected.masks.shape == (1, 4, 4)
    assert len(prediction[[]]) == len(prediction[prediction.class_names == "dog"]) == 0
    with pytest.raises(IndexError):
        prediction[2]


def test_prediction_converts_to_masks_json_and_supervision(prediction):
    expected_mask = np.zeros((96, 128), bool)
    expected_mask[10:50, 20:45] = True
    assert np.array_equal(prediction.paste_masks()[0], expected_mask)
    assert [entry["bbox"] for entry in json.loads(prediction.to_json())] == [
        [20, 10, 50, 40],
        [80, 60, 40, 30],
    ]
    converted = pickle.loads(pickle.dumps(prediction)).to_supervision()
    assert converted.box_area.tolist() == [2000, 1200]
    assert converted.xyxy[0].tolist() == [20, 10, 70, 50]
    assert converted.class_id.tolist() == [0, 1]
    assert converted["class_name"].tolist() == ["red", "绿 <b>"]
    assert converted.confidence == pytest.approx([0.9, 0.2])
    assert np.array_equal(converted.mask[0], expected_mask)


@pytest.mark.parametrize(
    ("score_threshold", "min_score", "is_drawn"),
    [(None, None, True), (0.6, None, False), (0.6, 0.4, True)],
)
def test_prediction_draws_at_model_threshold(score_threshold, min_score, is_drawn):
    prediction = Predictor(FixedBackend([0.5], score_threshold=score_threshold))(BLANK)
    drawing = prediction.draw(min_score)
    assert np.asarray(drawing).any() == is_drawn
    assert drawing._repr_png_()
    assert not BLANK.any()


def test_load_predictor_prefers_checkpoints_to_export(
    exported, patch_finder, paint, tmp_path, monkeypatch, capsys
):
    shutil.copytree(exported, tmp_path / "1")
    (tmp_path / "ckpt-20.index").touch()
    model = patch_finder(include_mask=False)
    model.scores.assign([0.7, 0.2])
    metadata = ModelMetadata(("red", "green"), (1, 2))
    monkeypatch.setattr(prediction_api, "load_model_with_metadata", lambda *_: (model, metadata))
    image = paint(333, 201, red=RED, green=(100, 100, 301, 201))
    latest = ctx_tf.load_predictor(tmp_path)(image)
    assert latest.scores == pytest.approx([0.7, 0.2])
    assert latest.masks is latest.paste_masks() is None

    stale = ctx_tf.load_predictor(tmp_path / "1", min_score=0.1)(image)
    assert stale.scores == pytest.approx([0.9, 0.2])
    np.testing.assert_array_equal(stale.boxes, latest.boxes)
    assert f"Using the export {tmp_path / '1'}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0.5}, "Unknown option threshold"),
        ({"precision": "float16"}, "Cannot set precision: .* is an export"),
        ({"checkpoint": "best"}, "Cannot set checkpoint: .* is an export"),
    ],
)
def test_load_predictor_rejects_options_for_export(exported, options, message):
    with pytest.raises(UserError, match=message):
        ctx_tf.load_predictor(exported, **options)


def test_load_predictor_names_missing_extra(tmp_path, monkeypatch):
    write_metadata(tmp_path, ModelMetadata(("a",), (1,), format="onnx"))
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(UserError, match=r"onnx is missing.* pip install '\.\[onnx\]'$"):
        ctx_tf.load_predictor(tmp_path)


def test_load_accepts_brackets_in_path(exported, paint, tmp_path):
    predictor = Predictor.load(shutil.copytree(exported, tmp_path / "run [1]"))
    assert (predictor.classes, predictor.category_ids) == (("red", "绿 <b>"), (7, "g"))
    assert predictor(paint(96, 128, red=RED)).boxes.tolist() == [list(RED)]


def test_load_selects_newest_version_and_rejects_newer_format(exported, tmp_path):
    (tmp_path / "1").mkdir()
    with pytest.raises(UserError, match="no exported model"):
        Predictor.load(tmp_path)
    for name in ("9", "10"):
        shutil.copytree(exported, tmp_path / name)
    (tmp_path / "10/assets.extra/ctx_tf.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match=r"10.assets.* newer ctx-tf"):
        Predictor.load(tmp_path)


@pytest.mark.parametrize("pattern", ["saved_model.pb", "*.index", "*.data-*", "*.json"])
def test_load_reports_truncated_export_in_one_line(exported, tmp_path, pattern):
    path = next(shutil.copytree(exported, tmp_path / "1").rglob(pattern))
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(UserError) as error:
        Predictor.load(tmp_path)
    assert str(tmp_path) in str(error.value)
    assert "\n" not in str(error.value)


def test_predict_command_on_export_imports_no_keras_or_model_garden(exported, paint, tmp_path):
    paint(96, 128, red=RED).save(tmp_path / "a.png")
    script = """
import sys
from ctx_tf.cli.main import main
main(sys.argv[1:])
assert not [name for name in sys.modules if name.split(".")[0] in ("official", "keras", "tf_keras")]
import scipy.sparse  # It is hidden only while TensorFlow is imported.
"""
    flags = [f"--model_dir={exported}", f"--input={tmp_path}", f"--output={tmp_path}"]
    subprocess.run([sys.executable, "-c", script, "--mode=predict", *flags], check=True)
    assert len(json.loads((tmp_path / "predictions.json").read_text())) == 1
