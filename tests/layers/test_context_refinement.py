import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.layers.context_refinement import ContextFusion, ContextRefinement
from tests.layers.fusion_oracle import (
    fuse_context,
    generate_regions,
    iterate_contexts,
    randomize_weights,
)

SPECS = [*(tf.TensorSpec([None, None, n]) for n in (3, 4, 2)), tf.TensorSpec([None, None], tf.bool)]
fusion = tf.function(ContextFusion(), input_signature=SPECS)

# Small sets are compared all at once, and large ones tile by tile.
both_sizes = pytest.mark.parametrize("count", [20, 600])


def assert_close(actual, expected, tolerance=5e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=False)


def build_random_layer(*arguments, regions, extra=None, **options):
    layer = ContextRefinement(*arguments, **options)
    layer(*regions, extra=extra)
    randomize_weights(layer)
    return layer


@given(st.integers(0, 1000), st.integers(0, 3), st.sampled_from([0, 1, 2, 33, 530]))
def test_context_fusion_equals_equations(seed, batch, count):
    regions = generate_regions(seed, batch, count)
    assert_close(fusion(*regions), fuse_context(*regions)[0])


@both_sizes
def test_context_fusion_with_one_class_and_another_tau(count):
    features, boxes, scores, valid = generate_regions(0, 1, count, classes=1)
    expected, _ = fuse_context(features, boxes, scores, np.ones_like(valid), 0.7)
    assert_close(ContextFusion(0.7)(features, boxes, scores), expected)


@both_sizes
def test_context_fusion_with_identical_boxes(count):
    features, boxes, scores, valid = generate_regions(1, 2, count)
    boxes[:] = boxes[0, 0]
    assert_close(
        fusion(features, boxes, scores, valid), fuse_context(features, boxes, scores, valid)[0]
    )


def test_context_fusion_ignores_zero_scores_unless_all_are_zero():
    boxes = np.float32([[[0, 0, 10, 10], [0, 0, 10, 8]]])
    features = np.float32([[[1], [10]]])
    beside_a_score = ContextFusion()(features, boxes, np.float32([[[0], [0.3]]]))
    assert_close(beside_a_score[0, :, 0], np.array([10, 10]))
    all_zero = ContextFusion()(features, boxes, np.zeros((1, 2, 1), np.float32))
    assert_close(all_zero[0, :, 0], np.array([1 + 0.8 * 10, 0.8 + 10]) / 1.8)


def test_context_fusion_isolates_empty_box():
    boxes = np.float32([[[5, 5, 5, 9], [5, 5, 5, 9], [0, 0, np.nan, 1]]])
    fused = ContextFusion()(np.float32([[[1], [2], [3]]]), boxes, np.float32([[[0.5]] * 3]))
    assert_close(fused[0], np.array([[n, 0, 0, 0, 0, 0.5] for n in (1, 2, 3)]))


@both_sizes
@pytest.mark.parametrize("use_neighbours", [True, False])
def test_context_refinement_ignores_padding(count, use_neighbours):
    *inputs, valid = generate_regions(2, 2, count)
    options = {"statistics": True, "use_neighbours": use_neighbours}
    layer = build_random_layer(4, (5,), 2, regions=(*inputs, valid), extra=inputs[0], **options)
    expected = layer(*inputs, valid, inputs[0])
    for values in inputs:
        values[~valid] = np.nan
    with tf.GradientTape() as tape:
        actual = layer(*inputs, valid, inputs[0])
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(actual[~valid], 0)
    assert all(np.isfinite(g).all() for g in tape.gradient(actual, layer.trainable_weights))


@both_sizes
def test_context_fusion_is_permutation_equivariant(count):
    regions = generate_regions(3, 2, count)
    order = np.random.default_rng(0).permutation(count)
    assert_close(fusion(*(x[:, order] for x in regions)), fusion(*regions).numpy()[:, order])


@both_sizes
def test_context_fusion_keeps_images_independent(count):
    features, boxes, scores, valid = generate_regions(4, 2, count)
    boxes[1], features[1] = boxes[0], np.nan
    regions = features, boxes, scores, valid
    assert_close(fusion(*regions)[:1], fusion(*(x[:1] for x in regions)))


