import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from ctx_tf.ops import convolution


@pytest.fixture(autouse=True)
def use_eigen_kernels(monkeypatch):
    monkeypatch.setattr(convolution, "is_onednn_enabled", lambda: False)


def list_op_types(function, spec):
    graph = tf.function(function, autograph=False).get_concrete_function(spec).graph
    return [op.type for op in graph.get_operations()]


@pytest.mark.parametrize("shape", [(2, 9, 12), (1, 1, 3)])
def test_training_convolution_and_gradients_equal_conv2d(shape):
    features, kernel, upstream = (
        tf.random.stateless_normal(x, [0, len(x) + x[-1]])
        for x in ([*shape, 128], [3, 3, 128, 130], [*shape, 130])
    )

    def differentiate(function):
        with tf.GradientTape() as tape:
            tape.watch([features, kernel])
            outputs = function(features, kernel)
        return outputs, *tape.gradient(outputs, [features, kernel], upstream)

    with convolution.use_training_convolutions():
        results = differentiate(convolution.convolve)
    expected_results = differentiate(lambda *inputs: tf.nn.conv2d(*inputs, 1, "SAME"))
    for actual, expected in zip(results, expected_results, strict=True):
        assert 0 < np.abs(actual - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("options", "is_replaced"),
    [
        ({}, True),
        ({"filters": 64}, False),
        ({"kernel_size": 1}, False),
        ({"strides": 2}, False),
        ({"dilation_rate": 2}, False),
        ({"padding": "valid"}, False),
        ({"dtype": "mixed_bfloat16"}, False),
    ],
)
def test_install_convolve_replaces_only_wide_plain_convolutions_in_training(options, is_replaced):
    defaults = {"filters": 128, "kernel_size": 3, "padding": "same"}
    model = tf_keras.Sequential([tf_keras.layers.Conv2D(**defaults | options)])
    model.build([None, None, None, 128])
    convolution.install_convolve(model)
    spec = tf.TensorSpec([None, 8, 8, 128])
    with convolution.use_training_convolutions():
        assert ("Conv2D" not in list_op_types(model, spec)) == is_replaced
    assert "Conv2D" in list_op_types(model, spec)
