import numpy as np

from ctx_tf.ops.padding_masks import masked_spatial_mean


def test_masked_spatial_mean_ignores_padding():
    feature_map = np.random.default_rng(0).normal(size=(3, 4, 5, 2)).astype(np.float32)
    feature_map[0, 2:] = feature_map[0, :, 3:] = np.nan
    expected = [feature_map[0, :2, :3].mean((0, 1)), feature_map[1].mean((0, 1)), [0, 0]]
    actual = masked_spatial_mean(feature_map, [[2, 2.5], [4, 5], [0, 0]])
    np.testing.assert_allclose(actual, expected, atol=1e-6)