def test_context_fusion_offsets_are_accurate_under_tensorfloat32(monkeypatch):
    def truncate_mantissa(x):
        return (x.numpy().view(np.uint32) & 0xFFFFE000).view(np.float32)

    calls = []

    def multiply_matrices(a, b):
        calls.append(a.shape)
        return tf.constant(truncate_mantissa(a) @ truncate_mantissa(b))

    monkeypatch.setattr(tf.Tensor, "__matmul__", multiply_matrices)
    features, boxes, scores, valid = generate_regions(5, 1, 30)
    regions = features, boxes / 8 + 1000, scores, valid
    assert_close(ContextFusion()(*regions), fuse_context(*regions)[0], 3e-3)
    assert calls


@both_sizes
def test_neighbourhoods_equals_equations(count):
    features, boxes, scores, valid = generate_regions(6, 2, count)
    indices, weights = ContextFusion().neighbourhoods(boxes, scores, valid)
    index_lists, weight_lists = indices.to_list(), weights.to_list()
    for b, i, neighbors, overlaps in iterate_contexts(boxes, scores, valid):
        expected = scores[b, neighbors].max(-1) * overlaps
        assert index_lists[b][i] == neighbors.tolist()
        assert np.allclose(weight_lists[b][i], expected / expected.sum(), atol=1e-6)
    gathered = tf.gather(features[0], indices[0]) * weights[0][:, :, None]
    assert_close(tf.reduce_sum(gathered, 1), fusion(features, boxes, scores, valid)[0, :, :3])


def test_neighbourhoods_is_unchanged_under_autograph():
    regions, neighborhoods = generate_regions(6, 2, 12)[1:], ContextFusion().neighbourhoods
    traced = tf.function(neighborhoods)(*map(tf.constant, regions))
    assert traced[0].to_list() == neighborhoods(*regions)[0].to_list()


def test_context_refinement_without_neighbors_isolates_regions():
    regions = generate_regions(7, 1, 12, objects=1)
    layer = build_random_layer(4, (5,), statistics=True, regions=regions)
    batched = layer(*regions)
    isolated = layer(*(x.swapaxes(0, 1) for x in regions)).numpy().swapaxes(0, 1)
    layer.use_neighbours = False
    assert_close(layer(*regions), isolated, 1e-4)
    assert np.abs(batched - isolated).max() > 0.1
    indices, weights = layer.neighbourhoods(*regions[1:])
    assert indices.to_list() == [
        [[i] if is_valid else [] for i, is_valid in enumerate(regions[3][0])]
    ]
    np.testing.assert_array_equal(weights.flat_values, 1)


@pytest.mark.parametrize(
    ("count", "hidden_units", "context_units", "statistics"),
    [
        (20, (), None, False),  # projected before the mean
        (20, (16,), None, False),  # and after it
        (20, (6, 5), 2, True),
        (600, (4,), None, True),
    ],
)
def test_context_refinement_equals_network_on_fused_vector(
    count, hidden_units, context_units, statistics
):
    features, boxes, scores, valid = regions = generate_regions(8, 2, count, channels=8)
    extra = boxes / 400
    layer = build_random_layer(
        3, hidden_units, context_units, statistics, regions=regions, extra=extra
    )

    fused, described = fuse_context(*regions)
    context, offsets, context_scores = np.split(fused, [8, 12], -1)
    if context_units:
        context = context @ layer.projection.get_weights()[0]
    described = described if statistics else described[..., :0]
    inputs = [features, scores, offsets, described, extra, context, context_scores]
    kernel, bias = layer.from_region.get_weights()
    kernel = np.vstack([kernel, *layer.from_context.get_weights()])
    expected = np.concatenate(inputs, -1) @ kernel + bias
    for kernel, bias in (dense.get_weights() for dense in layer.later_layers):
        expected = expected.clip(0) @ kernel + bias
    assert_close(layer(*regions, extra), expected * valid[..., None], 2e-3 if statistics else 1e-4)


@pytest.mark.parametrize("hidden_units", [(), (8,)])
def test_context_refinement_starts_at_zero_and_learns_from_neighbors(hidden_units):
    features, boxes, scores, valid = regions = generate_regions(9, 4, 30)
    target = fuse_context(*regions)[0][..., :1]
    tf_keras.utils.set_random_seed(0)
    layer = ContextRefinement(1, hidden_units)
    np.testing.assert_array_equal(layer(*regions), 0)

    def compute_loss():
        return tf.reduce_mean(tf.square(layer(features, boxes, scores, valid) - target))

    optimizer = tf_keras.optimizers.legacy.Adam(0.03)

    @tf.function
    def train_step():
        optimizer.minimize(compute_loss, layer.trainable_weights)

    for _ in range(200):
        train_step()
    assert compute_loss() < 0.02 * target.var()
    layer.use_neighbours = False
    assert compute_loss() > target.var()


