"""Each replaced operation, in ONNX Runtime, against TensorFlow's own kernel."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.serving.export.inference import trace_function
from ctx_tf.serving.export.onnx_converter import convert_graph
from ctx_tf.serving.export.passes.onnx_lowering import lower_function
from ctx_tf.serving.onnx_backend import create_session
from ctx_tf.utils.errors import UserError

sides = st.integers(1, 40)
seeds = st.integers(0, 1000)


def create_parity_check(function, *specs, atol=0.0):
    """Converts `function`. Returns a function that asserts equal results on the given inputs."""
    traced = trace_function(function, *specs)
    lowered = lower_function(traced, [])
    names = [f"input_{index}" for index in range(len(specs))]
    with tf.Graph().as_default() as graph:
        inputs = [
            tf.compat.v1.placeholder(spec.dtype, spec.shape, name)
            for spec, name in zip(specs, names, strict=True)
        ]
        tf.identity(lowered(*inputs), "output")
    session = create_session(convert_graph(graph, names, ["output"]).SerializeToString())

    def check_parity(*values):
        (actual,) = session.run(None, dict(zip(names, values, strict=True)))
        expected = traced(*map(tf.constant, values)).numpy()
        np.testing.assert_allclose(actual, expected, atol=atol, strict=True)

    return check_parity


@pytest.mark.parametrize("method", ["area", "bilinear"])
def test_lower_function_preserves_resize(method):
    check_parity = create_parity_check(
        lambda image, size: tf.image.resize(image, size, method),
        tf.TensorSpec([None, None, 3], tf.uint8),
        tf.TensorSpec([2], tf.int32),
        atol=0.01,
    )

    @given(st.tuples(sides, sides), st.tuples(sides, sides), seeds)
    def check_sizes(image_size, target_size, seed):
        image = np.random.default_rng(seed).integers(256, size=(*image_size, 3), dtype=np.uint8)
        check_parity(image, np.int32(target_size))

    check_sizes()


def test_lower_function_preserves_crops_outside_the_image():
    check_parity = create_parity_check(
        lambda images, boxes, indices: tf.image.crop_and_resize(images, boxes, indices, [5, 3]),
        tf.TensorSpec([2, None, None, 2]),
        tf.TensorSpec([None, 4]),
        tf.TensorSpec([None], tf.int32),
        atol=1e-4,
    )

    @given(sides, sides, st.integers(0, 20), seeds)
    def check_boxes(height, width, box_count, seed):
        generator = np.random.default_rng(seed)
        images = generator.random((2, height + 1, width + 1, 2), np.float32)
        corners = np.sort(generator.uniform(-0.3, 1.3, (box_count, 2, 2)), axis=1)
        indices = generator.integers(2, size=box_count, dtype=np.int32)
        check_parity(images, corners.reshape(-1, 4).astype(np.float32), indices)

    check_boxes()


def test_lower_function_preserves_negative_integer_division():
    check_parity = create_parity_check(
        lambda x: tf.stack([x // 3, x % 3]), tf.TensorSpec([None], tf.int32)
    )
    check_parity(np.arange(-7, 8, dtype=np.int32))


def test_lower_function_preserves_masking_of_nan():
    check_parity = create_parity_check(
        lambda x, y: tf.stack([tf.math.multiply_no_nan(x, y), tf.math.divide_no_nan(x, y)]),
        *[tf.TensorSpec([None])] * 2,
    )
    check_parity(np.float32([np.nan, np.inf, 0, 6]), np.float32([0, 0, 0, 2]))


def test_lower_function_preserves_segment_sum():
    check_parity = create_parity_check(
        lambda data, ids: tf.math.unsorted_segment_sum(data, ids, 4),
        tf.TensorSpec([1, None, 2]),
        tf.TensorSpec([1, None], tf.int32),
    )
    check_parity(np.float32([[[1, 2], [3, 4], [5, 6]]]), np.int32([[2, 0, 2]]))


def test_convert_graph_names_unsupported_operation():
    with pytest.raises(UserError, match="ONNX lacks the operations Digamma"):
        create_parity_check(lambda x: tf.math.digamma(x), tf.TensorSpec([2]))
