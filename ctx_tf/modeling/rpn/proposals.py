"""From the RPN's outputs to proposals: top-k selection per level, box decoding and NMS."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from ctx_tf.losses.rpn import RPNPredictions
from ctx_tf.modeling.rpn.anchors import AnchorGenerator
from ctx_tf.modeling.rpn.head import RPNHead, RPNOutputs
from ctx_tf.modeling.rpn.sparse import WindowReader, select_top_blocks
from ctx_tf.ops.batching import MASKED_LOGIT, concat_rows, gather_rows, select_top_k
from ctx_tf.ops.box_coder import RPN_BOX_CODER
from ctx_tf.ops.boxes import has_area
from ctx_tf.ops.nms import apply_batched_nms

# How many of a level's top anchors a selected block of 3x3 cells is expected to hold.
_TOP_ANCHORS_PER_BLOCK = 5


class Candidates(NamedTuple):
    """The top anchors of each level with their deltas applied, before NMS."""

    boxes: tf.Tensor  # [B, N, 4]
    logits: tf.Tensor  # [B, N]
    levels: tf.Tensor  # [B, N]
    valid: tf.Tensor  # [B, N]
    features: tf.Tensor  # [B, N, C], the RPN's hidden features at each anchor's cell


class Proposals(NamedTuple):
    """Sorted by descending score. Padding is zero."""

    boxes: tf.Tensor  # [B, P, 4]
    scores: tf.Tensor  # [B, P]
    valid: tf.Tensor  # [B, P]


def find_candidates(
    head: RPNHead,
    maps: Mapping[int, tf.Tensor],
    anchor_generator: AnchorGenerator,
    image_sizes: tf.Tensor,
    top_k: int,
    search_finest_level: bool,
) -> tuple[RPNPredictions, Candidates]:
    """Returns the predictions for all anchors, and the `top_k` candidates of each level.

    Args:
        maps: [B, H, W, C] by level, finest first.
        search_finest_level: runs the head on only part of the finest map, which has most cells.
    """
    per_cell = anchor_generator.anchors_per_cell
    anchors, valid_masks = zip(
        *(anchor_generator(level, x, image_sizes) for level, x in maps.items()), strict=True
    )
    dense_outputs = head({level: maps[level] for level in list(maps)[search_finest_level:]})
    candidates = []
    for (level, feature_map), boxes, valid in zip(maps.items(), anchors, valid_masks, strict=True):
        if level in dense_outputs:
            outputs, searched = dense_outputs[level], None
        else:
            outputs, searched, valid = _search_level(head, feature_map, valid, per_cell, top_k)
        logits = tf.where(valid, tf.stop_gradient(outputs.logits), MASKED_LOGIT)
        logits, indices = select_top_k(logits, top_k)
        boxes = tf.gather(boxes, indices if searched is None else gather_rows(searched, indices))
        boxes = RPN_BOX_CODER.apply_deltas(boxes, gather_rows(outputs.deltas, indices), image_sizes)
        candidates.append(
            Candidates(
                boxes=boxes,
                logits=logits,
                levels=tf.fill(tf.shape(indices), level),
                valid=(logits > MASKED_LOGIT) & has_area(boxes),
                features=gather_rows(outputs.hidden, indices // per_cell),
            )
        )

    def predict_anchors(indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if not head.supports_windows:
            return gather_rows(concat_rows([x[1:] for x in dense_outputs.values()]), indices)
        # The loss samples a few hundred anchors, so its gradient need not cover whole maps.
        outputs = head.run_on_windows(WindowReader(list(maps.values()))(indices // per_cell))
        cell_starts = tf.range(tf.shape(indices)[1]) * per_cell
        return gather_rows(outputs[1:], cell_starts + indices % per_cell)

    predictions = RPNPredictions(
        tf.concat(anchors, 0)[tf.newaxis], tf.concat(valid_masks, 1), predict_anchors
    )
    return predictions, concat_rows(candidates)


def _search_level(
    head: RPNHead, feature_map: tf.Tensor, valid: tf.Tensor, per_cell: int, top_k: int
) -> tuple[RPNOutputs, tf.Tensor, tf.Tensor]:
    """Outputs that should include a map's top anchors, their indices [B, N] and validity mask."""
    read_windows, batch_size = WindowReader([feature_map]), tf.shape(valid)[0]
    valid = tf.reshape(valid[:, ::per_cell], tf.shape(feature_map)[:3])

    def score_cells(cells: tf.Tensor) -> tf.Tensor:
        logits = head.run_on_windows(read_windows(cells)).logits
        return tf.reduce_max(tf.reshape(logits, [batch_size, -1, per_cell]), axis=-1)

    cells, valid = select_top_blocks(score_cells, valid, math.ceil(top_k / _TOP_ANCHORS_PER_BLOCK))
    indices = tf.reshape(cells[..., tf.newaxis] * per_cell + tf.range(per_cell), [batch_size, -1])
    return head.run_on_windows(read_windows(cells)), indices, tf.repeat(valid, per_cell, axis=1)


def select_proposals(
    candidates: Candidates, image_sizes: tf.Tensor, iou_threshold: float, count: int
) -> Proposals:
    """Applies NMS within each level, and keeps the top `count` boxes of each image."""
    boxes, logits, levels, valid, _ = candidates
    indices, valid = apply_batched_nms(
        boxes, logits, levels, valid, image_sizes, iou_threshold, count
    )
    boxes, logits = gather_rows((boxes, tf.stop_gradient(logits)), indices)
    return Proposals(
        tf.where(valid[..., tf.newaxis], boxes, 0.0),
        tf.where(valid, tf.sigmoid(logits), 0.0),
        valid,
    )
