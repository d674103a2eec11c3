"""The tiles that cover a large image, and the boxes that each of them is responsible for.

Boxes are ymin, xmin, ymax, xmax in the decoded image's pixels, unless stated otherwise.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ctx_tf.ops.preprocessing import Preprocessor

# Each level has a quarter of the next one's resolution. 15 levels span every int32 size.
_LEVEL_DIVISORS = 4 ** np.arange(14, -1, -1, dtype=np.int32)[:, np.newaxis]
# The tolerances for a detector's localization error, as fractions of the overlap.
_BORDER_MARGIN = 1 / 16
_CENTER_TOLERANCE = 1 / 8
_MIN_COARSE_SIZE = 5 / 8
# The box of a cut object may stop this fraction of its side before the border, beyond the margin.
_BOX_MARGIN = 0.1
# Pixels read for each side of a tile's pixel. It bounds the memory that a coarse tile needs.
_MAX_SAMPLES = 4
_UNBOUNDED = 2.0**31


class Tile(NamedTuple):
    start: tf.Tensor  # int32 [2]: the top left corner of the window that it shows.
    window_size: tf.Tensor  # int32 [2]
    size: tf.Tensor  # int32 [2]: what the window is resized to.
    box_limits: tf.Tensor  # [4]: a box that reaches them may be cut by a border within the image.
    center_limits: tf.Tensor  # [4]: a box centered beyond them is nearer to another tile's center.
    min_box_size: tf.Tensor  # [2]: a box below both sides lies whole within a finer tile.

    def map_boxes(self, boxes: tf.Tensor) -> tf.Tensor:
        """Maps boxes [..., 4] from the tile's pixels to the image's."""
        scale = _to_float(self.window_size) / _to_float(self.size)
        return boxes * tf.tile(scale, [2]) + tf.tile(_to_float(self.start), [2])

    def clip_boxes(self, boxes: tf.Tensor) -> tf.Tensor:
        """The part of each box [..., 4] that the tile shows."""
        start, end = (
            tf.tile(_to_float(x), [2]) for x in (self.start, self.start + self.window_size)
        )
        return tf.minimum(tf.maximum(boxes, start), end)

    def owns_boxes(self, boxes: tf.Tensor) -> tf.Tensor:
        """bool [...]: whether the tile is responsible for each box [..., 4].

        Every object has such a tile, and it shows the object whole. An object has several if it is
        close to one of the limits.
        """
        start, end = boxes[..., :2], boxes[..., 2:]
        center, margin = (start + end) / 2, (end - start) * _BOX_MARGIN
        is_whole = (start - margin > self.box_limits[:2]) & (end + margin < self.box_limits[2:])
        is_central = (center >= self.center_limits[:2]) & (center <= self.center_limits[2:])
        is_large = tf.reduce_any(end - start >= self.min_box_size, axis=-1)
        return tf.reduce_all(is_whole & is_central, axis=-1) & is_large


class TilePyramid:
    """Levels of evenly spaced tiles, from the whole image to the tiles at its tiled size.

    An object that is larger than the overlap may be cut in every tile of a level, so a coarser
    level is responsible for it. An image that fits in one tile has that tile alone.

    Args:
        pixels: uint8 [h, w, 3].
        image_size: int32 [2], larger than h and w if the image was decoded at a reduced size.
        overlap: The minimum overlap of adjacent tiles, as a fraction of their side.
    """

    def __init__(
        self, pixels: tf.Tensor, image_size: tf.Tensor, preprocessor: Preprocessor, overlap: float
    ) -> None:
        self._preprocessor = preprocessor
        self._flat_pixels = tf.reshape(pixels, [-1, 3])
        self._size = size = tf.shape(pixels)[:2]
        tile_size = preprocessor.compute_tile_size(image_size)
        reduced_sizes = _divide_up(preprocessor.compute_tiled_size(image_size), _LEVEL_DIVISORS)
        level_sizes = tf.concat([[preprocessor.compute_target_size(image_size)], reduced_sizes], 0)
        is_used = tf.concat([[True], tf.reduce_any(reduced_sizes > tile_size, axis=1)], 0)

        # Each of these is [level count, 2].
        self._tile_sizes = tf.minimum(level_sizes, tile_size)
        self._window_sizes = _multiply_divide(self._tile_sizes, size, level_sizes)
        self._min_overlaps = tf.math.ceil(_to_float(self._window_sizes) * overlap)
        max_strides = tf.maximum(self._window_sizes - tf.cast(self._min_overlaps, tf.int32), 1)
        self._grid_sizes = _divide_up(size - self._window_sizes, max_strides) + 1
        strides = _divide_up(size - self._window_sizes, tf.maximum(self._grid_sizes - 1, 1))
        overlaps = _to_float(self._window_sizes - strides)
        self._overlaps = tf.where(self._grid_sizes > 1, overlaps, _UNBOUNDED)

        counts = self._grid_sizes[:, 0] * self._grid_sizes[:, 1] * tf.cast(is_used, tf.int32)
        self._level_ends = tf.cumsum(counts)
        self.tile_count = tf.reduce_sum(counts)

    def get_tile(self, index: tf.Tensor | int) -> Tile:
        """Tiles are ordered from the coarsest level to the finest."""
        level = self._find_level(index)
        level_end = tf.gather(self._level_ends, level)
        size, window_size, grid_size, overlap, min_overlap = (
            tf.gather(table, level)
            for table in (
                self._tile_sizes,
                self._window_sizes,
                self._grid_sizes,
                self._overlaps,
                self._min_overlaps,
            )
        )
        position = index - level_end + grid_size[0] * grid_size[1]
        cell = tf.stack([position // grid_size[1], position % grid_size[1]])
        start = _multiply_divide(cell, self._size - window_size, tf.maximum(grid_size - 1, 1))
        window = _to_float(tf.concat([start, start + window_size], 0))
        is_interior = tf.concat([cell > 0, cell < grid_size - 1], 0)

        def inset_window(distance: tf.Tensor) -> tf.Tensor:
            distances = tf.where(is_interior, tf.tile(distance, [2]), -_UNBOUNDED)
            return window + distances * [1.0, 1.0, -1.0, -1.0]

        # The finest level is followed by an overlap of 0, so it keeps boxes of every size.
        finer_overlap = tf.gather(
            tf.pad(self._overlaps, [[0, 1], [0, 0]]), self._find_level(level_end)
        )
        return Tile(
            start=start,
            window_size=window_size,
            size=size,
            box_limits=inset_window(min_overlap * _BORDER_MARGIN),
            center_limits=inset_window(overlap / 2 - min_overlap * _CENTER_TOLERANCE),
            min_box_size=finer_overlap * _MIN_COARSE_SIZE,
        )

    def crop_tile(self, tile: Tile) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the arguments of `Detector.detect` for a batch of this one tile."""
        counts = tf.minimum(tile.window_size, _MAX_SAMPLES * tile.size)
        rows, columns = (
            tile.start[axis]
            + _multiply_divide(
                2 * tf.range(counts[axis]) + 1, tile.window_size[axis], 2 * counts[axis]
            )
            for axis in range(2)
        )
        pixels = tf.gather(self._flat_pixels, tf.expand_dims(rows * self._size[1], 1) + columns)
        image = self._preprocessor(pixels, tile.size)
        return tf.expand_dims(image, 0), tf.expand_dims(_to_float(tile.size), 0)

    def _find_level(self, index: tf.Tensor | int) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(self._level_ends <= index, tf.int32))


def _to_float(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(values, tf.float32)


def _divide_up(dividend: tf.Tensor, divisor: tf.Tensor | np.ndarray) -> tf.Tensor:
    return (dividend + divisor - 1) // divisor


def _multiply_divide(values: tf.Tensor, numerator: tf.Tensor, denominator: tf.Tensor) -> tf.Tensor:
    """`values * numerator // denominator` for int32 tensors whose product may overflow."""
    product = tf.cast(values, tf.int64) * tf.cast(numerator, tf.int64)
    return tf.cast(product // tf.cast(denominator, tf.int64), tf.int32)
