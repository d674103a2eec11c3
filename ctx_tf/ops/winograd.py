"""Winograd's 3x3 convolution (Lavin and Gray, CVPR 2016), which TensorFlow lacks on x86 CPUs.

A tile of 5x5 outputs takes 49 products for each pair of channels, instead of 225. The input window
and the kernel are evaluated as polynomials at a few points, where convolution is multiplication.
"""

import numpy as np
import tensorflow as tf

_INTERPOLATION_POINTS = (0, 1, -1, 0.5, -0.5, 2)  # Infinity is the last.
_MAX_TILE_SIZE = 5  # Larger tiles are no faster, and have a larger rounding error.


def convolve(features: tf.Tensor, kernel: tf.Tensor, tile_size: int = _MAX_TILE_SIZE) -> tf.Tensor:
    """Equals `conv2d(features, kernel, 1, "SAME")` for float32 [B, H, W, C] and [3, 3, C, D].

    Its error is about 1e-4 of the outputs' scale at worst, and far too large in half precision.
    Its gradients save the same share of the products.
    """
    channels, filters = kernel.shape[2:]
    window_size = tile_size + 2
    paddings, input_indices, output_indices = _compute_layout(tf.shape(features), tile_size)
    # Gathering whole cells by flat index is faster than transposing them.
    windows = tf.gather(tf.reshape(tf.pad(features, paddings), [-1, channels]), input_indices)

    window_matrix = np.linalg.inv(_create_vandermonde(window_size, window_size)).T
    window_values = _transform_2d(window_matrix, windows)
    kernel_values = _transform_2d(_create_vandermonde(window_size, 3), kernel)
    products = tf.reshape(window_values, [window_size**2, -1, channels]) @ tf.reshape(
        kernel_values, [window_size**2, channels, filters]
    )
    tiles = _transform_2d(_create_vandermonde(window_size, tile_size).T, products)
    outputs = tf.gather(tf.reshape(tiles, [-1, filters]), output_indices)
    return tf.ensure_shape(outputs, [*features.shape[:3], filters])


@tf.function(autograph=False)  # It has most of the operations, and is traced once for all layers.
def _compute_layout(shape: tf.Tensor, tile_size: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Divides maps of `shape` (B, H, W, C) into T tiles.

    Returns:
        The maps' paddings [4, 2], the flat indices [window, window, T] of each tile's inputs in the
        padded maps, and the flat indices [B, H, W] of the outputs in [tile_size, tile_size, T].
    """
    batch_size, height, width, _ = tf.unstack(shape)
    tiled_height, tiled_width = height + -height % tile_size, width + -width % tile_size
    paddings = [[0, 0], [1, 1 + tiled_height - height], [1, 1 + tiled_width - width], [0, 0]]
    cells = _create_flat_indices([batch_size, tiled_height + 2, tiled_width + 2])
    corners = cells[:, :-2:tile_size, :-2:tile_size]
    steps = tf.range(tile_size + 2)
    offsets = steps[:, None] * (tiled_width + 2) + steps
    input_indices = offsets[..., None] + tf.reshape(corners, [-1])

    indices = _create_flat_indices([tile_size, tile_size, *tf.unstack(tf.shape(corners))])
    indices = tf.transpose(indices, [2, 3, 0, 4, 1])
    indices = tf.reshape(indices, [batch_size, tiled_height, tiled_width])
    return tf.stack(paddings), input_indices, indices[:, :height, :width]


def _create_vandermonde(point_count: int, term_count: int) -> np.ndarray:
    """The matrix [point_count, term_count] from a polynomial's coefficients to its values."""
    finite_rows = np.vander(_INTERPOLATION_POINTS[: point_count - 1], term_count, increasing=True)
    return np.vstack([finite_rows, np.eye(term_count)[-1]])


def _transform_2d(matrix: np.ndarray, squares: tf.Tensor) -> tf.Tensor:
    """Applies `matrix` [m, n] to the rows and columns of `squares` [n, n, ...]: [m * m, rest]."""
    kronecker = np.kron(matrix, matrix).astype(np.float32)
    return tf.matmul(kronecker, tf.reshape(squares, [kronecker.shape[1], -1]))


def _create_flat_indices(shape: list) -> tf.Tensor:
    return tf.reshape(tf.range(tf.reduce_prod(shape)), shape)
