import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.ops.boxes import aligned_iou, box_area, pairwise_iou

box_lists = st.lists(st.tuples(*[st.integers(0, 6)] * 4), max_size=5)


def list_cells(box):
    return {(y, x) for y in range(box[0], box[2]) for x in range(box[1], box[3])}


def to_tensor(boxes):
    return tf.constant(np.reshape(boxes, (-1, 4)), tf.float32)


@given(box_lists, box_lists)
def test_pairwise_iou_and_box_area_equal_counted_cells(first, second):
    expected = [
        len(list_cells(a) & list_cells(b)) / max(len(list_cells(a) | list_cells(b)), 1)
        for a in first
        for b in second
    ]
    actual = pairwise_iou(to_tensor(first), to_tensor(second))
    np.testing.assert_allclose(actual, np.reshape(expected, (len(first), len(second))), rtol=1e-6)
    np.testing.assert_array_equal(box_area(to_tensor(first)), [len(list_cells(a)) for a in first])


def test_pairwise_and_aligned_iou_accept_batches():
    a = tf.constant([[[0.0, 0, 2, 2]], [[0, 0, 1, 4]]])
    b = tf.constant([[[1.0, 1, 3, 3], [0, 0, 2, 2]], [[0, 0, 1, 1], [5, 5, 6, 6]]])
    np.testing.assert_allclose(pairwise_iou(a, b), [[[1 / 7, 1]], [[1 / 4, 0]]], rtol=1e-6)
    np.testing.assert_allclose(aligned_iou(a[:, 0], b[:, 0]), [1 / 7, 1 / 4], rtol=1e-6)


def test_pairwise_iou_has_zero_gradient_for_empty_boxes():
    boxes = tf.Variable([[0.0, 0, 0, 0], [3, 3, 1, 1]])
    with tf.GradientTape() as tape:
        overlaps = pairwise_iou(boxes, boxes)
    np.testing.assert_array_equal(tape.gradient(overlaps, boxes), 0)
