"""Runs a detector on each tile of a large image, and merges the detections."""

from collections.abc import Callable

import tensorflow as tf

from ctx_tf.configs import schema
from ctx_tf.ops.batching import compute_capacity, concat_rows, gather_rows, select_top_k
from ctx_tf.ops.boxes import box_area, has_area, pairwise_iou
from ctx_tf.ops.nms import apply_batched_nms
from ctx_tf.ops.preprocessing import Preprocessor
from ctx_tf.ops.tile_pyramid import Tile, TilePyramid

type Outputs = dict[str, tf.Tensor]
# Tensors [1, N, ...] by name. A row is padding if its `scores` entry is 0.
type Rows = dict[str, tf.Tensor]

# Candidates kept for the final NMS, per detection: an object at a corner occurs in four tiles.
_CANDIDATES_PER_DETECTION = 4
# A detection removes its fragments unless its score is below this fraction of theirs.
_MIN_RELATIVE_SCORE = 0.5
_MIN_PROPOSAL_COUNT = 1000


def detect_tiled(
    detect: Callable[[tf.Tensor, tf.Tensor], Outputs],
    preprocessor: Preprocessor,
    config: schema.Detector,
    pixels: tf.Tensor,
    image_size: tf.Tensor,
    include_proposals: bool = False,
) -> Outputs:
    """Detects objects in one image. `detect` is traced once, and runs on one tile at a time.

    Args:
        detect: `Detector.detect`, or an equivalent.
        pixels, image_size: As for `TilePyramid`.
        include_proposals: Adds `proposal_boxes`, in which the tiles' proposals are interleaved.

    Returns:
        The outputs of `Detector.detect` for a batch of one, with boxes in pixels of `image_size`.
    """
    pyramid = TilePyramid(pixels, image_size, preprocessor, config.tiling.overlap)
    generator = config.detection_generator
    proposal_count = max(config.roi_generator.test_num_proposals, _MIN_PROPOSAL_COUNT)
    detections = {"boxes": tf.zeros([1, 1, 4]), "scores": tf.zeros([1, 1])}
    proposals = dict(detections) if include_proposals else {}
    detections["classes"] = tf.zeros([1, 1], tf.int32)
    if config.include_mask:
        mask_side = config.mask_roi_aligner.crop_size * config.mask_head.upsample_factor
        detections["masks"] = tf.zeros([1, 1, mask_side, mask_side])

    def add_tile(index: tf.Tensor, detections: Rows, proposals: Rows) -> tuple:
        tile = pyramid.get_tile(index)
        outputs = detect(*pyramid.crop_tile(tile))
        rows = {name: outputs[f"detection_{name}"] for name in detections}
        rows = _select_detections(tile, rows, detections, generator.nms_iou_threshold)
        capacity = _CANDIDATES_PER_DETECTION * generator.max_num_detections
        detections = _select_top_rows(concat_rows([detections, rows]), capacity)
        if include_proposals:
            rows = _rank_proposals(tile, outputs["proposal_boxes"])
            proposals = _select_top_rows(concat_rows([proposals, rows]), proposal_count)
        return index + 1, *tf.nest.map_structure(_ensure_batch_of_one, (detections, proposals))

    invariants = tf.nest.map_structure(_get_shape_invariant, (detections, proposals))
    _, detections, proposals = tf.while_loop(
        lambda index, *_: index < pyramid.tile_count,
        add_tile,
        (0, detections, proposals),
        shape_invariants=(tf.TensorShape([]), *invariants),
        parallel_iterations=1,
    )

    decoded_size = tf.cast(tf.shape(pixels)[:2], tf.float32)
    scale = tf.tile(tf.cast(image_size, tf.float32) / decoded_size, [2])
    outputs = _remove_duplicates(detections, decoded_size, generator)
    outputs["detection_boxes"] *= scale
    if include_proposals:
        boxes = tf.where(proposals["scores"][..., tf.newaxis] > 0, proposals["boxes"] * scale, 0.0)
        padding = [[0, 0], [0, proposal_count - tf.shape(boxes)[1]], [0, 0]]
        outputs["proposal_boxes"] = tf.pad(boxes, padding)
    return outputs


