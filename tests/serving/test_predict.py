import json
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

import ctx_tf
from ctx_tf.data.scenes import write_scenes
from ctx_tf.images.pixel_format import PixelFormat
from ctx_tf.serving.predict_output import name_drawings
from ctx_tf.serving.predictor import Predictor
from ctx_tf.utils.errors import UserError
from tests.serving.fakes import FixedBackend, run_predict

RED, GREEN = (30, 20, 60, 70), (70, 80, 90, 120)


@pytest.fixture
def save_images(paint, tmp_path):
    """Saves the same image under each name, and returns their directory."""

    def save(*names):
        for name in names:
            path = tmp_path / "images" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            paint(96, 128, RED, GREEN).save(path)
        return tmp_path / "images"

    return save


def read_entries(result):
    return json.loads(result.predictions.read_text())


def list_file_names(result):
    return sorted({entry["file_name"] for entry in read_entries(result)})


def list_drawings(result):
    return sorted(path.relative_to(result.drawn).as_posix() for path in result.drawn.rglob("*.jpg"))


def test_predict_lists_all_detections_and_draws_confident_ones(predictor, save_images, tmp_path):
    result = run_predict(predictor, save_images("a.png") / "a.png", tmp_path / "out")
    assert (result.pictures, result.detections, result.failures) == (1, 2, [])
    red, green = read_entries(result)
    rle = red.pop("segmentation")
    assert red == {
        "file_name": "a.png",
        "category_name": "red",
        "category_id": 7,
        "bbox": [20, 30, 50, 30],
        "score": pytest.approx(0.9),
    }
    assert (green["category_name"], green["category_id"]) == ("绿 <b>", "g")
    assert rle["size"] == [96, 128]
    assert coco_mask.toBbox(rle).tolist() == [20, 30, 25, 30]

    def find_drawn_labels(result):
        with Image.open(result.drawn / "a.png.jpg") as image:
            changed = np.abs(np.asarray(image, int) - 120).max(-1) > 60
        return [changed[box[0] - 10 : box[0] - 4, box[1] : box[3]].any() for box in (RED, GREEN)]

    assert find_drawn_labels(result) == [True, False]
    assert find_drawn_labels(
        run_predict(predictor, save_images(), tmp_path / "out", min_score=0.1)
    ) == [True, True]
    assert (
        len(read_entries(run_predict(predictor, save_images(), tmp_path / "out", min_score=0.5)))
        == 1
    )
    assert read_entries(run_predict(predictor, save_images(), tmp_path / "out", min_score=1)) == []


def test_predict_keeps_similar_names_distinct(predictor, save_images, tmp_path):
    file_names = ["a.JPG", "a.png", "a.png.jpg", "a.tiff", "x/a.png", "y/a.png", "猫 [1].webp"]
    result = run_predict(predictor, save_images(*file_names), tmp_path / "out")
    assert [entry["file_name"] for entry in read_entries(result)[::2]] == file_names
    assert len(list_drawings(result)) == len(file_names)


