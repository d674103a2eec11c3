"""Exact search for the regions that overlap each region, without comparing every pair.

Similar boxes are grouped into tiles, each with a ragged list of candidates. Tiles are compared with
their candidates one block at a time, so memory does not grow with the number of overlapping pairs.
A small set is one dense block, in which each image is a tile and all its regions are candidates.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from ctx_tf.ops.boxes import MIN_AREA, box_area, pairwise_iou
from ctx_tf.ops.neighbor_tiles import (
    MAX_COORDINATE,
    compute_region_indices,
    create_lookup,
    find_candidates,
    split_into_tiles,
)

_MAX_DENSE_REGIONS = 384  # Up to this many regions per image, tiling costs more than it saves.
_PAIRS_PER_BLOCK = 1 << 18  # Fewer add thread overhead; more exceed the cache.
_VECTOR_WIDTH = 16  # Broadcasts are much faster when rows are a multiple of this.


class Block(NamedTuple):
    """N tiles of T regions, each with U candidates that include all its members' neighbors."""

    regions: tf.Tensor  # [N, T], indices for `create_lookup`
    candidates: tf.Tensor  # [N, U], likewise
    iou: tf.Tensor  # [N, T, U], zero unless the two are neighbors


class NeighborSearch:
    """Finds the pairs of valid regions that share an image and a label, with IoU above tau.

    A box that is empty or not finite is in no pair, not even with itself. The arguments are those
    of `find_neighbors`, and `max_regions`, a bound on M for graphs that do not know M itself.

    Attributes:
        searched: bool [B, M], the regions that can be in a pair.
        boxes: [B, M, 4], with zeros for the others.
    """

    def __init__(
        self,
        boxes: tf.Tensor,
        labels: tf.Tensor | None,
        valid: tf.Tensor,
        tau: float,
        max_regions: int | None = None,
    ):
        check_tau(tau)
        boxes = tf.stop_gradient(tf.cast(boxes, tf.float32))
        finite = tf.reduce_all(tf.abs(boxes) < MAX_COORDINATE, -1)
        self.searched = valid & finite & (box_area(boxes) > MIN_AREA)
        self.boxes = tf.where(self.searched[..., None], boxes, 0.0)
        self._labels = None
        if labels is not None:
            self._labels = tf.where(self.searched, tf.cast(labels, tf.float32), -1.0)
        self._tau = tau
        self._always_dense = max_regions is not None and max_regions <= _MAX_DENSE_REGIONS
        self._indices = compute_region_indices(boxes)
        self._gather_boxes = create_lookup(self.boxes)
        self._gather_labels = None if labels is None else create_lookup(self._labels)
        no_tiles = tf.zeros([0, 0], tf.int32), tf.zeros([0], tf.int32), tf.zeros([0], tf.int32)
        self._tiles, self._candidates, self._starts = self._select_by_size(
            lambda: no_tiles, self._build_tiles
        )

    def map_blocks(self, function: Callable[[Block], tf.Tensor], width: int) -> tf.Tensor:
        """Runs `function` on each block. Its float32 results [N, T, width] become [B, M, width]."""

        def map_tiled() -> tf.Tensor:
            rows = self._concat_blocks(
                lambda block: tf.reshape(function(block), [-1, width]), tf.float32, width
            )
            _, order = self._sort_tiles()
            regions = tf.reshape(tf.gather(self._tiles, order), [-1, 1])
            row_indices = tf.scatter_nd(
                regions, tf.range(tf.size(regions)), [tf.size(self._indices) + 1]
            )
            return tf.gather(rows, tf.reshape(row_indices[:-1], tf.shape(self._indices)))

        results = self._select_by_size(lambda: function(self._build_dense_block()), map_tiled)
        return tf.ensure_shape(results, [*self.boxes.shape[:2], width])

    def find_pairs(self) -> tf.Tensor:
        """Every pair [P, 2], in both directions and unsorted, as indices for `create_lookup`."""

        def find_block_pairs(block: Block) -> tf.Tensor:
            positions = tf.where(block.iou > 0)
            regions = tf.gather_nd(block.regions, positions[:, :2])
            return tf.stack([regions, tf.gather_nd(block.candidates, positions[:, ::2])], 1)

        return self._select_by_size(
            lambda: find_block_pairs(self._build_dense_block()),
            lambda: self._concat_blocks(find_block_pairs, tf.int32, 2),
        )

    def _select_by_size[Result](
        self, dense: Callable[[], Result], tiled: Callable[[], Result]
    ) -> Result:
        """Selects by the regions per image, so that a result is independent of the batch size."""
        if self._always_dense:
            return dense()
        if self.boxes.shape[1] is None:
            is_small = tf.shape(self.boxes)[1] <= _MAX_DENSE_REGIONS
            # The ONNX export finds this cond by its name, and keeps the dense branch.
            return tf.cond(is_small, dense, tiled, name="dense_or_tiled")
        return dense() if self.boxes.shape[1] <= _MAX_DENSE_REGIONS else tiled()

    def _build_tiles(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Tiles [N, T], their flat candidates with one padding index, and the row splits."""
        tiles = split_into_tiles(self.boxes, self._labels)
        candidates = find_candidates(tiles, self.boxes, self._labels, self.searched, self._tau)
        flat_candidates = tf.concat([candidates.values, [tf.size(self._indices)]], 0)
        return tf.reshape(tiles, [-1, tf.shape(tiles)[2]]), flat_candidates, candidates.row_splits

    def _sort_tiles(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Candidate counts, descending, and the tile order. Sorted blocks need less padding."""
        return tf.math.top_k(self._starts[1:] - self._starts[:-1], tf.shape(self._tiles)[0])

    def _build_dense_block(self) -> Block:
        padding = [[0, 0], [0, -tf.shape(self._indices)[1] % _VECTOR_WIDTH]]
        candidates = tf.pad(self._indices, padding, constant_values=tf.size(self._indices))
        return self._build_block(self._indices, candidates)

    def _build_block(self, regions: tf.Tensor, candidates: tf.Tensor) -> Block:
        iou = pairwise_iou(self._gather_boxes(regions), self._gather_boxes(candidates))
        is_neighbor = iou > self._tau
        if self._gather_labels is not None:
            labels = self._gather_labels(regions)[:, :, None]
            is_neighbor &= tf.equal(labels, self._gather_labels(candidates)[:, None])
        return Block(regions, candidates, iou * tf.cast(is_neighbor, tf.float32))

    def _concat_blocks(
        self, function: Callable[[Block], tf.Tensor], dtype: tf.DType, width: int
    ) -> tf.Tensor:
        """Concatenates the rows [None, width] that `function` returns for each block of tiles."""
        tile_count, tile_size = tf.unstack(tf.shape(self._tiles))
        lengths, order = self._sort_tiles()
        padded_lengths = tf.maximum(lengths + -lengths % _VECTOR_WIDTH, _VECTOR_WIDTH)
        tiles_per_block = tf.maximum(_PAIRS_PER_BLOCK // tile_size // padded_lengths, 1)
        tiles, starts = tf.gather(self._tiles, order), tf.gather(self._starts, order)[:, None]
        lengths, padding = lengths[:, None], self._starts[-1]

        def process_block(index: tf.Tensor, first: tf.Tensor, results: tf.TensorArray) -> tuple:
            last = first + tiles_per_block[first]
            slots = tf.range(padded_lengths[first])
            slots = tf.where(slots < lengths[first:last], starts[first:last] + slots, padding)
            block = self._build_block(tiles[first:last], tf.gather(self._candidates, slots))
            return index + 1, last, results.write(index, function(block))

        results = tf.TensorArray(
            dtype, 1, dynamic_size=True, infer_shape=False, element_shape=[None, width]
        ).write(0, tf.zeros([0, width], dtype))
        *_, results = tf.while_loop(
            lambda _, first, __: first < tile_count, process_block, (1, 0, results)
        )
        return results.concat()


def check_tau(tau: float) -> None:
    if not 0 <= tau < 1:
        raise ValueError(f"tau must be in [0, 1); got {tau}.")


@tf.autograph.experimental.do_not_convert
def find_neighbors(
    boxes: tf.Tensor, labels: tf.Tensor | None, valid: tf.Tensor, tau: float
) -> tf.RaggedTensor:
    """For each region, the regions of its image and label whose IoU with it is above tau.

    Args:
        boxes: [B, M, 4].
        labels: integers [B, M], or None if all regions are of one class.
        valid: bool [B, M]. Padding has no neighbors and is no region's neighbor.
        tau: in [0, 1).

    Returns:
        int32 [B, M, None], ascending indices within the image. Every valid region is its own
        neighbor, even if its box is empty.
    """
    search = NeighborSearch(boxes, labels, valid, tau)
    batch_size, count = tf.unstack(tf.shape(boxes, tf.int64)[:2])
    isolated = tf.where(tf.reshape(valid & ~search.searched, [-1]))
    pairs = tf.concat([tf.cast(search.find_pairs(), tf.int64), tf.tile(isolated, [1, 2])], 0)
    regions, neighbors = tf.unstack(pairs, axis=1)
    sorted_keys = tf.sort(regions * count + neighbors % count)
    rows = tf.RaggedTensor.from_value_rowids(
        tf.cast(sorted_keys % count, tf.int32),
        sorted_keys // count,
        batch_size * count,
        validate=False,
    )
    return tf.RaggedTensor.from_uniform_row_length(rows, count, batch_size, validate=False)
