"""The exporter and the SavedModel's signatures, on a fake detector."""

import dataclasses
import io
import json
import resource

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from ctx_tf.images.pixel_format import PixelFormat
from ctx_tf.serving.backends import Backend, ModelMetadata, create_backend, load_backend
from ctx_tf.serving.export import registry, signatures
from ctx_tf.serving.export.exporter import export_model
from ctx_tf.serving.export.metadata import read_metadata
from ctx_tf.serving.export.registry import ExportFormat, register_export_format
from ctx_tf.utils.errors import UserError

METADATA = ModelMetadata(("a", "b"), (1, 2))


@pytest.fixture(scope="module")
def saved_model(exported):
    return tf.saved_model.load(str(exported))


@pytest.fixture
def temporary_registry(monkeypatch):
    registry.get_export_format("saved_model")
    monkeypatch.setattr(registry._FORMATS, "entries", dict(registry._FORMATS.entries))


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def call_signature(saved_model, *encoded):
    signature = saved_model.signatures["serving_default"]
    outputs = signature(image_bytes=tf.constant(encoded, tf.string))
    return {key: value.numpy() for key, value in outputs.items()}


def test_bytes_signature_handles_mixed_batch(saved_model, paint):
    batch = [
        encode_image(paint(96, 128, red=(10, 20, 50, 70), green=(60, 100, 90, 128))),
        encode_image(paint(40, 40)),
        encode_image(paint(256, 192, green=(100, 20, 200, 60))),
    ]
    outputs = call_signature(saved_model, *batch)
    padding = [0, 0, 0, 0]
    assert outputs["detection_boxes"].tolist() == [
        [[10, 20, 50, 70], [60, 100, 90, 128], padding],
        [padding] * 3,
        [[100, 20, 200, 60], padding, padding],
    ]
    assert outputs["num_detections"].tolist() == [2, 0, 1]
    assert outputs["detection_classes"].tolist() == [[1, 2, 0], [0, 0, 0], [2, 0, 0]]
    assert outputs["detection_class_names"][0].tolist() == [b"red", "绿 <b>".encode(), b""]
    np.testing.assert_allclose(outputs["detection_scores"][0], [0.9, 0.2, 0])
    assert outputs["detection_masks"].shape == (3, 3, 4, 4)
    assert len(outputs) == 6
    for index, encoded in enumerate(batch):
        for key, single in call_signature(saved_model, encoded).items():
            np.testing.assert_array_equal(single[0], outputs[key][index])


def test_bytes_signature_handles_empty_batch(saved_model):
    outputs = call_signature(saved_model)
    assert outputs["detection_boxes"].shape == (0, 3, 4)
    assert outputs["detection_masks"].shape == (0, 3, 4, 4)
    assert outputs["num_detections"].shape == (0,)


def test_pixels_signature_matches_bytes_signature(saved_model, paint):
    images = [paint(150, 90, red=(10, 20, 50, 70)), paint(150, 90, green=(70, 5, 140, 30))]
    outputs = saved_model.signatures["serving_pixels"](pixels=tf.constant(np.stack(images)))
    for key, expected in call_signature(saved_model, *map(encode_image, images)).items():
        np.testing.assert_array_equal(outputs[key], expected)


@given(st.integers(150, 1300), st.integers(150, 1300), st.sampled_from([1, 3, 6, 8]))
def test_bytes_signature_returns_upright_boxes(saved_model, paint, height, width, orientation):
    box = height // 5, width // 2, height * 3 // 5, width * 9 // 10
    angle = {1: 0, 3: 180, 6: 90, 8: 270}[orientation]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = paint(height, width, red=box).rotate(angle, expand=True)
    outputs = call_signature(saved_model, encode_image(stored, "JPEG", exif=exif, subsampling=0))
    scale = max(max(height, width) / 128, min(height, width) / 96)
    np.testing.assert_allclose(outputs["detection_boxes"][0, 0], box, atol=1.2 * scale)


def test_bytes_signature_rejects_corrupt_image(saved_model, paint):
    with pytest.raises(tf.errors.InvalidArgumentError, match="not a JPEG"):
        call_signature(saved_model, encode_image(paint(9, 9)), b"text")


def test_bytes_signature_runs_in_session_as_in_tensorflow_serving(exported, paint):
    encoded = encode_image(paint(96, 128, red=(1, 2, 30, 40)))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(exported))
        signature = meta_graph.signature_def["serving_default"]
        feeds = {signature.inputs["image_bytes"].name: [encoded]}
        boxes = session.run(signature.outputs["detection_boxes"].name, feeds)
    assert boxes[0, 0].tolist() == [1, 2, 30, 40]


