"""Sparse evaluation of the RPN, at the cells that its loss samples or a coarse search selects."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from ctx_tf.ops.batching import MASKED_LOGIT, gather_rows, select_top_k

# The rows and columns of a 3x3 window, relative to its center and in a kernel's order.
_ROW_OFFSETS = (-1, -1, -1, 0, 0, 0, 1, 1, 1)
_COLUMN_OFFSETS = (-1, 0, 1) * 3


class WindowReader:
    """Gathers the inputs of a 3x3 convolution at single cells of maps [B, H, W, C].

    Cell indices are row-major, and continue from one map to the next.
    """

    def __init__(self, maps: Sequence[tf.Tensor]) -> None:
        self._heights, self._widths = tf.unstack([tf.shape(x)[1:3] for x in maps], 2, axis=1)
        self._starts = tf.cumsum(self._heights * self._widths, exclusive=True)
        rows = [tf.reshape(x, [tf.shape(x)[0], -1, x.shape[-1]]) for x in maps]
        self._zeros_and_cells = tf.concat([tf.zeros_like(rows[0][:, :1]), *rows], axis=1)

    def __call__(self, cells: tf.Tensor) -> tf.Tensor:
        """From cells [B, N] to [B, N, 9 * C], with zeros outside a map."""
        cells = cells[..., tf.newaxis]
        map_indices = tf.reduce_sum(tf.cast(cells >= self._starts[1:], tf.int32), -1, keepdims=True)
        start, height, width = (
            tf.gather(x, map_indices) for x in (self._starts, self._heights, self._widths)
        )
        rows, columns = (
            (cells - start) // width + _ROW_OFFSETS,
            (cells - start) % width + _COLUMN_OFFSETS,
        )
        in_bounds = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        windows = gather_rows(
            self._zeros_and_cells, tf.where(in_bounds, 1 + start + rows * width + columns, 0)
        )
        return tf.reshape(windows, [tf.shape(cells)[0], -1, len(_ROW_OFFSETS) * windows.shape[-1]])


def select_top_blocks(
    score_cells: Callable[[tf.Tensor], tf.Tensor], valid: tf.Tensor, count: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Tiles a map with 3x3 blocks, and selects the `count` whose centers score highest.

    Anchors are several cells wide, so a block's other cells score about as its center does.

    Args:
        score_cells: maps cells [B, N] to the highest logit [B, N] of their anchors.
        valid: bool [B, H, W], false for the padding below and to the right of an image.

    Returns:
        The blocks' cells [B, 9 * count], and their validity mask.
    """
    batch_size, height, width = tf.unstack(tf.shape(valid))
    last_row, last_column = (
        tf.reduce_sum(tf.cast(edge, tf.int32), axis=1)[:, tf.newaxis, tf.newaxis] - 1
        for edge in (valid[:, :, 0], valid[:, 0])
    )
    centers = tf.meshgrid(tf.range(1, height + 1, 3), tf.range(1, width + 1, 3), indexing="ij")
    rows, columns = (tf.tile(tf.reshape(x, [1, -1, 1]), [batch_size, 1, 1]) for x in centers)

    def clip_to_image(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        cells = tf.minimum(rows, last_row) * width + tf.minimum(columns, last_column)
        return tf.reshape(cells, [batch_size, -1])

    def is_in_image(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        return tf.reshape((rows <= last_row) & (columns <= last_column), [batch_size, -1])

    scores = score_cells(clip_to_image(rows, columns))
    scores = tf.where(is_in_image(rows - 1, columns - 1), scores, MASKED_LOGIT)
    rows, columns = gather_rows((rows, columns), select_top_k(scores, count)[1])
    rows, columns = rows + _ROW_OFFSETS, columns + _COLUMN_OFFSETS
    return clip_to_image(rows, columns), is_in_image(rows, columns)
