"""A model with tiling gives the same detections through every path."""

import io
import json
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

import ctx_tf
from ctx_tf.configs import schema
from ctx_tf.ops.preprocessing import Preprocessor
from ctx_tf.serving.backends import ModelMetadata, load_backend
from ctx_tf.serving.export.exporter import export_model
from ctx_tf.serving.export.onnx_converter import iterate_nodes
from ctx_tf.serving.export.onnx_quantization import quantize_convolutions
from ctx_tf.serving.export.verification import count_matches


@pytest.mark.parametrize("format_name", ["saved_model", "onnx"])
def test_export_with_tiling_finds_tiny_and_large_objects(
    format_name, patch_finder, paint, tmp_path
):
    model = patch_finder()
    model.preprocessor = Preprocessor([96, 128], tile_scale=0.5)
    model.config = schema.Detector(
        detection_generator={"max_num_detections": 3}, mask_roi_aligner={"crop_size": 2}
    )
    metadata = ModelMetadata(("red", "green"), (1, 2), input_size=(96, 128))
    backend = load_backend(export_model(model, metadata, tmp_path, format_name))
    tiny_box, large_box = [1500, 2204, 1508, 2212], [200, 300, 1100, 1500]
    file = io.BytesIO()
    paint(1920, 2560, red=tiny_box, green=large_box).save(file, "JPEG", quality=95, subsampling=0)
    outputs = backend.detect_encoded(file.getvalue())
    assert outputs["detection_class_names"].tolist() == ["red", "green", ""]
    np.testing.assert_allclose(outputs["detection_boxes"][0], tiny_box, atol=0.01)
    np.testing.assert_allclose(outputs["detection_boxes"][1], large_box, atol=20)
    assert outputs["detection_masks"][:, 0].tolist() == [[1, 1, 0, 0]] * 2 + [[0] * 4]
    assert backend.detect_pixels(np.asarray(paint(1, 1)))["num_detections"] == 0


@pytest.mark.slow
def test_eval_predict_and_onnx_agree_with_tiling(stored_run, stored_images, tmp_path):
    model, records = stored_run / "model", stored_run / "records"
    options = {"params_override": "task.model.tiling.scale=1.0", "image_size": 112}
    version = ctx_tf.export(model, tmp_path / "export", format="onnx", data=records, **options)
    metrics = ctx_tf.evaluate(model, data=records, split="train", output=tmp_path / "a", **options)
    onnx_metrics = ctx_tf.evaluate(version, data=records, split="train", output=tmp_path / "b")
    assert metrics["AP"] > 0.5
    assert metrics["proposal_recall"]["50"]["0.5"] > 0.9
    assert onnx_metrics["AP"] == pytest.approx(metrics["AP"], abs=1e-3)
    results = [json.loads((tmp_path / x / "coco_results.json").read_bytes()) for x in "ab"]
    for expected, actual in zip(*results, strict=True):
        assert actual["bbox"] == pytest.approx(expected["bbox"], abs=0.05)
        assert actual["segmentation"] == expected["segmentation"]

    graph = onnx.load(version / "model.onnx").graph
    (loop,) = (node for node in iterate_nodes(graph) if node.op_type == "Loop")
    state_types = {x.type.tensor_type.elem_type for x in loop.attribute[0].g.input}
    assert onnx.TensorProto.UINT8 not in state_types  # Each iteration would copy the pixels.
    backend = ctx_tf.load_predictor(model, **options).backend
    expected = backend.detect_encoded(stored_images[0])
    actual = load_backend(version).detect_encoded(stored_images[0])
    assert count_matches(expected, actual, 50) == expected["num_detections"] > 1

    int8_version = shutil.copytree(version, tmp_path / "int8")
    images = [np.asarray(Image.open(io.BytesIO(encoded))) for encoded in stored_images]
    quantize_convolutions(int8_version / "model.onnx", images)
    graph = onnx.load(int8_version / "model.onnx").graph
    assert "QuantizeLinear" in {node.op_type for node in iterate_nodes(graph)}
    int8_metrics = ctx_tf.evaluate(int8_version, data=records, split="train", output=tmp_path / "c")
    assert int8_metrics["AP"] == pytest.approx(metrics["AP"], abs=0.05)