def _get_shape_invariant(rows: tf.Tensor) -> tf.TensorShape:
    return tf.TensorShape([1, None, *rows.shape[2:]])


def _ensure_batch_of_one(rows: tf.Tensor) -> tf.Tensor:
    """The static shapes of a detector's outputs may lack the batch size."""
    return tf.ensure_shape(rows, _get_shape_invariant(rows))


def _select_top_rows(rows: Rows, max_count: int | None = None) -> Rows:
    """Sorts `rows` by descending score, and drops most of the padding. At least one row stays."""
    count = compute_capacity(rows["scores"] > 0)
    _, indices = select_top_k(rows["scores"], tf.minimum(count, max_count) if max_count else count)
    return gather_rows(rows, indices)


def _mask_rows(rows: Rows, keep: tf.Tensor) -> Rows:
    return rows | {"scores": tf.where(keep, rows["scores"], 0.0)}


def _select_detections(tile: Tile, rows: Rows, previous: Rows, iou_threshold: float) -> Rows:
    """Maps a tile's detections to the image, and keeps those of whole objects that it owns."""
    rows = rows | {"boxes": tile.map_boxes(rows["boxes"])}
    rows = _select_top_rows(_mask_rows(rows, tile.owns_boxes(rows["boxes"])))
    return _mask_rows(rows, ~_find_fragments(tile, rows, previous, iou_threshold))


def _find_fragments(tile: Tile, rows: Rows, previous: Rows, iou_threshold: float) -> tf.Tensor:
    """bool [1, N]: whether each row is the visible part of a `previous` detection that `tile` cuts.

    The box of such a part may stop short of the border, and NMS would not match it with the whole.
    A small object in front of a large one matches neither the whole nor the part, so it stays.
    """
    previous = {name: previous[name] for name in ("boxes", "scores", "classes")}
    visible_area = box_area(tile.clip_boxes(previous["boxes"]))
    is_cut = (visible_area > 0) & (visible_area < box_area(previous["boxes"]))
    cut = _select_top_rows(_mask_rows(previous, is_cut))
    is_fragment = (  # [1, N, cut count]
        (pairwise_iou(rows["boxes"], tile.clip_boxes(cut["boxes"])) > iou_threshold)
        & (pairwise_iou(rows["boxes"], cut["boxes"]) <= iou_threshold)
        & tf.equal(tf.expand_dims(rows["classes"], 2), tf.expand_dims(cut["classes"], 1))
        & (
            tf.expand_dims(rows["scores"], 2) * _MIN_RELATIVE_SCORE
            < tf.expand_dims(cut["scores"], 1)
        )
    )
    return tf.reduce_any(is_fragment, axis=2)


def _rank_proposals(tile: Tile, boxes: tf.Tensor) -> Rows:
    """Scores the proposals [1, P, 4] that a tile owns by their reciprocal rank among those."""
    boxes = tile.map_boxes(boxes)
    is_owned = tf.cast(tile.owns_boxes(boxes) & has_area(boxes), tf.float32)
    return {"boxes": boxes, "scores": is_owned / tf.maximum(tf.cumsum(is_owned, axis=1), 1.0)}


def _remove_duplicates(rows: Rows, size: tf.Tensor, config: schema.DetectionGenerator) -> Outputs:
    """Applies per-class NMS in an image of `size` [2], and pads the result with zeros."""
    indices, valid = apply_batched_nms(
        rows["boxes"],
        rows["scores"],
        rows["classes"],
        rows["scores"] > 0,
        tf.expand_dims(size, 0),
        config.nms_iou_threshold,
        config.max_num_detections,
    )
    outputs = {"num_detections": tf.reduce_sum(tf.cast(valid, tf.int32), axis=1)}
    for name, values in gather_rows(rows, indices).items():
        is_valid = tf.reshape(valid, [1, -1] + [1] * (values.shape.rank - 2))
        outputs[f"detection_{name}"] = tf.where(is_valid, values, tf.zeros([], values.dtype))
    return outputs
