import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.configs import schema
from ctx_tf.modeling.rpn.anchors import AnchorGenerator
from ctx_tf.modeling.rpn.head import RPNHead
from ctx_tf.modeling.rpn.proposals import find_candidates
from ctx_tf.modeling.rpn.sparse import WindowReader, select_top_blocks
from tests import tiny

SIDES = st.tuples(st.integers(1, 8), st.integers(1, 8))


@given(st.lists(SIDES, min_size=1, max_size=3))
def test_window_reader_equals_zero_padded_patches(shapes):
    random = np.random.default_rng(0)
    maps = [random.normal(size=(2, *shape, 3)).astype(np.float32) for shape in shapes]
    expected = [
        np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])[:, row : row + 3, column : column + 3]
        for x in maps
        for row, column in np.ndindex(x.shape[1:3])
    ]
    cells = tf.tile(tf.range(len(expected))[tf.newaxis], [2, 1])
    actual = WindowReader(list(map(tf.constant, maps)))(cells)
    np.testing.assert_array_equal(actual, np.stack(expected, axis=1).reshape(actual.shape))


@given(SIDES, SIDES)
def test_select_top_blocks_covers_each_valid_cell_once(shape, padding):
    valid = np.pad(np.ones(shape, bool), [(0, side - 1) for side in padding])
    block_count = -(-shape[0] // 3) * -(-shape[1] // 3)
    cells, is_valid = select_top_blocks(
        lambda x: tf.cast(x, tf.float32), tf.constant([valid]), block_count
    )
    assert sorted(cells[is_valid].numpy()) == list(np.flatnonzero(valid))


def test_select_top_blocks_selects_highest_center():
    scores = tf.one_hot(4 * 9 + 7, 6 * 9)
    cells, _ = select_top_blocks(lambda x: tf.gather(scores, x), tf.ones([1, 6, 9], tf.bool), 1)
    assert cells[0].numpy().tolist() == [9 * y + x for y in (3, 4, 5) for x in (6, 7, 8)]


@pytest.fixture(scope="module")
def first_stage():
    tf_keras.utils.set_random_seed(0)
    head = RPNHead(
        True,
        use_batch_norm=False,
        min_level=2,
        max_level=3,
        num_anchors_per_location=3,
        num_filters=8,
    )
    maps = {n: tf.random.stateless_normal([2, 32 >> n, 64 >> n, 4], [n, 0]) for n in (2, 3)}
    head(maps)
    tiny.perturb_variables(head.variables, 0.1)
    head._convs[0].bias.assign_add([3.0] + [0] * 7)  # Cells without any active unit would tie.
    image_sizes = tf.constant([[32.0, 64.0], [22.0, 47.0]])
    return head, maps, AnchorGenerator(schema.Anchor(anchor_size=3.0)), image_sizes


def test_find_candidates_predicts_sampled_anchors_as_dense_head(first_stage):
    head, maps, _, _ = first_stage
    indices = tf.random.stateless_uniform([2, 40], [0, 0], 0, 3 * (128 + 32), tf.int32)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(maps)
        sparse = find_candidates(*first_stage, 10, False)[0].predict(indices)
        fine, coarse = head(maps).values()
        dense = tuple(
            tf.gather(tf.concat([fine[part], coarse[part]], 1), indices, batch_dims=1)
            for part in (1, 2)
        )
    sources = [*maps.values(), *head.variables]
    results = ([*outputs, *tape.gradient(outputs, sources)] for outputs in (sparse, dense))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_find_candidates_with_exhaustive_search_equals_dense(first_stage):
    searched, dense = (find_candidates(*first_stage, 500, search)[1] for search in (True, False))
    for actual, expected in zip(searched, dense, strict=True):
        np.testing.assert_allclose(actual[searched.valid], expected[dense.valid], atol=1e-4)
