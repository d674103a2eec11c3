import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.ops import winograd
from ctx_tf.serving.export.passes import convolutions
from ctx_tf.serving.export.passes.convolutions import apply_winograd, bypass_onednn
from ctx_tf.serving.export.passes.weight_folding import detach_function

convolve_by_winograd = tf.function(
    winograd.convolve,
    input_signature=[tf.TensorSpec([None, None, None, 3]), tf.TensorSpec([3, 3, 3, 2])],
    autograph=False,
)


def convolve_in_numpy(features, kernel):
    _, height, width, _ = features.shape
    padded = np.pad(features.astype(np.float64), [[0, 0], [1, 1], [1, 1], [0, 0]])
    return sum(
        padded[:, row : row + height, column : column + width] @ kernel[row, column]
        for row, column in itertools.product(range(3), repeat=2)
    )


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rewrite_function(apply_pass, function, channels, typical_side):
    """Returns a module whose `run` is the rewritten function, and that function's op types."""
    spec = tf.TensorSpec([1, None, None, channels])
    detached, weights = detach_function(
        lambda features: {"features": function(features)},
        [spec],
        lambda graph_def, input_names: apply_pass(
            graph_def, {input_names[0]: [1, typical_side, typical_side, channels]}
        ),
    )
    module = tf.Module()
    module.weights, module.run = weights, tf.function(detached, [spec], autograph=False)
    return module, [op.type for op in module.run.get_concrete_function().graph.get_operations()]


@given(st.integers(0, 3), st.integers(1, 17), st.integers(1, 17), st.integers(0, 1000))
def test_winograd_convolve_matches_numpy(batch_size, height, width, seed):
    features = sample_normal(seed, batch_size, height, width, 3)
    kernel = sample_normal(seed + 1, 3, 3, 3, 2) / 5
    result = convolve_by_winograd(features, kernel).numpy()
    assert result.shape == (batch_size, height, width, 2)
    np.testing.assert_allclose(result, convolve_in_numpy(features, kernel), atol=2e-4)


def test_apply_winograd_saves_and_accepts_any_size(tmp_path):
    kernels = [tf.Variable(sample_normal(seed, 3, 3, 256, 256) / 48) for seed in range(2)]

    def run_network(features):
        for kernel in kernels:
            features = tf.nn.conv2d(features, kernel, 1, "SAME")
        return features

    module, op_types = rewrite_function(apply_winograd, run_network, 256, typical_side=64)
    assert "Conv2D" not in op_types
    tf.saved_model.save(module, str(tmp_path))
    features = expected = sample_normal(2, 1, 7, 12, 256)
    for kernel in kernels:
        expected = convolve_in_numpy(expected, kernel.numpy())
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.run(features)["features"], expected, atol=1e-3)


def test_convolve_by_device_skips_winograd_on_other_devices(monkeypatch):
    monkeypatch.setattr(winograd, "convolve", lambda *_: pytest.fail("the CPU branch ran"))
    features, kernel = sample_normal(0, 2, 6, 7, 3), sample_normal(1, 3, 3, 3, 2)
    # XLA takes the same branch as a GPU.
    result = tf.function(convolutions._convolve_by_device, jit_compile=True)(features, kernel)
    np.testing.assert_allclose(result, convolve_in_numpy(features, kernel), atol=1e-5)


def test_apply_winograd_rewrites_only_large_plain_convolutions():
    def convolve(features, side=128, size=3, filters=256, dtype=tf.float32, **options):
        kernel = tf.Variable(lambda: tf.zeros([size, size, 256, filters], dtype))
        features = tf.cast(features[:, :side, :side], dtype)
        return tf.nn.conv2d(features, kernel, **{"strides": 1, "padding": "SAME"} | options)

    variants = {
        "large": {},
        "small_map": {"side": 32},
        "few_filters": {"filters": 128},
        "pointwise": {"size": 1},
        "bfloat16": {"dtype": tf.bfloat16},
        "strided": {"strides": 2},
        "dilated": {"dilations": 2},
        "unpadded": {"padding": "VALID"},
    }
    with tf.Graph().as_default() as graph:
        features = tf.compat.v1.placeholder(tf.float32, [1, None, None, 256])
        for name, options in variants.items():
            convolve(features, name=name, **options)
    graph_def = graph.as_graph_def()
    apply_winograd(graph_def, {features.name: [1, 128, 128, 256]})
    assert {node.name for node in graph_def.node if node.op == "Conv2D"} == set(variants) - {
        "large"
    }


def test_bypass_onednn_replaces_single_image_convolutions_exactly():
    kernel = tf.Variable(sample_normal(0, 3, 3, 4, 4) / 6)

    def run_network(features):
        features = tf.nn.conv2d(features, kernel, 2, "SAME")
        features = tf.nn.conv2d(features, kernel, 1, "SAME", dilations=2)
        features = tf.nn.conv2d(features, kernel, 1, [[0, 0], [2, 1], [0, 1], [0, 0]])
        return tf.nn.conv2d(tf.concat([features, -features], 0), kernel, 1, "VALID")

    module, op_types = rewrite_function(bypass_onednn, run_network, 4, typical_side=16)
    assert (op_types.count("Conv"), op_types.count("Conv2D")) == (3, 1)
    features = sample_normal(1, 1, 13, 10, 4)
    np.testing.assert_allclose(module.run(features)["features"], run_network(features), atol=1e-5)
