import numpy as np
import pytest
import tensorflow as tf

from ctx_tf.modeling.parameter_groups import ParameterGroup, assign_parameter_groups
from ctx_tf.optimization.muon import Muon, orthogonalize


@pytest.mark.parametrize("shape", [(3, 3, 20, 48), (300, 256), (16, 64)])
@pytest.mark.parametrize("magnitude", [1e-6, 1e3])
def test_orthogonalize_equalizes_singular_values_of_each_block(shape, magnitude):
    matrix = np.random.default_rng(0).normal(size=shape).reshape(-1, shape[-1]) * magnitude
    matrix[0] *= 20
    expected = []
    for block in np.split(matrix, max(shape[-1] // 128, 1), axis=1):
        left, values, right = np.linalg.svd(block, full_matrices=False)
        spread = values.max() / np.median(values)
        values /= np.sum(values**4) ** 0.25
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        assert values.max() / np.median(values) < 2 < 5 < spread
        expected.append(left * values @ right)
    expected = np.hstack(expected).reshape(shape)
    actual = orthogonalize(tf.constant(matrix.reshape(shape), tf.float32))
    np.testing.assert_allclose(actual, expected / np.sqrt(np.mean(expected**2)), atol=1e-2)


def test_orthogonalize_keeps_direction_of_ill_conditioned_kernel_in_bfloat16():
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(400, 128)), full_matrices=False)
    kernel = tf.constant(left * np.arange(1, 129) ** -1.5 @ right, tf.float32)
    assert np.mean(orthogonalize(kernel) * orthogonalize(kernel, tf.bfloat16)) > 0.99


def test_orthogonalize_maps_zero_to_zero():
    assert not orthogonalize(tf.zeros([8, 4])).numpy().any()


def test_muon_orthogonalizes_hidden_kernels_and_uses_adamw_otherwise():
    hidden = tf.Variable(tf.ones([6, 4]))
    output = tf.Variable(tf.ones([6, 4]))
    assign_parameter_groups({ParameterGroup.HIDDEN_KERNEL: [hidden]})
    optimizer = Muon(2.0, learning_rate=0.1, weight_decay_rate=0.5, gradient_clip_norm=0.0)
    first, second = tf.unstack(tf.random.stateless_normal([2, 6, 4], [0, 0]))
    optimizer.apply_gradients([(first, hidden), (first, output)])
    np.testing.assert_allclose(output, 0.95 - 0.1 * np.sign(first), atol=1e-3)
    optimizer.apply_gradients([(second, hidden), (second, output)])
    expected = 0.9 * (0.9 - 0.04 * orthogonalize(first))
    expected -= 0.04 * orthogonalize(1.9 * second + 0.81 * first)
    np.testing.assert_allclose(hidden, expected, atol=1e-4)
