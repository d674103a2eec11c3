import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.ops.competing_detections import compute_competitor_statistics


def area(box):
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def compute_expected_statistics(boxes, class_scores, valid):
    rows, indices = [], np.flatnonzero(valid)
    for i in indices:
        pairs = [np.zeros(13)]
        for j in indices[indices != i]:
            a, b = boxes[i], boxes[j]
            intersection = area([*np.maximum(a[:2], b[:2]), *np.minimum(a[2:], b[2:])])
            iou = intersection / (area(a) + area(b) - intersection)
            own, other = class_scores[i], class_scores[j]
            same_class = other.max() * (own / own.sum()) @ (other / other.sum())
            distinct = same_class * (iou < 0.5)
            categories = [
                same_class,
                distinct,
                distinct * (other.max() > own.max()),
                other.max() - same_class,
            ]
            pairs.append(
                [
                    *np.outer(
                        categories, [iou, intersection / area(a), intersection / area(b)]
                    ).flat,
                    same_class,
                ]
            )
        rows.append([*np.max(pairs, axis=0), *class_scores[indices].max(axis=0)])
    return np.reshape(rows, (len(indices), 13 + class_scores.shape[1]))


@given(st.integers(0, 2**16), st.integers(1, 12), st.integers(1, 4))
def test_compute_competitor_statistics_equals_loop_over_valid_regions(seed, count, classes):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 30, (2, count, 2))
    boxes = np.concatenate([corners, corners + random.uniform(10, 60, corners.shape)], -1)
    scores = random.dirichlet(np.ones(classes + 1), (2, count))[..., 1:]
    valid = random.random((2, count)) < 0.8
    actual = compute_competitor_statistics(
        *(tf.constant(x, tf.float32) for x in (boxes, scores)), valid
    ).numpy()
    assert np.isfinite(actual).all()
    for image in range(2):
        expected = compute_expected_statistics(boxes[image], scores[image], valid[image])
        np.testing.assert_allclose(actual[image, valid[image]], expected, atol=1e-5)


def test_compute_competitor_statistics_uses_top_regions_of_large_set():
    boxes = tf.tile([[[0.0, 0.0, 10.0, 10.0]]], [1, 500, 1])
    scores = tf.linspace(0.1, 0.9, 500)[tf.newaxis, :, tf.newaxis]
    actual = compute_competitor_statistics(boxes, scores, tf.ones([1, 500], tf.bool))
    np.testing.assert_allclose(actual[0, :, 0], [0.9] * 499 + [scores[0, -2, 0]], atol=1e-6)
