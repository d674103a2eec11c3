from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.configs.schema import Detector
from ctx_tf.modeling.heads.boundary_head import (
    BIN_POSITIONS,
    GRID_SIZE,
    BoundaryHead,
    compute_boundary_losses,
)
from ctx_tf.modeling.regions import Refinement
from tests import tiny

SIDE = 96


def generate_boxes(rng, *shape):
    corners = rng.uniform(8, 32, (*shape, 2))
    return np.float32(np.concatenate([corners, corners + rng.uniform(30, 56, (*shape, 2))], -1))


def build_first_stage(objects):
    """One level of stride 2, on which each image's object [B, 1, 4] differs from the rest."""
    cells = np.arange(0, SIDE, 2)
    top, left, bottom, right = objects.reshape(-1, 4).T[..., None, None]
    inside = (cells[:, None] >= top) & (cells[:, None] < bottom) & (cells >= left) & (cells < right)
    maps = {1: tf.one_hot(inside.astype(int), 2)}
    return SimpleNamespace(feature_maps=maps, image_sizes=tf.fill([len(objects), 2], float(SIDE)))


@pytest.fixture(scope="module")
def untrained_head():
    return BoundaryHead(Detector())


@given(st.integers(0, 1000))
def test_refine_boxes_is_identity_when_untrained(untrained_head, seed):
    rng = np.random.default_rng(seed)
    boxes, features = generate_boxes(rng, 2, 3), np.float32(rng.normal(size=(2, 3, 4)))
    boxes[0, 0] = 0
    refined = untrained_head.refine_boxes(
        build_first_stage(boxes[:, 1:2]), boxes, features, tf.ones([2, 3, 1])
    )
    np.testing.assert_allclose(refined, boxes, atol=1e-4)


def test_boundary_head_learns_all_four_edges():
    tf_keras.utils.set_random_seed(0)
    rng, head = np.random.default_rng(0), BoundaryHead(Detector())
    optimizer, features = tf_keras.optimizers.legacy.Adam(2e-3), tf.zeros([8, 1, 4])

    def generate_batch():
        objects = generate_boxes(rng, 8, 1)
        return (
            build_first_stage(objects),
            objects + np.float32(rng.uniform(-6, 6, (8, 1, 4))),
            objects,
        )

    @tf.function(autograph=False)
    def train_step(maps, sizes, boxes, objects):
        with tf.GradientTape() as tape:
            logits = head.compute_logits(
                SimpleNamespace(feature_maps=maps, image_sizes=sizes), boxes, features
            )
            loss = tf.reduce_mean(compute_boundary_losses(logits, boxes, objects))
        optimizer.minimize(loss, head.trainable_variables, tape=tape)

    for first_stage, boxes, objects in (generate_batch() for _ in range(150)):
        train_step(first_stage.feature_maps, first_stage.image_sizes, boxes, objects)
    first_stage, boxes, objects = generate_batch()
    refined = head.refine_boxes(first_stage, boxes, features, tf.ones([8, 1, 1]))
    before, after = (np.abs(x - objects).mean(axis=(0, 1)) for x in (boxes, refined))
    assert (after < 0.6 * before).all()


def test_refine_boxes_skips_duplicates_and_zero_scores():
    head, best = BoundaryHead(Detector()), np.float32([10, 10, 50, 50])
    boxes = np.stack([best + 1, best, best + 2, best + 30, best + 40])[None]
    scores = np.float32([[[0.5, 0], [0.9, 0], [0, 0.2], [0.1, 0], [0, 0]]])
    first_stage, features = build_first_stage(boxes[:, :1]), tf.ones([1, 5, 4])
    head.compute_logits(first_stage, boxes, features)
    tiny.perturb_variables(head.scores.variables, 0.3)
    probabilities = tf.nn.softmax(head.compute_logits(first_stage, boxes, features))[0].numpy()
    expected = boxes[0].copy()
    for row in (1, 2, 3):
        expected[row] = np.tile(boxes[0, row, :2] + 20, 2) + 40 * (
            probabilities[row] * BIN_POSITIONS
        ).sum(-1)
    assert np.abs(expected - boxes[0]).max() > 0.5
    np.testing.assert_allclose(
        head.refine_boxes(first_stage, boxes, features, scores)[0], expected, atol=1e-3
    )


def test_compute_logits_ignores_padding():
    head, boxes, features = (
        BoundaryHead(Detector()),
        np.float32([[[50, 40, 96, 96]]]),
        tf.ones([1, 1, 4]),
    )
    first_stage = build_first_stage(boxes)
    head.compute_logits(first_stage, boxes, features)
    tiny.perturb_variables(head.scores.variables, 0.3)
    expected = head.compute_logits(first_stage, boxes, features)
    first_stage.feature_maps = {
        1: tf.pad(
            first_stage.feature_maps[1], [[0, 0], [0, 16], [0, 16], [0, 0]], constant_values=3
        )
    }
    np.testing.assert_allclose(
        head.compute_logits(first_stage, boxes, features), expected, atol=1e-3
    )


@given(st.integers(0, 1000))
def test_compute_boundary_losses_equals_loop_over_edges(seed):
    rng = np.random.default_rng(seed)
    (box, target), logits = generate_boxes(rng, 2), np.float32(rng.normal(size=(4, GRID_SIZE)))
    expected = 0
    for edge, positions in enumerate(BIN_POSITIONS):
        first, last = box[edge % 2 :: 2]
        position = (target[edge] - (first + last) / 2) / (last - first)
        position = np.clip(position, positions[0], positions[-1])
        probabilities = np.exp(logits[edge]) / np.exp(logits[edge]).sum()
        cross_entropy = np.interp(position, positions, -np.log(probabilities))
        expected += (cross_entropy / 2 + 5 * abs(probabilities @ positions - position)) / 4
    actual = compute_boundary_losses(logits[None, None], box[None, None], target[None, None])
    np.testing.assert_allclose(actual, [[expected]], rtol=1e-4)


@given(st.integers(0, 1000))
def test_replace_final_boxes_inverts_compute_final_boxes(seed):
    start, end = generate_boxes(np.random.default_rng(seed), 2, 1, 5)
    moved = Refinement(None, tf.constant(start), None, None, None).replace_final_boxes(end)
    np.testing.assert_allclose(
        moved.compute_final_boxes(tf.fill([1, 2], float(SIDE))), end, atol=1e-3
    )
