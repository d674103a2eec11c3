from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ctx_tf.layers.deformable import (
    DeformableConv2D,
    DeformablePositionSensitivePooling,
    deform_conv2d,
)

# Written by tools/record_reference_values.py.
RECORDED = dict(np.load(Path(__file__).with_name("deformable_reference.npz")))
CONV_INPUTS = ("maps", "offsets", "kernel")


def read_conv_inputs():
    return [tf.constant(RECORDED[f"conv/{name}"]) for name in CONV_INPUTS]


def read_pool_inputs():
    return [tf.constant(RECORDED[f"pool/{n}"]) for n in ("score_maps", "boxes", "offset_maps")]


def generate_normal(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape))


def test_deform_conv2d_and_gradients_equal_torchvision():
    inputs = read_conv_inputs()
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = deform_conv2d(*inputs, dilation=2)
        loss = tf.reduce_sum(outputs**2)
    assert_allclose(outputs, RECORDED["conv/outputs"], atol=1e-4)
    for name, gradient in zip(CONV_INPUTS, tape.gradient(loss, inputs), strict=True):
        assert_allclose(gradient, RECORDED[f"conv/by_{name}"], rtol=1e-4, atol=1e-3)


@given(
    size=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    sides=st.tuples(st.sampled_from([1, 3, 5]), st.sampled_from([1, 3])),
    dilation=st.integers(1, 3),
    groups=st.sampled_from([1, 2, 4]),
)
def test_deform_conv2d_with_zero_offsets_equals_conv2d(size, sides, dilation, groups):
    maps, kernel = (
        tf.cast(x, tf.float32)
        for x in (generate_normal(2, *size, 4), generate_normal(*sides, 4, 3))
    )
    offsets = tf.zeros([2, *size, groups * sides[0] * sides[1] * 2])
    expected = tf.nn.conv2d(maps, kernel, 1, "SAME", dilations=dilation)
    assert_allclose(deform_conv2d(maps, offsets, kernel, dilation), expected, atol=1e-4)


def test_deformable_conv2d_starts_as_conv2d_with_trainable_offsets():
    maps = read_conv_inputs()[0]
    layer = DeformableConv2D(3, dilation=2, offset_groups=2)
    with tf.GradientTape() as tape:
        outputs = layer(maps)
    assert_allclose(outputs, tf.nn.conv2d(maps, layer.kernel, 1, "SAME", dilations=2), atol=1e-5)
    assert np.any(tape.gradient(outputs, layer.offsets.kernel))


def test_pooling_equals_torchvision():
    scores, boxes, offsets = read_pool_inputs()
    pool = DeformablePositionSensitivePooling(bins=3)
    assert_allclose(pool(scores, boxes), RECORDED["pool/at_rest"], atol=1e-5)
    assert_allclose(pool(scores, boxes, 0 * offsets), RECORDED["pool/at_rest"], atol=1e-5)
    assert_allclose(pool(scores, boxes, offsets), RECORDED["pool/moved"], atol=1e-5)


@given(
    corner=st.tuples(st.floats(3, 8), st.floats(3, 8)),
    size=st.tuples(st.floats(0, 8), st.floats(0, 8)),
    offset=st.tuples(st.floats(-2, 2), st.floats(-2, 2)),
    bins=st.integers(1, 4),
    samples=st.integers(1, 4),
)
def test_pooling_coordinate_map_returns_shifted_bin_centers(corner, size, offset, bins, samples):
    corner, size, offset = np.array([corner, size, offset])
    coordinates = np.tile(np.indices([20, 21]).transpose(1, 2, 0) + 0.5, [1, 1, 1, bins**2])
    offsets = np.tile(offset, [1, 20, 21, bins**2])
    boxes = np.concatenate([corner, corner + size])[None, None]
    pooled = DeformablePositionSensitivePooling(bins, samples)(coordinates, boxes, offsets)
    centers = (np.indices([bins, bins]).transpose(1, 2, 0) + 0.5) / bins
    assert_allclose(pooled[0, 0], corner + size * (centers + 0.1 * offset), atol=1e-5)


