"""Context refinement (Chen, Huang and Tao, ECCV 2018), for all regions in one parallel pass.

    context of i    R_i  = { j : IoU(b_i, b_j) > tau }, which includes i
    weight          w_ji = [l_j == l_i] * s_j * IoU(b_i, b_j)
    context vector  v_ji = [ v_j, (b_j - b_i) / size of b_i, class scores of j ]
    fused context   c_i  = sum_j w_ji v_ji / sum_j w_ji

A region's label l and score s are the argmax and the maximum of its class scores. Gradients reach
the features and class scores within v_ji, but not the weights or the boxes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from ctx_tf.ops.boxes import aligned_iou
from ctx_tf.ops.neighbor_search import Block, NeighborSearch, check_tau, find_neighbors
from ctx_tf.ops.neighbor_tiles import create_lookup

# Lower scores are raised to this, so a context whose scores are all zero is weighted by IoU alone.
_MIN_SCORE = 1e-12
# Neighbors' edges deviate by about a tenth of a box's size.
_SPREAD_SCALE = 10.0
_STATISTIC_COUNT = 7


class _ContextLayer(tf_keras.layers.Layer):
    """The selection of neighbors and their weighted mean, which both layers share."""

    def __init__(self, tau: float = 0.5, use_neighbours: bool = True, **kwargs: Any):
        # Autocasting would round boxes and scores to half precision.
        super().__init__(autocast=False, **kwargs)
        check_tau(tau)
        self.tau = tau
        self.use_neighbours = use_neighbours

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "tau": self.tau, "use_neighbours": self.use_neighbours}

    def neighbourhoods(
        self, boxes: tf.Tensor, class_scores: tf.Tensor, valid: tf.Tensor | None = None
    ) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """Each region's context as indices [B, M, None], and their weights, which sum to 1.

        Unlike a call of the layer, this lists every pair, so its memory grows with their number.
        """
        boxes = tf.cast(boxes, tf.float32)
        valid = _get_valid_mask(valid, boxes)
        labels, scores = _compute_labels_and_scores(class_scores, valid)
        count = tf.shape(boxes, tf.int64)[1]
        if not self.use_neighbours:
            labels = tf.broadcast_to(tf.range(count), tf.shape(valid))
        indices = find_neighbors(boxes, labels, valid, self.tau)
        regions = indices.values.value_rowids()
        neighbors = regions // count * count + tf.cast(indices.flat_values, tf.int64)
        gather_boxes = create_lookup(boxes)
        iou = aligned_iou(gather_boxes(regions), gather_boxes(neighbors))
        weights = create_lookup(scores)(neighbors) * tf.where(
            tf.equal(regions, neighbors), 1.0, iou
        )
        totals = tf.math.unsorted_segment_sum(weights, regions, tf.size(valid))
        return indices, indices.with_flat_values(weights / tf.gather(totals, regions))

    @tf.autograph.experimental.do_not_convert  # Nothing here needs it, and it slows tracing.
    def _fuse_context(
        self,
        values: tf.Tensor,
        boxes: tf.Tensor,
        class_scores: tf.Tensor,
        valid: tf.Tensor | None,
        statistics: bool = False,
        max_regions: int | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Weighted means over each context, in float32.

        Returns:
            The mean of values [B, M, D], and the mean offset [B, M, 4], followed by the seven
            statistics if `statistics` is true.
        """
        values, valid = tf.cast(values, tf.float32), _get_valid_mask(valid, boxes)
        labels, scores = _compute_labels_and_scores(class_scores, valid)
        weight = scores[..., None]
        if not self.use_neighbours:
            offsets = tf.zeros_like(boxes, tf.float32)
            if not statistics:
                return values, offsets
            zeros = tf.zeros_like(weight)
            return values, _build_statistics(offsets, offsets, zeros, weight, zeros)

        search = NeighborSearch(boxes, labels, valid, self.tau, max_regions)
        boxes = search.boxes
        # An offset is a small difference between large means, and GPUs may multiply matrices with
        # 10 bits of precision. Summing in a coarse and a fine part keeps it accurate.
        exact = tf.concat([weight, weight * boxes], -1)
        coarse = tf.cast(tf.cast(exact, tf.bfloat16), tf.float32)
        terms = tf.concat([weight * values, coarse, exact - coarse], -1)
        sums, measures = _sum_over_neighbors(search, terms, scores if statistics else None)
        sums += terms * tf.cast(~search.searched, tf.float32)[..., None]  # Isolated regions.
        value_sums, coarse, fine = tf.split(sums, [values.shape[-1], 5, 5], -1)
        total, edge_sums = tf.split(tf.stop_gradient(coarse + fine), [1, 4], -1)

        size = tf.tile(boxes[..., 2:] - boxes[..., :2], [1, 1, 2])
        geometry = offsets = tf.math.divide_no_nan(edge_sums / total - boxes, size)
        if statistics:
            square_sums, neighbor_count, max_higher_scored_iou = tf.split(measures, [4, 1, 1], -1)
            mean_squares = tf.math.divide_no_nan(square_sums / total, tf.square(size))
            geometry = _build_statistics(
                offsets, mean_squares, neighbor_count, total, max_higher_scored_iou
            )
        return value_sums / total, geometry