def test_predict_applies_exif_orientation(predictor, paint, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    paint(96, 128, RED).rotate(270, expand=True).save(tmp_path / "a.jpg", exif=exif)
    paint(96, 128, RED).save(tmp_path / "b.jpg", xmp=b'<x tiff:Orientation="6"/>')
    result = run_predict(predictor, tmp_path, tmp_path / "out")
    for entry, name in zip(read_entries(result), ["a.jpg", "b.jpg"], strict=True):
        np.testing.assert_allclose(entry["bbox"], [20, 30, 50, 30], atol=1)
        with Image.open(result.drawn / name) as image:
            assert image.size == (128, 96)
            assert not image.getexif()


def test_predict_draws_image_wider_than_jpeg_limit(predictor, paint, tmp_path):
    paint(2, 70_000).save(tmp_path / "strip.png")
    assert list_drawings(run_predict(predictor, tmp_path, tmp_path / "out")) == ["strip.png.jpg"]


def test_predict_reports_unreadable_inputs_and_continues(predictor, save_images, tmp_path, capsys):
    directory = save_images("corrupt.jpg", "valid.png", "._metadata.png", ".hidden/a.png")
    (directory / "corrupt.jpg").write_bytes((directory / "corrupt.jpg").read_bytes()[:-300])
    (directory / "dangling.png").symlink_to("absent")
    (directory / "loop").symlink_to(".")
    for name in ("empty.png", "video.mp4", "notes.txt"):
        (directory / name).touch()
    result = run_predict(predictor, directory, tmp_path / "out")
    assert list_file_names(result) == ["valid.png"]
    console_text = capsys.readouterr().out
    invalid_names = ["corrupt.jpg", "dangling.png", "empty.png", "video.mp4"]
    for name, failure in zip(invalid_names, result.failures, strict=True):
        assert name in failure
        assert failure in console_text


@pytest.mark.parametrize("output", [".", "out"])
def test_predict_neither_reads_output_nor_overwrites_input(predictor, save_images, output):
    directory = save_images("a.jpg", "sub/b.jpg")
    before = (directory / "a.jpg").read_bytes()
    for source in (directory, directory, directory / "**/*.jpg", directory / "*", directory / "**"):
        result = run_predict(predictor, source, directory / output)
        assert list_file_names(result) == list_drawings(result) == ["a.jpg", "sub/b.jpg"]
    assert (directory / "a.jpg").read_bytes() == before
    with pytest.raises(UserError, match="another output directory"):
        run_predict(predictor, result.drawn, directory / output)


def test_predict_rejects_foreign_drawn_directory(predictor, save_images):
    directory = save_images("a.jpg", "drawn/a.jpg")
    with pytest.raises(UserError, match="another output directory"):
        run_predict(predictor, directory / "a.jpg", directory)


def test_predict_rejects_foreign_predictions_before_running(save_images, tmp_path):
    backend, path = FixedBackend(), tmp_path / "predictions.json"
    path.write_text('[{"file_name": "mine.jpg"}]')
    with pytest.raises(UserError, match=r"predictions\.json would be overwritten"):
        run_predict(Predictor(backend), save_images("a.png"), tmp_path)
    assert path.read_text() == '[{"file_name": "mine.jpg"}]'
    assert not backend.received_pixels


@pytest.mark.parametrize("has_manifest", [True, False])  # 0.4.0 wrote none.
def test_predict_removes_stale_drawings_and_keeps_foreign_files(
    predictor, save_images, tmp_path, has_manifest
):
    directory, output = save_images("old/a.jpg", "b.jpg"), tmp_path / "out"
    run_predict(predictor, directory, output)
    if not has_manifest:
        (output / ".ctx-tf-predict.json").unlink()
    (output / "drawn/mine.jpg").write_text("mine")
    result = run_predict(predictor, directory / "b.jpg", output)
    assert list_drawings(result) == ["b.jpg", "mine.jpg"]
    assert list_file_names(result) == ["b.jpg"]
    with pytest.raises(UserError, match=r"mine\.jpg would be overwritten"):
        run_predict(predictor, save_images("mine.jpg"), output)
    assert (output / "drawn/mine.jpg").read_text() == "mine"


def test_predict_keeps_previous_output_when_interrupted(predictor, save_images, tmp_path):
    class InterruptedBackend(FixedBackend):
        def detect_pixels(self, pixels):
            if self.received_pixels:
                raise KeyboardInterrupt
            return super().detect_pixels(pixels)

    def read_output():
        return {x: x.is_file() and x.read_bytes() for x in (tmp_path / "out").rglob("*")}

    run_predict(predictor, save_images("a.jpg", "b.jpg"), tmp_path / "out")
    expected = read_output()
    with pytest.raises(KeyboardInterrupt):
        run_predict(Predictor(InterruptedBackend()), save_images(), tmp_path / "out", labels="voc")
    assert read_output() == expected


@pytest.mark.parametrize(("last_score", "expected"), [(0.8, ["a.png", "b.png"]), (0.1, [])])
def test_predict_reports_reached_limit(save_images, tmp_path, capsys, last_score, expected):
    predictor = Predictor(FixedBackend([0.9, last_score]))
    result = run_predict(predictor, save_images("a.png", "b.png"), tmp_path / "out")
    assert result.reached_limit == expected
    console_text = capsys.readouterr().out
    assert ("a.png and 1 more reached the limit of 2" in console_text) == bool(expected)
    assert ("detection_generator.max_num_detections" in console_text) == bool(expected)


def test_predict_escapes_terminal_codes_in_names(save_images, tmp_path, capsys):
    directory = save_images("\x1b[2Jvalid.png")
    (directory / "\x1b]0;title\x07.png").touch()
    result = run_predict(Predictor(FixedBackend()), directory, tmp_path / "\x1b[31mout")
    console_text = capsys.readouterr().out
    assert r"\x1b]0;title\x07.png" in console_text
    assert r"\x1b[2Jvalid.png" in console_text
    assert "\x1b" not in console_text + result.failures[0]
    assert list_file_names(result) == ["\x1b[2Jvalid.png"]


def test_predict_draws_in_pixel_format_of_model(tmp_path):
    Image.fromarray(np.full((80, 80), 4095, np.uint16)).save(tmp_path / "a.png")
    predictor = Predictor(FixedBackend(pixel_format=PixelFormat(12)))
    with Image.open(run_predict(predictor, tmp_path, tmp_path).drawn / "a.png.jpg") as drawing:
        assert drawing.getpixel((79, 79)) == (255, 255, 255)


def test_name_drawings_stays_inside_output(tmp_path):
    (tmp_path / "drawn").mkdir()
    file_names = ["a-2.jpg", "../../a.jpg", "/a.jpg", "..\\A.jpg", "C:\\a.jpg", "", "猫" * 100]
    for name in name_drawings(file_names, ".jpg"):
        path = tmp_path / name.lower()
        path.touch(exist_ok=False)
        assert path.resolve().parent == tmp_path / "drawn"


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent", {}, "does not exist"),
        ("*.gif", {}, "no image or video"),
        (".", {"split": "val"}, "not a converted dataset"),
        (".", {"min_score": 50}, r"min_score must be in \[0, 1\]"),
        (".", {"labels": "csv"}, "labels must be one of coco, yolo, voc, labelme"),
    ],
)
def test_predict_rejects_invalid_arguments_before_loading_model(
    save_images, tmp_path, source, options, message
):
    with pytest.raises(UserError, match=message):
        ctx_tf.predict("no model", save_images("a.png") / source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_predict_rejects_file_as_output(predictor, save_images):
    directory = save_images("a.png")
    with pytest.raises(UserError, match=r"a\.png is a file"):
        run_predict(predictor, directory, directory / "a.png")


def test_predict_reads_dataset_split(predictor, tmp_path):
    write_scenes(tmp_path / "raw", {"train": 2, "val": 12})
    dataset = ctx_tf.convert(tmp_path / "raw", tmp_path / "data")
    result = run_predict(predictor, dataset.path, tmp_path / "out")
    assert result.pictures == len(list_drawings(result)) == 12
    source = json.loads(next((tmp_path / "raw").rglob("*val*.json")).read_text())
    ids = {image["file_name"]: image["id"] for image in source["images"]}
    assert read_entries(result)
    for entry in read_entries(result):
        assert entry["image_id"] == ids[entry["file_name"]]
    assert run_predict(predictor, dataset.path, tmp_path / "out", split="train").pictures == 2
    with pytest.raises(UserError, match="no test split"):
        run_predict(predictor, dataset.path, tmp_path / "out", split="test")


def write_clip(path, images, timestamps, rotation=0, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("png", 10)
        encoder = stream.codec_context
        encoder.pix_fmt, (encoder.width, encoder.height) = "rgb24", images[0].size
        stream.set_display_rotation(rotation)
        for image, timestamp in zip(images, timestamps, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = timestamp, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize("rotation", [0, -90])
def test_predict_keeps_video_order_timing_and_rotation(predictor, paint, tmp_path, rotation):
    timestamps = [0, 1, 2, 3, 4, 5, 6, 9, 10]
    upright = [paint(95, 128, (30, 10 * i, 60, 10 * i + 30)) for i in range(len(timestamps))]
    stored = [image.rotate(-rotation, expand=True) for image in upright]
    write_clip(tmp_path / "clip.MOV", stored, timestamps, rotation)
    result = run_predict(predictor, tmp_path / "clip.MOV", tmp_path / "out")
    assert [(entry["frame"], entry["bbox"]) for entry in read_entries(result)] == [
        (i, [10 * i, 30, 30, 30]) for i in range(len(timestamps))
    ]
    with av.open(str(result.drawn / "clip.MOV.mp4")) as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(np.divide(timestamps, 10))
    assert (frames[0].width, frames[0].height) == (128, 96)


def test_predict_reports_video_without_decoder_and_continues(paint, tmp_path):
    path = tmp_path / "a.mov"
    for clip_path in (path, tmp_path / "b.mov"):
        write_clip(clip_path, [paint(96, 128)], [0])
    unknown_codec = path.read_bytes().replace(b"png ", b"zzzq").replace(b"\x89PNG", bytes(4))
    path.write_bytes(unknown_codec)
    result = run_predict(Predictor(FixedBackend()), tmp_path, tmp_path / "out")
    assert result.failures == [f"Cannot read {path}: FFmpeg has no decoder for its video codec."]
    assert list_file_names(result) == ["b.mov"]


def test_predict_draws_video_wider_than_encoder_limit(paint, tmp_path):
    write_clip(tmp_path / "a.mov", [paint(8, 32_768)], [0])
    result = run_predict(Predictor(FixedBackend()), tmp_path / "a.mov", tmp_path / "out")
    with av.open(str(result.drawn / "a.mov.mp4")) as container:
        assert [(x.width, x.height) for x in container.decode(video=0)] == [(16_384, 4)]


def test_predict_reports_truncated_video_and_keeps_first_frames(predictor, paint, tmp_path):
    path = tmp_path / "clip.mov"
    write_clip(path, [paint(96, 128, RED)] * 20, range(20), movflags="faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    result = run_predict(predictor, path, tmp_path / "out")
    assert 0 < result.pictures < 20
    assert "clip.mov" in result.failures[0]