def assert_gradients_match_finite_differences(function, inputs):
    analytic, numeric = tf.test.compute_gradient(tf.function(function), inputs, delta=1e-6)
    for actual, expected in zip(analytic, numeric, strict=True):
        assert np.any(expected)
        assert_allclose(actual, expected, atol=1e-6)


def test_deform_conv2d_gradients_match_finite_differences():
    inputs = [
        generate_normal(1, 2, 3, 2),
        generate_normal(1, 2, 3, 36),
        generate_normal(3, 3, 2, 1),
    ]
    assert_gradients_match_finite_differences(deform_conv2d, inputs)


def test_pooling_gradients_match_finite_differences():
    boxes = tf.constant([[[0.3, 0.2, 2.6, 3.1], [-1.2, 1.1, 3.4, 5.3]]], tf.float64)
    pool = DeformablePositionSensitivePooling(bins=2, samples=2)
    assert_gradients_match_finite_differences(
        lambda scores, offsets: pool(scores, boxes, offsets),
        [generate_normal(1, 3, 4, 12), generate_normal(1, 3, 4, 8)],
    )


def test_pooling_accepts_no_boxes():
    scores, boxes, offsets = read_pool_inputs()
    with tf.GradientTape() as tape:
        tape.watch(scores)
        pooled = DeformablePositionSensitivePooling(bins=3)(scores, boxes[:, :0], offsets)
    assert pooled.shape == (2, 0, 3, 3, 2)
    assert_allclose(tape.gradient(pooled, scores), 0)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
def test_pooling_isolates_non_finite_box(value):
    scores, boxes, offsets = read_pool_inputs()
    boxes = tf.concat([tf.fill([2, 1, 4], value), boxes], axis=1)
    pooled = DeformablePositionSensitivePooling(bins=3)(scores, boxes, offsets)
    assert_allclose(pooled[:, 1:], RECORDED["pool/moved"], atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_keeps_positions_exact_on_wide_map(dtype):
    maps = tf.cast(generate_normal(1, 2, 2100, 1), dtype)
    conv = DeformableConv2D(1, dtype=f"mixed_{dtype}")
    outputs = conv(maps)
    expected = tf.nn.conv2d(tf.cast(maps, tf.float32), conv.kernel, 1, "SAME")
    assert outputs.dtype == dtype
    assert_allclose(tf.cast(outputs, tf.float32), expected, atol=0.06)
    pool = DeformablePositionSensitivePooling(1, 1, dtype=f"mixed_{dtype}")
    assert pool(maps, tf.constant([[[1.0, 2097, 2, 2098]]]))[0, 0, 0, 0] == maps[0, 1, 2097]


def test_layers_reject_mismatched_channels():
    maps, offsets, kernel = read_conv_inputs()
    with pytest.raises(ValueError, match="35 offset channels"):
        deform_conv2d(maps, offsets[..., 1:], kernel)
    with pytest.raises(ValueError, match="odd; got 2x3"):
        deform_conv2d(maps, offsets, kernel[1:])
    scores, boxes, offsets = read_pool_inputs()
    with pytest.raises(ValueError, match="multiple of 49 channels; got 18"):
        DeformablePositionSensitivePooling()(scores, boxes)
    with pytest.raises(ValueError, match="18 channels; got 9"):
        DeformablePositionSensitivePooling(bins=3)(scores, boxes, offsets[..., :9])


def test_layers_reload_and_export_with_dynamic_shapes(tmp_path):
    maps, boxes = tf_keras.Input([None, None, 18]), tf_keras.Input([None, 4])
    conv = DeformableConv2D(18, dilation=2, offset_groups=3)
    pooled = DeformablePositionSensitivePooling(3, 2, 0.2)(conv(maps), boxes, maps)
    assert pooled.shape.as_list() == [None, None, 3, 3, 2]
    model = tf_keras.Model([maps, boxes], pooled)
    conv.offsets.bias.assign(tf.cast(generate_normal(54), tf.float32))
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "export")
    inputs = read_pool_inputs()[:2]
    reloaded = tf_keras.models.load_model(tmp_path / "model.keras")
    exported = tf.saved_model.load(tmp_path / "export")
    assert_allclose(reloaded(inputs), model(inputs), atol=1e-5)
    assert_allclose(exported.serve(inputs), model(inputs), atol=1e-5)