def test_create_backend_decodes_with_pixel_format(patch_finder, paint):
    image = paint(96, 128, red=(10, 20, 50, 70)).convert("RGBA")
    image.paste((255, 0, 0, 0), (20, 30, 70, 50))  # The lower half of the patch is transparent.
    metadata = dataclasses.replace(METADATA, pixel_format=PixelFormat(alpha="white"))
    backend = create_backend(patch_finder(include_mask=False), metadata)
    for image_format in ("PNG", "TIFF"):  # The graph decodes one, and Pillow the other.
        outputs = backend.detect_encoded(encode_image(image, image_format))
        assert outputs["detection_boxes"][0].tolist() == [10, 20, 30, 70]
        assert outputs["detection_class_names"].tolist() == ["a", "", ""]
        assert "detection_masks" not in outputs


def test_export_model_writes_next_version_with_metadata(patch_finder, tmp_path, monkeypatch):
    monkeypatch.setattr(signatures, "create_signatures", lambda _: {})
    for name in ("9", "10", "notes"):
        (tmp_path / name).mkdir()
    model = patch_finder()
    metadata = ModelMetadata(
        ("a", "b"),
        (1, "x"),
        PixelFormat(12, "gray"),
        score_threshold=0.4,
        input_size=(96, 128),
        experiment="custom",
        step=70,
        precision="float32",
        training_digests="AAAAAAAAAAA=",
    )
    version = export_model(model, metadata, tmp_path, passes=["winograd"])
    assert version == tmp_path / "11"
    assert model.trace_count == 1
    assert json.loads((version / "assets.extra" / "ctx_tf.json").read_bytes()) == {
        "format_version": 1,
        "format": "saved_model",
        "classes": ["a", "b"],
        "category_ids": [1, "x"],
        "pixel_format": {"bit_depth": 12, "alpha": "gray"},
        "score_threshold": 0.4,
        "max_detections": 3,
        "input_size": [96, 128],
        "tile_scale": 0,
        "experiment": "custom",
        "step": 70,
        "precision": "float32",
        "passes": [] if tf.config.list_logical_devices("GPU") else ["winograd"],
        "training_digests": "AAAAAAAAAAA=",
    }
    stored = read_metadata(version)
    assert dataclasses.replace(stored, max_detections=None, passes=None) == metadata
    # Without weight folding, the kernel and its scale are stored separately.
    assert len(tf.saved_model.load(str(version)).weights) == 3


@pytest.mark.parametrize(
    ("precision", "arguments", "message"),
    [
        (None, {"format_name": "tflite"}, "Unknown export format 'tflite'.* saved_model"),
        (None, {"passes": ["folding"]}, r"weight_folding, .*got \['folding'\]"),
        (None, {"format_name": "onnx", "passes": ["winograd"]}, "for the format onnx"),
        ("bfloat16", {"format_name": "onnx"}, "float32, int8 for the format onnx; got bfloat16"),
        ("int8", {}, "for the format saved_model; got int8"),
    ],
)
def test_export_model_rejects_unsupported_request(tmp_path, precision, arguments, message):
    metadata = dataclasses.replace(METADATA, precision=precision)
    with pytest.raises(UserError, match=message):
        export_model(None, metadata, tmp_path, **arguments)


def test_export_model_rejects_version_directory_as_output(exported):
    assert exported.name == "1"
    with pytest.raises(UserError, match="directory for the numbered versions"):
        export_model(None, METADATA, exported)


@pytest.mark.parametrize("size_limit", [10, 2000])
def test_export_model_leaves_nothing_on_full_disk(patch_finder, monkeypatch, tmp_path, size_limit):
    monkeypatch.setattr(signatures, "create_signatures", lambda _: {})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(UserError, match=r"^Cannot export to .*1: File too large\.$"):
            export_model(patch_finder(), METADATA, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("box_error", [0, 8])
def test_register_export_format_verifies_before_publishing(
    patch_finder, paint, tmp_path, temporary_registry, box_error
):
    written = []

    class CustomBackend(Backend):
        def detect_pixels(self, pixels):
            outputs = written[0].detect(tf.constant(pixels), tf.constant(pixels.shape[:2]))
            outputs["detection_boxes"] += box_error
            return {key: value.numpy() for key, value in outputs.items()}

    register_export_format(
        "custom",
        ExportFormat(
            write=lambda inference, _: written.append(inference),
            load=lambda _, metadata: CustomBackend(metadata),
        ),
    )
    if box_error:
        with pytest.raises(UserError, match=r"failed verification.* only 0 of \d+ detections"):
            export_model(patch_finder(), METADATA, tmp_path, "custom")
        assert not list(tmp_path.iterdir())
        return
    export_model(patch_finder(), METADATA, tmp_path, "custom")
    backend = load_backend(tmp_path)
    assert (backend.metadata.format, backend.metadata.passes) == ("custom", ("weight_folding",))
    outputs = backend.detect_encoded(encode_image(paint(96, 128, red=(1, 2, 30, 40))))
    assert outputs["detection_boxes"][0].tolist() == [1, 2, 30, 40]
