import numpy as np
import tensorflow as tf

from ctx_tf.ops.box_coder import ROI_BOX_CODER, RPN_BOX_CODER


def test_compute_deltas_is_weighted_and_inverts_decode_deltas():
    boxes, targets = tf.constant([[[0.0, 0, 10, 20]]]), tf.constant([[[-4.0, 9, 16, 19]]])
    deltas = ROI_BOX_CODER.compute_deltas(boxes, targets)
    np.testing.assert_allclose(deltas[0, 0], [1, 2, 5 * np.log(2), -5 * np.log(2)], atol=1e-5)
    np.testing.assert_allclose(ROI_BOX_CODER.decode_deltas(boxes, deltas), targets, atol=1e-4)


def test_apply_deltas_keeps_boxes_finite_and_inside_image():
    deltas = tf.constant([[[np.nan, 0, 0, 0], [0, 0, 99, 99], [0, 0, 0, 0]]], tf.float32)
    boxes = tf.constant([[[2.0, 2, 8, 8]] * 3])
    actual = RPN_BOX_CODER.apply_deltas(boxes, deltas, tf.constant([[10.0, 20.0]]))
    np.testing.assert_allclose(actual[0], [[0, 2, 0, 8], [0, 0, 10, 20], [2, 2, 8, 8]])
