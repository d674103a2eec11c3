"""SavedModels of a real detector: one that release 0.4.0 wrote, and a new one of the same model."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import ctx_tf
from ctx_tf.serving.backends import ModelMetadata

# Runs an export with TensorFlow alone, and then one convolution that oneDNN runs slowly.
BARE_SCRIPT = """
import sys, numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
outputs = model.signatures["serving_default"](image_bytes=tf.io.read_file(sys.argv[2])[None])
np.savez(sys.argv[3], **{k: v[0] for k, v in outputs.items() if v.dtype != tf.string})
print("CONTROL", flush=True)
tf.nn.conv2d(tf.ones([1, 5, 5, 16]), tf.Variable(tf.ones([3, 3, 16, 16])), 1, "SAME")
"""


@pytest.fixture(scope="module")
def new_export(stored_run, tmp_path_factory):
    return ctx_tf.export(stored_run / "model", tmp_path_factory.mktemp("new_export"))


@pytest.fixture(scope="module")
def bare_run(new_export, stored_images, tmp_path_factory):
    """The outputs and oneDNN's log of `BARE_SCRIPT`, with oneDNN on and limited to AVX2."""
    directory = tmp_path_factory.mktemp("bare_run")
    (directory / "image").write_bytes(stored_images[0])
    variables = {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_MAX_CPU_ISA": "AVX2", "ONEDNN_VERBOSE": "1"}
    process = subprocess.run(
        [sys.executable, "-c", BARE_SCRIPT, new_export, "image", "outputs.npz"],
        cwd=directory,
        env=os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return dict(np.load(directory / "outputs.npz")), process.stdout


def assert_stored_detections(outputs, stored_export):
    expected = dict(np.load(stored_export / "detections.npz"))
    expected["classes"] = expected.pop("labels")
    count = outputs["num_detections"]
    assert count == len(expected["boxes"]) > 0
    for name, values in expected.items():
        np.testing.assert_allclose(outputs[f"detection_{name}"][:count], values, atol=1e-3)


def test_load_backend_opens_stored_export(stored_backend, stored_export, stored_images):
    classes = ("disc", "square", "triangle", "star")
    assert stored_backend.metadata == ModelMetadata(classes, (1, 2, 3, 4), max_detections=100)
    assert_stored_detections(stored_backend.detect_encoded(stored_images[0]), stored_export)


def test_export_runs_without_ctx_tf_and_matches_stored_export(bare_run, stored_export):
    assert_stored_detections(bare_run[0], stored_export)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs oneDNN for x86")
def test_export_avoids_reference_convolutions(bare_run):
    export_log, control_log = bare_run[1].split("CONTROL")
    assert "convolution,ref" in control_log
    assert "convolution,ref" not in export_log


def test_export_holds_only_stock_operations_without_xla(new_export):
    saved_model = SavedModel.FromString((new_export / "saved_model.pb").read_bytes())
    (graph_def,) = (meta_graph.graph_def for meta_graph in saved_model.meta_graphs)
    functions = graph_def.library.function
    nodes = [*graph_def.node, *(node for function in functions for node in function.node_def)]
    op_types = {node.op for node in nodes}
    assert {"DecodeJpeg", "Conv", "CropAndResize", "NonMaxSuppressionV3"} <= op_types
    assert op_types <= set(dir(tf.raw_ops))
    assert not [op_type for op_type in op_types if "PyFunc" in op_type or "Xla" in op_type]
    assert not any("_XlaMustCompile" in x.attr for x in (*nodes, *functions))