@both_sizes
def test_context_fusion_gradients_match_finite_differences(count):
    features, boxes, scores, valid = generate_regions(10, 2, count)
    random = np.random.default_rng(0)
    upstream = random.normal(size=(2, count, 9)).astype(np.float32)
    inputs = [tf.Variable(x) for x in (features, boxes, scores)]
    with tf.GradientTape() as tape:
        fused = fusion(*inputs, valid)
    to_features, to_boxes, to_scores = tape.gradient(
        fused, inputs, upstream, unconnected_gradients="zero"
    )
    np.testing.assert_array_equal(to_boxes, 0)

    # The best score sets a weight, through which no gradient flows, so only the others move.
    others = scores < scores.max(-1, keepdims=True)
    along_features = random.normal(size=features.shape)
    along_scores = random.normal(size=scores.shape) * others
    ahead, behind = (
        fuse_context(features + h * along_features, boxes, scores + h * along_scores, valid)[0]
        for h in (1e-7, -1e-7)
    )
    slope = np.sum(to_features * along_features) + np.sum(to_scores * along_scores)
    assert slope == pytest.approx(np.sum((ahead - behind) * upstream) / 2e-7, rel=1e-3)


def test_context_fusion_has_no_gradient_through_weights():
    features, boxes, scores, valid = generate_regions(11, 1, 20)
    scores = tf.Variable(scores)
    with tf.GradientTape() as tape:
        features_and_offsets = fusion(features, boxes, scores, valid)[..., :7]
    np.testing.assert_array_equal(tape.gradient(features_and_offsets, scores), 0)


def test_context_fusion_gradients_pass_through_while_loop():
    features, *others = generate_regions(15, 1, 600)
    features, layer = tf.Variable(features), ContextFusion()

    def compute_gradient(repeats):
        with tf.GradientTape() as tape:
            loss = tf.constant(0.0)
            for _ in tf.range(repeats):
                loss += tf.nn.l2_loss(layer(features, *others))
        return tape.gradient(loss, features)

    assert_close(tf.function(compute_gradient)(tf.constant(2)), 2 * compute_gradient(1))


def test_context_refinement_gradients_match_finite_differences():
    features, *others = regions = generate_regions(12, 1, 5, objects=1)
    layer = build_random_layer(2, (), 2, True, regions=regions)
    refine = tf.function(lambda x: layer(x, *others))
    (analytic,), (numeric,) = tf.test.compute_gradient(refine, [features], delta=0.125)
    assert_close(analytic, numeric, 1e-4)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_keeps_boxes_and_scores_exact(policy):
    features, boxes, scores, valid = generate_regions(13, 2, 30)
    # Half precision could tell neither these boxes apart, nor these scores from zero.
    regions = features, boxes / 8 + 3000, scores * 1e-9, valid
    fused = ContextFusion(dtype=policy)(*regions)
    assert fused.dtype == policy.removeprefix("mixed_")
    assert_close(tf.cast(fused, tf.float32), fuse_context(*regions)[0], 0.01)

    half, full = (
        build_random_layer(3, (6,), 2, True, regions=regions, dtype=d) for d in (policy, "float32")
    )
    with tf.GradientTape() as tape:
        residuals = half(tf.cast(features, fused.dtype), *regions[1:])
    assert residuals.dtype == tf.float32
    assert_close(residuals, full(*regions), 0.05)
    assert all(np.isfinite(g).all() for g in tape.gradient(residuals, half.trainable_weights))


def test_context_refinement_gradients_are_equal_in_distributed_loop():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        layer = build_random_layer(2, (4,), statistics=True, regions=generate_regions(0, 1, 2))

    def compute_gradient(*regions):
        with tf.GradientTape() as tape:
            residuals = layer(*regions)
        return tape.gradient(residuals, layer.from_context.kernel)

    @tf.function(input_signature=SPECS)
    def sum_two_gradients(*regions):
        total = tf.zeros_like(layer.from_context.kernel)
        for _ in tf.range(2):
            total += strategy.reduce("sum", strategy.run(compute_gradient, regions), None)
        return total

    for count in (0, 20, 600):
        regions = generate_regions(14, 2, count)
        assert_close(sum_two_gradients(*regions), 2 * compute_gradient(*regions), 1e-3)
        np.testing.assert_array_equal(sum_two_gradients(*regions), sum_two_gradients(*regions))
