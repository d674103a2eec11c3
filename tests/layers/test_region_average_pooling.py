import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.layers.region_average_pooling import RegionAveragePooling
from tests.layers.fusion_oracle import randomize_weights


def generate_maps(seed, batch, count):
    return np.random.default_rng(seed).normal(size=(batch, count, 2, 3, 4)).astype(np.float32)


def build_random_layer(**options):
    layer = RegionAveragePooling(**options)
    layer(generate_maps(0, 1, 1))
    randomize_weights(layer)
    return layer


def compute_expected(layer, roi_maps, context_maps, weights):
    """Average, tile, concatenate and convolve, one image and RoI at a time."""
    region_kernel, context_kernel, bias = layer.get_weights()
    kernel = np.vstack([np.eye(4) + region_kernel, context_kernel])
    result = np.zeros(roi_maps.shape)
    for b, r in np.ndindex(roi_maps.shape[:2]):
        context = np.zeros(4)
        for roi, weight in zip(context_maps[b], weights[b], strict=True):
            if weight:
                context += roi.mean((0, 1)) * weight / weights[b].sum()
        joined = np.concatenate([roi_maps[b, r], np.tile(context, (2, 3, 1))], -1)
        result[b, r] = joined @ kernel + bias
    return result


@given(st.integers(0, 1000), st.integers(0, 3), st.integers(0, 3), st.integers(0, 4))
def test_region_average_pooling_equals_paper_and_ignores_padding(seed, batch, rois, pooled):
    layer = build_random_layer()
    roi_maps, context_maps = (
        generate_maps(seed, batch, rois),
        generate_maps(seed + 1, batch, pooled),
    )
    weights = np.random.default_rng(seed).normal(size=(batch, pooled)).clip(0).astype(np.float32)
    context_maps[weights == 0] = np.nan
    expected = compute_expected(layer, roi_maps, context_maps, weights)
    np.testing.assert_allclose(layer(roi_maps, context_maps, weights), expected, atol=1e-5)


def test_region_average_pooling_weights_rois_equally_by_default():
    layer, roi_maps = build_random_layer(), generate_maps(1, 2, 3)
    expected = compute_expected(layer, roi_maps, roi_maps, np.ones((2, 3)))
    np.testing.assert_allclose(layer(roi_maps), expected, atol=1e-5)


def test_region_average_pooling_is_identity_when_untrained():
    np.testing.assert_array_equal(
        RegionAveragePooling()(generate_maps(2, 2, 3)), generate_maps(2, 2, 3)
    )


def test_mix_context_builds_layer_once_in_graph():
    layer, roi_maps = RegionAveragePooling(), generate_maps(3, 2, 3)
    joined = tf.function(lambda x: layer.mix_context(x, layer.pool_context(x)))(roi_maps)
    np.testing.assert_array_equal(joined, layer(roi_maps))
    assert len(layer.trainable_weights) == 3


def test_region_average_pooling_gradients_match_finite_differences():
    layer, weights = build_random_layer(), tf.constant([[0.2, 0.0, 0.7]])
    pooling = tf.function(lambda rois, context: layer(rois, context, weights))
    analytic, numeric = tf.test.compute_gradient(
        pooling, [generate_maps(4, 1, 1), generate_maps(5, 1, 3)], 0.125
    )
    np.testing.assert_allclose(np.hstack(analytic), np.hstack(numeric), atol=1e-4)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_region_average_pooling_keeps_small_weights_in_mixed_precision(policy):
    layer, roi_maps, weights = (
        build_random_layer(dtype=policy),
        generate_maps(6, 1, 2),
        np.float32([[1e-9, 3e-9]]),
    )
    expected = compute_expected(layer, roi_maps, roi_maps, weights)
    called = layer(roi_maps, weights=weights)
    for actual in (called, layer.mix_context(roi_maps, layer.pool_context(roi_maps, weights))):
        assert actual.dtype == policy.removeprefix("mixed_")
        np.testing.assert_allclose(tf.cast(actual, tf.float32), expected, atol=0.05)
