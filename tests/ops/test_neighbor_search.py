import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.ops.neighbor_search import NeighborSearch, find_neighbors
from ctx_tf.ops.neighbor_tiles import find_candidates, split_into_tiles
from tests.layers.fusion_oracle import generate_regions, iterate_contexts

SPECS = [
    tf.TensorSpec([None, None, 4]),
    tf.TensorSpec([None, None], tf.int64),
    tf.TensorSpec([None, None], tf.bool),
]
SEARCHES = {
    tau: tf.function(
        lambda *x, tau=tau: find_neighbors(*x, tau), input_signature=SPECS, autograph=False
    )
    for tau in (0.0, 0.5, 0.8)
}


def list_expected_neighbors(boxes, scores, valid, tau):
    lists = [[[] for _ in image] for image in valid]
    for b, i, near, _ in iterate_contexts(boxes, scores, valid, tau):
        lists[b][i] = near.tolist()
    return lists


@given(
    seed=st.integers(0, 1000),
    batch=st.integers(0, 2),
    count=st.sampled_from([0, 1, 7, 100, 513, 777]),
    classes=st.sampled_from([1, 3, 200]),
    objects=st.sampled_from([2, 40]),
    tau=st.sampled_from(list(SEARCHES)),
)
def test_find_neighbors_equals_comparing_every_pair(seed, batch, count, classes, objects, tau):
    _, boxes, scores, valid = generate_regions(seed, batch, count, classes=classes, objects=objects)
    # Whole numbers make ties, and IoUs of exactly tau, common.
    boxes = np.round(boxes / 16) - 10
    actual = SEARCHES[tau](boxes, scores.argmax(-1), valid)
    assert actual.to_list() == list_expected_neighbors(boxes, scores, valid, tau)


@pytest.mark.parametrize("count", [8, 600])
def test_find_neighbors_isolates_degenerate_boxes(count):
    _, boxes, scores, _ = generate_regions(0, 1, count, classes=1)
    valid = np.ones((1, count), bool)
    valid[0, :6] = False
    expected = list_expected_neighbors(boxes, scores, valid, 0.5)
    expected[0][:6] = [[i] for i in range(6)]
    boxes[0, :6] = [
        [5, 5, 5, 5],
        [5, 5, 5, 5],
        [90, 90, 10, 10],
        [0, 0, np.nan, 50],
        [0, 0, np.inf, 50],
        [0, 0, 1e-12, 1e-12],
    ]
    assert find_neighbors(boxes, None, np.ones_like(valid), 0.5).to_list() == expected


def test_split_into_tiles_covers_regions_and_excludes_most_pairs():
    _, boxes, _, _ = generate_regions(0, 2, 3001, objects=100)
    boxes = tf.constant(boxes)
    tiles = split_into_tiles(boxes, None)
    for image, indices in enumerate(tiles.numpy()):
        np.testing.assert_array_equal(
            np.sort(indices[indices < 6002]), np.arange(3001) + image * 3001
        )
    candidates = find_candidates(tiles, boxes, None, tf.ones([2, 3001], tf.bool), 0.5)
    assert np.mean(candidates.row_lengths()) < 3001 / 5


def test_map_blocks_keeps_blocks_small_for_identical_boxes():
    boxes = tf.tile([[[10.0, 10, 90, 90]]], [1, 3000, 1])
    sizes = []

    def count_neighbors(block):
        sizes.append(int(tf.size(block.iou)))
        return tf.reduce_sum(block.iou, -1, keepdims=True)

    search = NeighborSearch(boxes, None, tf.ones([1, 3000], tf.bool), 0.5)
    np.testing.assert_array_equal(search.map_blocks(count_neighbors, 1), 3000)
    assert max(sizes) < 3000**2 / 20


@pytest.mark.parametrize(("bound", "tiled"), [(None, True), (300, False), (1000, True)])
def test_neighbor_search_omits_tiled_graph_for_small_bound(bound, tiled):
    def find_pairs(boxes, labels, valid):
        return NeighborSearch(boxes, labels, valid, 0.5, bound).find_pairs()

    traced = tf.function(find_pairs, autograph=False).get_concrete_function(*SPECS)
    assert ("TopKV2" in str(traced.graph.as_graph_def())) == tiled
    _, boxes, scores, valid = generate_regions(0, 1, 200)
    actual = traced(*map(tf.constant, (boxes, scores.argmax(-1), valid))).numpy().tolist()
    (lists,) = list_expected_neighbors(boxes, scores, valid, 0.5)
    assert sorted(actual) == [[i, j] for i, near in enumerate(lists) for j in near]


@pytest.mark.parametrize("tau", [-0.1, 1, 50])
def test_find_neighbors_rejects_tau_out_of_range(tau):
    with pytest.raises(ValueError, match=f"got {tau}"):
        find_neighbors(tf.zeros([1, 1, 4]), None, tf.ones([1, 1], tf.bool), tau)
