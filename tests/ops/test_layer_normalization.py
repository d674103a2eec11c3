import numpy as np
import pytest
import tensorflow as tf

from ctx_tf.ops.layer_normalization import normalize_features


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.float16])
def test_normalize_features_gives_zero_mean_and_unit_variance(dtype):
    cells = np.random.default_rng(0).normal(100, 300, (2, 3, 4, 32))
    cells[0, 0, 0] = 0
    expected = (cells - cells.mean(-1, keepdims=True)) / (cells.std(-1, keepdims=True) + 1e-9)
    actual = normalize_features(tf.cast(cells, dtype))
    assert actual.dtype == dtype
    np.testing.assert_allclose(tf.cast(actual, tf.float32), expected, atol=0.03)
