"""Areas and overlaps of boxes given as ymin, xmin, ymax, xmax.

A box without a positive height and width is empty: its area is 0, as is its IoU with any box.
"""

from collections.abc import Sequence

import tensorflow as tf

# Keeps the union of two empty boxes above zero, and its square in a gradient too.
MIN_AREA = 1e-18
_MIN_SIDE = 0.01


def box_area(boxes: tf.Tensor) -> tf.Tensor:
    """Areas [...] of boxes [..., 4]."""
    return _edge_area(*tf.unstack(boxes, 4, axis=-1))


def has_area(boxes: tf.Tensor) -> tf.Tensor:
    """bool [...]: whether both sides of boxes [..., 4] exceed a hundredth of a pixel."""
    return tf.reduce_all(boxes[..., 2:] - boxes[..., :2] > _MIN_SIDE, axis=-1)


def compute_coordinate_limits(image_sizes: tf.Tensor) -> tf.Tensor:
    """[B, 1, 4]: the maximum of each coordinate in images of `image_sizes` [B, 2]."""
    return tf.tile(image_sizes, [1, 2])[:, tf.newaxis]


def aligned_iou(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """IoU [...] of each box in a [..., 4] with the same row of b [..., 4]. Shapes broadcast."""
    return edge_iou(tf.unstack(a, 4, axis=-1), tf.unstack(b, 4, axis=-1))


def pairwise_iou(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """IoU [..., N, M] of every box in a [..., N, 4] with every box in b [..., M, 4]."""
    return aligned_iou(tf.expand_dims(a, -2), tf.expand_dims(b, -3))


def intersection_from_iou(iou: tf.Tensor, area: tf.Tensor, other_area: tf.Tensor) -> tf.Tensor:
    """The intersection of two boxes, from their IoU and their areas. Shapes broadcast."""
    return iou * (area + other_area) / (1 + iou)


def edge_iou(a: Sequence[tf.Tensor], b: Sequence[tf.Tensor]) -> tf.Tensor:
    """IoU of boxes held as four tensors each, one for every edge. Shapes broadcast."""
    top_left = tf.maximum(a[0], b[0]), tf.maximum(a[1], b[1])
    bottom_right = tf.minimum(a[2], b[2]), tf.minimum(a[3], b[3])
    intersection = _edge_area(*top_left, *bottom_right)
    return intersection / (_edge_area(*a) + tf.maximum(_edge_area(*b), MIN_AREA) - intersection)


def _edge_area(ymin: tf.Tensor, xmin: tf.Tensor, ymax: tf.Tensor, xmax: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(ymax - ymin) * tf.nn.relu(xmax - xmin)
