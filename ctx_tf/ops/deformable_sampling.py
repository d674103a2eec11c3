"""Bilinear sampling at learned shifts, the core of deformable convolution and pooling.

Sampling is a product of a sparse matrix of bilinear weights with the maps, and so are its
gradients. No tensor ever holds the channels of every corner of every sample.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf


class _Taps(NamedTuple):
    """The cells that samples read along one axis. Each field is [2 * samples, N]."""

    cells: tf.Tensor
    weights: tf.Tensor
    slopes: tf.Tensor  # The derivative of the weights by the position.


def get_position_dtype(maps: tf.Tensor) -> tf.DType:
    """Half precision cannot resolve a position within a cell of a large map."""
    return tf.float64 if maps.dtype == tf.float64 else tf.float32


def sample_grids(
    maps: tf.Tensor, ys: tf.Tensor, xs: tf.Tensor, shifts: tf.Tensor, *, extend_edges: bool
) -> tf.Tensor:
    """Averages bilinear samples over small grids, each of which reads one group of channels.

    Args:
        maps: [B, H, W, G, C], G groups of C channels.
        ys: [S, B, M, G], the S rows of each grid. The center of cell i lies at i.
        xs: [S, B, M, G], the S columns of each grid.
        shifts: [B, M, G, 2], dy and dx added to all samples of a grid.
        extend_edges: Whether the outermost cells extend one cell further, as in RoIAlign.
            Otherwise the maps are surrounded by zeros, as in a convolution.

    Returns:
        [B, M, G, C]. Gradients flow to `maps` and `shifts`, not to `ys` and `xs`.
    """
    dtype = get_position_dtype(maps)
    batch_size, height, width, groups = tf.unstack(tf.shape(maps)[:4])
    channels = maps.shape[-1]
    grid_shape = tf.shape(shifts)[:3]
    grid_count = tf.reduce_prod(grid_shape)
    ys, xs = (tf.stop_gradient(tf.reshape(part, [part.shape[0], grid_count])) for part in (ys, xs))
    # The maps are read as a table with one row for each image, cell and group.
    origins = tf.range(batch_size)[:, None, None] * height * width * groups + tf.range(groups)
    origins = tf.reshape(tf.broadcast_to(origins, grid_shape), [grid_count])

    @tf.custom_gradient
    def sample_table(table: tf.Tensor, shifts: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        y = _compute_taps(ys + shifts[:, 0], height, extend_edges)
        x = _compute_taps(xs + shifts[:, 1], width, extend_edges)
        rows = _transpose_to_grid_major(
            (origins + y.cells * width * groups)[:, None] + x.cells * groups
        )
        grid_indices = tf.broadcast_to(tf.range(grid_count)[:, None], tf.shape(rows))
        indices = tf.stack([tf.reshape(grid_indices, [-1]), tf.reshape(rows, [-1])], axis=1)
        indices = tf.cast(indices, tf.int64)
        shape = tf.cast([grid_count, tf.shape(table)[0]], tf.int64)

        def build_matrix(along_y: tf.Tensor, along_x: tf.Tensor) -> tf.SparseTensor:
            values = tf.reshape(_transpose_to_grid_major(along_y[:, None] * along_x), [-1])
            return tf.SparseTensor(indices, values, shape)

        weights = build_matrix(y.weights, x.weights)

        def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            upstream = tf.convert_to_tensor(upstream)
            shift_gradients = [
                tf.reduce_sum(upstream * tf.sparse.sparse_dense_matmul(slopes, table), axis=1)
                for slopes in (build_matrix(y.slopes, x.weights), build_matrix(y.weights, x.slopes))
            ]
            table_gradient = tf.sparse.sparse_dense_matmul(weights, upstream, adjoint_a=True)
            return table_gradient, tf.stack(shift_gradients, axis=1)

        return tf.sparse.sparse_dense_matmul(weights, table), compute_gradients

    means = sample_table(
        tf.reshape(tf.cast(maps, dtype), [-1, channels]),
        tf.reshape(tf.cast(shifts, dtype), [-1, 2]),
    )
    return tf.cast(tf.reshape(means, [*tf.unstack(grid_shape), channels]), maps.dtype)


def _transpose_to_grid_major(pairs: tf.Tensor) -> tf.Tensor:
    """Turns [T, T, N], which broadcasts quickly, into [N, T * T], which multiplies quickly."""
    return tf.transpose(tf.reshape(pairs, [pairs.shape[0] * pairs.shape[1], tf.shape(pairs)[2]]))


def _compute_taps(positions: tf.Tensor, size: tf.Tensor, extend_edges: bool) -> _Taps:
    """The two cells around each of the positions [S, N], weighted for a mean over S."""
    last = tf.cast(size - 1, positions.dtype)
    lower = tf.floor(positions)
    fraction = positions - lower
    cells = tf.concat([lower, lower + 1], axis=0)
    if extend_edges:
        in_bounds = tf.tile((positions >= -1) & (positions <= last + 1), [2, 1])
    else:
        in_bounds = (cells >= 0) & (cells <= last)
    scale = tf.cast(in_bounds, positions.dtype) / positions.shape[0]
    ones = tf.ones_like(fraction)
    return _Taps(
        # Clipped as integers, so that even a position that is not finite stays inside the table.
        cells=tf.clip_by_value(tf.cast(cells, tf.int32), 0, size - 1),
        weights=scale * tf.concat([1 - fraction, fraction], axis=0),
        slopes=scale * tf.concat([-ones, ones], axis=0),
    )