@tf_keras.utils.register_keras_serializable("ctx_tf")
class ContextFusion(_ContextLayer):
    """The fused context of each region. It has no weights.

    Args:
        tau: the IoU that a neighbor must exceed.
        use_neighbours: if false, each region's context is itself alone. It may be changed later;
            a `tf.function` that was already traced keeps the old value.

    Call arguments:
        features: [B, M, C].
        boxes: [B, M, 4].
        class_scores: [B, M, K], foreground probabilities.
        valid: bool [B, M], false for padding.

    Returns:
        [B, M, C + 4 + K] in the layer's compute type, zero for padding.
    """

    def call(
        self,
        features: tf.Tensor,
        boxes: tf.Tensor,
        class_scores: tf.Tensor,
        valid: tf.Tensor | None = None,
    ) -> tf.Tensor:
        values = _concat_masked([features, class_scores], tf.float32, valid)
        means, offsets = self._fuse_context(values, boxes, class_scores, valid)
        features, scores = tf.split(means, [features.shape[-1], class_scores.shape[-1]], -1)
        return _concat_masked([features, offsets, scores], self.compute_dtype)


@tf_keras.utils.register_keras_serializable("ctx_tf")
class ContextRefinement(_ContextLayer):
    """Predicts corrections for each region from the region and its fused context.

    Args:
        num_outputs: the number of corrections per region. All are initially zero.
        hidden_units: the widths of the ReLU layers before the last layer.
        context_units: if given, neighbors' features are projected to this width first.
        statistics: adds seven inputs that describe the context: the spread of each of its four
            edges, its size, the sum of its weights, and the highest IoU with a higher-scored
            neighbor.
        tau, use_neighbours: as for `ContextFusion`.

    Call arguments:
        features, boxes, class_scores, valid: as for `ContextFusion`.
        extra: [B, M, E], further inputs that a region does not share with its neighbors.
        max_regions: a bound on M, where M varies. If it is small, the graph needs no tiled search
            and is faster to trace and load.

    Returns:
        float32 [B, M, num_outputs], zero for padding.
    """

    def __init__(
        self,
        num_outputs: int,
        hidden_units: Sequence[int] = (),
        context_units: int | None = None,
        statistics: bool = False,
        tau: float = 0.5,
        use_neighbours: bool = True,
        **kwargs: Any,
    ):
        super().__init__(tau, use_neighbours, **kwargs)
        self.num_outputs = num_outputs
        self.hidden_units = tuple(hidden_units)
        self.context_units = context_units
        self.statistics = statistics

        def build_dense(depth: int, name: str, use_bias: bool = True) -> tf_keras.layers.Dense:
            is_last = depth == len(self.hidden_units)
            return tf_keras.layers.Dense(
                num_outputs if is_last else self.hidden_units[depth],
                use_bias=use_bias,
                kernel_initializer="zeros" if is_last else "glorot_uniform",
                dtype="float32" if is_last else self.dtype_policy,
                name=name,
            )

        self.projection = None
        if context_units is not None:
            self.projection = tf_keras.layers.Dense(
                context_units, use_bias=False, dtype=self.dtype_policy, name="projection"
            )
        # The first layer is split by input, so that the context's part can run before the mean.
        self.from_region = build_dense(0, "from_region")
        self.from_context = build_dense(0, "from_context", use_bias=False)
        self.later_layers = [
            build_dense(i, f"dense_{i}") for i in range(1, len(self.hidden_units) + 1)
        ]

    @property
    def geometry_width(self) -> int:
        """The inputs of `from_region` between a region's class scores and its `extra` inputs."""
        return 4 + (_STATISTIC_COUNT if self.statistics else 0)

    def call(
        self,
        features: tf.Tensor,
        boxes: tf.Tensor,
        class_scores: tf.Tensor,
        valid: tf.Tensor | None = None,
        extra: tf.Tensor | None = None,
        max_regions: int | None = None,
    ) -> tf.Tensor:
        dtype = self.from_region.compute_dtype
        region = shared = _concat_masked([features, class_scores], dtype, valid)
        if self.projection is not None:
            features, scores = tf.split(region, [features.shape[-1], class_scores.shape[-1]], -1)
            shared = _concat_masked([self.projection(features), scores], dtype)

        # A linear map commutes with a weighted mean, so average whichever side is narrower.
        project_first = self.from_context.units < shared.shape[-1]
        if project_first:
            shared = self.from_context(shared)
        context, geometry = self._fuse_context(
            shared, boxes, class_scores, valid, self.statistics, max_regions
        )
        if not project_first:
            context = self.from_context(context)

        inputs = [region, geometry] + (
            [] if extra is None else [_concat_masked([extra], dtype, valid)]
        )
        outputs = self.from_region(_concat_masked(inputs, dtype)) + tf.cast(context, dtype)
        for layer in self.later_layers:
            outputs = layer(tf.nn.relu(outputs))
        return _concat_masked([outputs], tf.float32, valid)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_outputs": self.num_outputs,
            "hidden_units": list(self.hidden_units),
            "context_units": self.context_units,
            "statistics": self.statistics,
        }


