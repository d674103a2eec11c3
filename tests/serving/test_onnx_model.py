"""One ONNX export of a trained mask model with context, before and after quantization."""

import dataclasses
import io
import json
import logging.handlers
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import ctx_tf
from ctx_tf.configs.experiments import build_experiment
from ctx_tf.serving.backends import ModelMetadata, load_backend
from ctx_tf.serving.export import onnx_quantization
from ctx_tf.serving.export.exporter import export_model
from ctx_tf.serving.export.metadata import read_metadata, write_metadata
from ctx_tf.serving.export.onnx_model import find_unsupported_setting
from ctx_tf.serving.onnx_backend import import_onnxruntime
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError


@dataclasses.dataclass
class FakeDetector:
    config: object


@pytest.fixture(scope="module")
def onnx_exports(stored_run, tmp_path_factory):
    """An int8 version, the float32 version that it was made from, and the log."""
    directory = tmp_path_factory.mktemp("onnx")
    quantize, handler = (
        onnx_quantization.quantize_convolutions,
        logging.handlers.BufferingHandler(99),
    )

    def copy_and_quantize(path, images):
        shutil.copytree(path.parent, directory / "float32")
        quantize(path, images)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_quantization, "quantize_convolutions", copy_and_quantize)
        patch.setattr(logger, "handlers", [handler])
        level = logger.level
        logger.setLevel(logging.INFO)
        int8_version = ctx_tf.export(
            stored_run / "model",
            directory / "int8",
            format="onnx",
            precision="int8",
            data=stored_run / "records",
        )
        logger.setLevel(level)
    write_metadata(directory / "float32", read_metadata(int8_version))
    return int8_version, directory / "float32", "\n".join(x.getMessage() for x in handler.buffer)


@pytest.fixture(scope="module")
def float_version(onnx_exports):
    return onnx_exports[1]


@pytest.fixture(scope="module")
def session(float_version):
    return import_onnxruntime().InferenceSession(float_version / "model.onnx")


def encode_jpeg(encoded, size):
    file = io.BytesIO()
    Image.open(io.BytesIO(encoded)).resize(size).save(file, "JPEG", quality=95)
    return file.getvalue()


def assert_same_outputs(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        if values.dtype == np.float32:
            np.testing.assert_allclose(actual[key], values, atol=0.01, strict=True)
        else:
            np.testing.assert_array_equal(actual[key], values, strict=True)


def test_export_declares_standard_operators_and_classes(float_version):
    model = onnx.load(float_version / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [opset.domain for opset in model.opset_import] == [""]
    op_types = {node.op_type for node in model.graph.node}
    assert "RoiAlign" in op_types
    assert not op_types & {"Loop", "Scan"}
    assert [x.name for x in model.graph.input] == ["pixels"]
    properties = {x.key: json.loads(x.value) for x in model.metadata_props}
    assert properties["classes"] == ["disc", "square", "triangle", "star"]
    assert (properties["format"], properties["step"]) == ("onnx", 250)


@pytest.mark.parametrize("size", [(192, 128), (131, 207), (701, 933), (1, 1), (500, 3)])
def test_export_matches_saved_model_at_any_size(session, stored_backend, stored_images, size):
    pixels = np.asarray(Image.open(io.BytesIO(stored_images[0])).resize(size))
    names = [output.name for output in session.get_outputs()]
    values = session.run(names, {"pixels": pixels[None]})
    expected = stored_backend.detect_pixels(pixels)
    assert (expected["num_detections"] > 0) == (min(size) > 100)
    assert_same_outputs({k: v[0, ...] for k, v in zip(names, values, strict=True)}, expected)


def test_onnx_backend_matches_saved_model_on_large_jpegs(
    float_version, stored_backend, stored_images
):
    backend = load_backend(float_version / "model.onnx")
    for size in [(192, 128), (1003, 667), (515, 1001)]:
        encoded = encode_jpeg(stored_images[0], size)
        expected = stored_backend.detect_encoded(encoded)
        assert expected["num_detections"] > 0
        assert_same_outputs(backend.detect_encoded(encoded), expected)


def test_predict_on_onnx_export_uses_no_tensorflow_or_telemetry(
    float_version, stored_images, tmp_path
):
    (tmp_path / "image.jpg").write_bytes(stored_images[0])
    script = """
import os, sys, ctx_tf

def check_import(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        assert os.environ.get("ORT_DISABLE_TELEMETRY") == "1"  # Otherwise the import is aborted.

del os.environ["ORT_DISABLE_TELEMETRY"]
sys.addaudithook(check_import)
ctx_tf.predict(sys.argv[1], "image.jpg", "output")
assert not {"tensorflow", "tf2onnx"} & set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", script, float_version],
        cwd=tmp_path,
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        check=True,
    )
    assert json.loads((tmp_path / "output" / "predictions.json").read_bytes())


def test_export_int8_reports_cost_and_keeps_detections(onnx_exports, stored_backend, stored_images):
    version, float_version, log = onnx_exports
    assert "Verified the export" in log
    assert "int8 costs" in log
    assert read_metadata(version).precision == "int8"
    models = [onnx.load(x / "model.onnx") for x in (version, float_version)]
    assert models[0].ByteSize() < models[1].ByteSize()
    assert onnx.TensorProto.INT8 in {x.data_type for x in models[0].graph.initializer}
    actual = load_backend(version).detect_encoded(stored_images[0])
    expected = stored_backend.detect_encoded(stored_images[0])
    confident_rows = np.flatnonzero(expected["detection_scores"] > 0.5)
    assert len(confident_rows) > 1
    for row in confident_rows:
        errors = np.abs(actual["detection_boxes"] - expected["detection_boxes"][row]).max(axis=1)
        assert errors.min() < 1.5
        assert actual["detection_classes"][errors.argmin()] == expected["detection_classes"][row]


def test_export_int8_requires_training_images(stored_run, tmp_path):
    with pytest.raises(UserError, match=r"int8 needs training images.*--data"):
        ctx_tf.export(stored_run / "model", tmp_path, format="onnx", precision="int8")


def test_export_rejects_unknown_option_before_reading_model(tmp_path):
    with pytest.raises(UserError, match="Unknown option int8"):
        ctx_tf.export(tmp_path / "absent", tmp_path, format="onnx", int8=True)


def test_export_rejects_data_without_effect(stored_run, tmp_path):
    with pytest.raises(UserError, match=r"--data has no effect .* saved_model"):
        ctx_tf.export(stored_run / "model", tmp_path, data=stored_run / "records")


def test_load_backend_names_truncated_model(float_version, tmp_path):
    path = shutil.copytree(float_version, tmp_path / "1") / "model.onnx"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"^Cannot load .*model\.onnx: [^\n]+$"):
        load_backend(tmp_path)


@pytest.mark.parametrize("name", ["ctx_fasterrcnn_vgg16", "ctx_fasterrcnn_r101", "ctx_drfcn_r101"])
def test_export_model_rejects_single_level_family_by_name(name, tmp_path):
    model = FakeDetector(build_experiment(name).task.model)
    metadata = ModelMetadata(("a",), (1,), experiment=name)
    with pytest.raises(UserError, match=f"{name} to onnx.*task.model.decoder.type=identity"):
        export_model(model, metadata, tmp_path, "onnx")


def test_find_unsupported_setting_names_deformable_backbone():
    model = FakeDetector(build_experiment("ctx_maskrcnn_r50").task.model)
    assert find_unsupported_setting(model) is None
    model.config.backbone.resnet.deformable = True
    assert "task.model.backbone.resnet.deformable=true" in find_unsupported_setting(model)
