"""Groups similar boxes into tiles, and lists the few regions that each tile could overlap."""

import math
from collections.abc import Callable

import tensorflow as tf

from ctx_tf.ops.boxes import edge_iou

_MAX_TILE_SIZE = 96
MAX_COORDINATE = 1e18  # Exceeds any coordinate or label, and its square is finite.


def create_lookup(values: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns a function that gathers from values [B, M, ...].

    Its indices are flat across the whole batch. Index B * M is padding, and reads as zeros.
    """
    row_shape = values.shape[2:].as_list()
    rows = tf.reshape(values, [-1, *row_shape])
    rows = tf.concat([rows, tf.zeros([1, *row_shape], values.dtype)], 0)
    return lambda indices: tf.gather(rows, indices)


def compute_region_indices(values: tf.Tensor) -> tf.Tensor:
    """The index [B, M] by which `create_lookup` finds each of values [B, M, ...]."""
    batch_size, count = tf.unstack(tf.shape(values)[:2])
    return tf.reshape(tf.range(batch_size * count), [batch_size, count])


def split_into_tiles(boxes: tf.Tensor, labels: tf.Tensor | None) -> tf.Tensor:
    """Halves each image's regions until the parts are small, as a k-d tree does.

    Each split is by label, then by the edge that varies most. It affects speed, never a result.

    Args:
        boxes: [B, M, 4], finite.
        labels: float32 [B, M], or None.

    Returns:
        Indices [B, tiles, T] for `create_lookup`: every region once, then padding.
    """
    batch_size, count = tf.unstack(tf.shape(boxes)[:2])
    depth = tf.math.ceil(tf.math.log(tf.cast(count, tf.float32) / _MAX_TILE_SIZE) / math.log(2))
    leaf_count = tf.bitwise.left_shift(1, tf.maximum(tf.cast(depth, tf.int32), 0))
    padding = -count % leaf_count
    regions = tf.pad(
        compute_region_indices(boxes), [[0, 0], [0, padding]], constant_values=batch_size * count
    )
    # Scaled so that a step in the label outweighs any difference between edges.
    edges = tf.math.divide_no_nan(boxes, 4 * tf.reduce_max(tf.abs(boxes), [1, 2], keepdims=True))
    keys = edges if labels is None else edges + labels[..., None]
    keys = tf.pad(tf.reshape(keys, [-1]), [[0, 4]])  # Four per region, then the padding's.
    gather_edges = create_lookup(edges)

    def split_in_half(parts: tf.Tensor, regions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        size = (count + padding) // parts
        rows = tf.reshape(regions, [-1, size])
        sample = gather_edges(rows[:, :: size // 16])
        spread = tf.math.squared_difference(sample, tf.reduce_mean(sample, 1, keepdims=True))
        edge = tf.argmax(tf.reduce_sum(spread, 1), -1, tf.int32)
        order = tf.math.top_k(tf.gather(keys, 4 * rows + edge[:, None]), size).indices
        return 2 * parts, tf.reshape(tf.gather(rows, order, batch_dims=1), [-1])

    _, regions = tf.while_loop(
        lambda parts, _: parts < leaf_count,
        split_in_half,
        (1, tf.reshape(regions, [-1])),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None])),
    )
    return tf.reshape(regions, [batch_size, leaf_count, (count + padding) // leaf_count])


def find_candidates(
    tiles: tf.Tensor, boxes: tf.Tensor, labels: tf.Tensor | None, searched: tf.Tensor, tau: float
) -> tf.RaggedTensor:
    """Excludes regions that no member of a tile can have as a neighbor.

    Args:
        tiles: [B, tiles, T], from `split_into_tiles`.
        boxes: [B, M, 4], zero where not searched.
        labels: float32 [B, M], or None.
        searched: bool [B, M].
        tau: the IoU that a neighbor must exceed.

    Returns:
        The regions that remain, as indices [B * tiles, None] for `create_lookup`.
    """
    batch_size, tiles_per_image, _ = tf.unstack(tf.shape(tiles))
    count = tf.shape(boxes)[1]
    exclusion = MAX_COORDINATE * (1 - create_lookup(tf.cast(searched, tf.float32))(tiles))

    def clip_to_tile_range(values: tf.Tensor) -> tf.Tensor:
        """Clips values [B, M] to the range that each tile spans: [B, tiles, M]."""
        members = create_lookup(values)(tiles)
        low = tf.reduce_min(members + exclusion, -1, keepdims=True)
        high = tf.reduce_max(members - exclusion, -1, keepdims=True)
        return tf.minimum(tf.maximum(values[:, None], low), high)

    # IoU never falls as an edge of one box moves towards the same edge of the other. So no member
    # overlaps a region more than the box made of the tile's nearest edges does.
    edges = tf.unstack(boxes, axis=-1)
    bound = edge_iou(
        [clip_to_tile_range(edge) for edge in edges], [edge[:, None] for edge in edges]
    )
    possible = bound > tau * 0.999  # The margin covers rounding.
    if labels is not None:
        possible &= tf.equal(clip_to_tile_range(labels), labels[:, None])

    pairs = tf.where(tf.reshape(possible, [batch_size * tiles_per_image, count]))
    tile, region = tf.unstack(tf.cast(pairs, tf.int32), axis=1)
    starts = tf.searchsorted(tile, tf.range(batch_size * tiles_per_image + 1))
    candidates = tile // tiles_per_image * count + region
    return tf.RaggedTensor.from_row_splits(candidates, starts, validate=False)