def _sum_over_neighbors(
    search: NeighborSearch, terms: tf.Tensor, scores: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each region's sum of its neighbors' terms [B, M, D], weighted by IoU.

    Given scores [B, M], the same pass also takes the measures [B, M, 6] of `_measure_neighbors`.
    """
    width = terms.shape[-1]

    def sum_terms(terms: tf.Tensor, scores: tf.Tensor | None = None) -> tf.Tensor:
        gather_terms = create_lookup(terms)
        if scores is None:
            return search.map_blocks(
                lambda block: block.iou @ gather_terms(block.candidates), width
            )
        gather_regions = create_lookup(tf.concat([search.boxes, scores[..., None]], -1))
        return search.map_blocks(
            lambda block: tf.concat(
                [
                    block.iou @ gather_terms(block.candidates),
                    _measure_neighbors(block, gather_regions),
                ],
                -1,
            ),
            width + 6,
        )

    @tf.custom_gradient
    def sum_with_gradient(terms: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        # IoU is symmetric, so the gradient is the same sum again, and no block need be kept.
        return sum_terms(terms, scores), lambda upstream: sum_terms(upstream[..., :width])

    results = sum_with_gradient(terms)
    return results[..., :width], tf.stop_gradient(results[..., width:])


def _measure_neighbors(block: Block, gather_regions: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Measures [N, T, 6] of each region's neighbors, given a lookup of boxes and scores.

    They are the weighted sum of each edge's squared distance, the number of neighbors, and the
    highest IoU with a higher-scored one.
    """
    *own_edges, own_scores = tf.unstack(gather_regions(block.regions)[:, :, None], axis=-1)
    *edges, scores = tf.unstack(gather_regions(block.candidates)[:, None], axis=-1)
    weights = block.iou * scores
    squares = [tf.math.squared_difference(*pair) for pair in zip(own_edges, edges, strict=True)]
    sums = [tf.reduce_sum(x, -1) for x in (*(weights * s for s in squares), tf.sign(block.iou))]
    max_higher_scored_iou = tf.reduce_max(block.iou * tf.cast(scores > own_scores, tf.float32), -1)
    return tf.stack([*sums, max_higher_scored_iou], -1)


def _build_statistics(
    offsets: tf.Tensor,
    mean_squares: tf.Tensor,
    neighbor_count: tf.Tensor,
    total: tf.Tensor,
    max_higher_scored_iou: tf.Tensor,
) -> tf.Tensor:
    """The mean offset and the statistics [B, M, 11], the latter scaled to about 1."""
    spread = tf.sqrt(tf.nn.relu(mean_squares - tf.square(offsets))) * _SPREAD_SCALE
    size, mass = tf.math.log(tf.maximum(neighbor_count, 1.0)) / 2, tf.math.log1p(total) / 2
    return tf.concat([offsets, spread, size, mass, max_higher_scored_iou], -1)


def _compute_labels_and_scores(
    class_scores: tf.Tensor, valid: tf.Tensor
) -> tuple[tf.Tensor | None, tf.Tensor]:
    class_scores = tf.stop_gradient(tf.cast(class_scores, tf.float32))
    labels = None if class_scores.shape[-1] == 1 else tf.argmax(class_scores, -1)
    scores = tf.reduce_max(class_scores, -1)
    return labels, tf.where(valid & (scores > _MIN_SCORE), scores, _MIN_SCORE)


def _get_valid_mask(valid: tf.Tensor | None, boxes: tf.Tensor) -> tf.Tensor:
    return tf.ones(tf.shape(boxes)[:2], tf.bool) if valid is None else tf.cast(valid, tf.bool)


def _concat_masked(
    parts: list[tf.Tensor], dtype: tf.DType, valid: tf.Tensor | None = None
) -> tf.Tensor:
    """Concatenates parts [B, M, ...] as `dtype`, with zeros where `valid` [B, M] is false."""
    joined = tf.concat([tf.cast(part, dtype) for part in parts], -1)
    if valid is None:
        return joined
    return tf.where(tf.cast(valid, tf.bool)[..., None], joined, tf.zeros([], dtype))
