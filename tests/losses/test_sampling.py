import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.losses.sampling import sample_across_objects, sample_balanced


@given(st.integers(0, 1000), st.integers(1, 60))
def test_sample_balanced_limits_positives_and_uses_each_images_seed(seed, size):
    labels = np.random.default_rng(seed).integers(0, 3, (2, size))
    seeds = tf.constant([[seed, 1], [seed, 2]], tf.int64)
    indices, positive, valid = sample_balanced(labels == 1, labels == 2, 16, 0.25, seeds)
    for row in range(2):
        positive_count = min((labels[row] == 1).sum(), 4)
        negative_count = min((labels[row] == 2).sum(), 16 - positive_count)
        sampled = indices[row][valid[row]].numpy()
        assert labels[row, sampled].tolist() == [1] * positive_count + [2] * negative_count
        assert len(set(sampled)) == len(sampled) and positive[row].numpy().sum() == positive_count
    single = sample_balanced(labels[1:] == 1, labels[1:] == 2, 16, 0.25, seeds[1:])
    np.testing.assert_array_equal(single.indices[0], indices[1])


def test_sample_across_objects_samples_objects_about_equally_often():
    image_count, box_objects = 200, np.repeat([0, 1, 2], [90, 10, 20])
    objects = np.tile(box_objects, (image_count, 1))
    seeds = np.arange(2 * image_count).reshape(-1, 2)
    indices, valid = sample_across_objects(objects < 2, objects, 4, seeds)
    assert valid.numpy().all() and all(len(set(row)) == 4 for row in indices.numpy())
    frequencies = np.bincount(box_objects[indices.numpy().ravel()]) / 800
    np.testing.assert_allclose(frequencies, 0.5, atol=0.1)
    indices, valid = sample_across_objects(objects[:1] == 1, objects[:1], 16, seeds[:1])
    assert sorted(indices[valid].numpy()) == list(range(90, 100))


def test_sample_across_objects_is_independent_of_batch():
    rng = np.random.default_rng(0)
    objects = np.minimum(rng.geometric([[0.2], [0.5], [0.8]], (3, 60)), 6) - 1
    eligible, seeds = rng.random((3, 60)) < 0.7, np.arange(6).reshape(3, 2)
    batched, _ = sample_across_objects(eligible, objects, 16, seeds)
    for index, expected in enumerate(batched):
        rows = slice(index, index + 1)
        single, _ = sample_across_objects(eligible[rows], objects[rows], 16, seeds[rows])
        np.testing.assert_array_equal(single[0], expected)
