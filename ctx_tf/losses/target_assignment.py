"""Matching anchors, RoIs and detections to the ground truth, and labelling them."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from official.vision.configs import maskrcnn

from ctx_tf.ops.batching import gather_rows, select_top_k
from ctx_tf.ops.boxes import aligned_iou, box_area, intersection_from_iou, pairwise_iou

# Box quality and edges are trained only on regions with this IoU with an object.
NEAR_OBJECT_IOU = 0.4
_MAX_CROWD_COVERAGE = 0.5
# Bounds the memory of comparing many objects with every anchor or RoI.
_PAIRS_PER_CHUNK = 2**21


class GroundTruth(NamedTuple):
    """The objects of a batch, with at least one row. Padding has label 0."""

    boxes: tf.Tensor  # [B, G, 4] in pixels of the resized image
    labels: tf.Tensor  # [B, G]
    crowd: tf.Tensor  # [B, G], true for crowds and difficult objects

    def compute_target_mask(self) -> tf.Tensor:
        """bool [B, G]: the target objects, which are neither padding nor crowds."""
        return (self.labels > 0) & ~self.crowd


class Overlaps(NamedTuple):
    iou: tf.Tensor  # [B, G, N] with the target objects, zero for the others
    max_iou: tf.Tensor  # [B, N]
    in_crowd: tf.Tensor  # [B, N]: mostly inside a crowd, and so not known to be background


class Matches(NamedTuple):
    """For each box, the target object with the highest IoU."""

    indices: tf.Tensor  # [B, N], into G
    boxes: tf.Tensor  # [B, N, 4]
    labels: tf.Tensor  # [B, N]


def compute_target_iou(boxes: tf.Tensor, ground_truth: GroundTruth) -> tf.Tensor:
    """The IoU [B, G, N] of boxes [B, N, 4] with the target objects, and zero with the others."""
    is_target = tf.expand_dims(ground_truth.compute_target_mask(), -1)
    return pairwise_iou(tf.where(is_target, ground_truth.boxes, 0.0), boxes)


def compute_overlaps(boxes: tf.Tensor, ground_truth: GroundTruth) -> Overlaps:
    """Compares boxes [B, N, 4] with the ground truth."""
    iou = compute_target_iou(boxes, ground_truth)
    # Crowds are rare, so only their rows are gathered and compared.
    crowd_counts = tf.reduce_sum(tf.cast(ground_truth.crowd, tf.int32), axis=1)
    capacity = tf.maximum(tf.reduce_max(crowd_counts), 1)
    is_crowd, indices = select_top_k(tf.cast(ground_truth.crowd, tf.float32), capacity)
    crowds = gather_rows(ground_truth.boxes, indices) * tf.expand_dims(is_crowd, -1)
    in_crowd = _is_in_crowd(tf.expand_dims(crowds, 2), tf.expand_dims(boxes, 1))
    return Overlaps(iou, tf.reduce_max(iou, axis=1), tf.reduce_any(in_crowd, axis=1))


def _is_in_crowd(crowds: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """bool [...]: whether boxes [..., 4] are mostly inside crowds [..., 4]. Shapes broadcast."""
    area = box_area(boxes)
    intersection = intersection_from_iou(aligned_iou(crowds, boxes), box_area(crowds), area)
    return intersection > _MAX_CROWD_COVERAGE * area


def match_by_iou(iou: tf.Tensor, ground_truth: GroundTruth) -> Matches:
    """Takes the argmax of IoU [B, G, N]. The match is arbitrary for a box without any overlap."""
    indices = tf.argmax(iou, axis=1, output_type=tf.int32)
    return Matches(indices, *gather_rows((ground_truth.boxes, ground_truth.labels), indices))


def label_anchors(
    anchors: tf.Tensor,
    valid: tf.Tensor,
    ground_truth: GroundTruth,
    positive_iou: float,
    negative_iou: float,
    top_k: int,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The positive and negative masks [B, N] of anchors [B or 1, N, 4]. Others are ignored.

    Each object's `top_k` anchors are also positive (low-quality matches), if they have at least
    half of its highest IoU.
    """
    top_k = tf.minimum(top_k, tf.shape(valid)[1])

    def score_anchors(objects: tf.Tensor, anchors: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        iou = aligned_iou(objects, anchors) * tf.cast(valid, tf.float32)
        top_iou, _ = tf.math.top_k(iou, top_k)
        threshold = tf.maximum(top_iou[:, -1:], tf.maximum(top_iou[:, :1] / 2, 1e-6))
        return tf.where(iou >= threshold, positive_iou, iou)

    boxes, is_target = ground_truth.boxes, ground_truth.compute_target_mask()
    scores = _compute_max_over_objects(score_anchors, boxes, is_target, anchors, valid)
    positive = scores >= positive_iou
    negative = (
        (scores < negative_iou) & ~positive & ~_find_boxes_in_crowds(anchors, valid, ground_truth)
    )
    return positive & valid, negative & valid


def _find_boxes_in_crowds(
    boxes: tf.Tensor, valid: tf.Tensor, ground_truth: GroundTruth
) -> tf.Tensor:
    """bool [B, N]: the `in_crowd` of `Overlaps`, for many boxes [B or 1, N, 4]."""

    def flag_boxes(crowds: tf.Tensor, boxes: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return tf.cast(_is_in_crowd(crowds, boxes), tf.float32)

    crowds = ground_truth.boxes, ground_truth.crowd
    return _compute_max_over_objects(flag_boxes, *crowds, boxes, valid) > 0


def _compute_max_over_objects(
    compare: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor],
    boxes: tf.Tensor,
    selected: tf.Tensor,
    anchors: tf.Tensor,
    valid: tf.Tensor,
) -> tf.Tensor:
    """Each anchor's maximum [B, N] of zero and of `compare` with its image's selected objects.

    The objects are taken in chunks and without padding, so no [B, G, N] tensor is created.

    Args:
        compare: maps M objects [M, 1, 4], their images' anchors [M or 1, N, 4] and those anchors'
            validity [M, N] to float32 [M, N].
        boxes, selected: [B, G, 4] and bool [B, G].
        anchors, valid: [B or 1, N, 4] and bool [B, N].
    """
    batch_size, anchor_count = tf.unstack(tf.shape(valid))
    indices = tf.where(selected)
    chunk_size = _PAIRS_PER_CHUNK // anchor_count + 1
    object_count = tf.shape(indices)[0]

    def add_chunk(start: tf.Tensor, maxima: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        chunk = indices[start : start + chunk_size]
        image_indices = chunk[:, 0]
        values = compare(
            tf.expand_dims(tf.gather_nd(boxes, chunk), 1),
            anchors if anchors.shape[0] == 1 else tf.gather(anchors, image_indices),
            tf.gather(valid, image_indices),
        )
        values = tf.math.unsorted_segment_max(values, image_indices, batch_size)
        return start + chunk_size, tf.ensure_shape(tf.maximum(maxima, values), maxima.shape)

    initial = (0, tf.zeros_like(valid, tf.float32))
    return tf.while_loop(lambda start, _: start < object_count, add_chunk, initial)[1]


def label_rois(
    rois: tf.Tensor, valid: tf.Tensor, ground_truth: GroundTruth, config: maskrcnn.ROISampler
) -> tuple[tf.Tensor, tf.Tensor]:
    """The positive and negative masks [B, N] of RoIs [B, N, 4]. Others are ignored."""
    targets = ground_truth.boxes, ground_truth.compute_target_mask()
    max_iou = _compute_max_over_objects(
        lambda objects, rois, _: aligned_iou(objects, rois), *targets, rois, valid
    )
    in_crowd = _find_boxes_in_crowds(rois, valid, ground_truth)
    positive = valid & (max_iou >= config.foreground_iou_threshold)
    negative = valid & ~positive & ~in_crowd & (max_iou < config.background_iou_high_threshold)
    return positive, negative & (max_iou >= config.background_iou_low_threshold)


def match_greedily(eligible_iou: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """Matches detections to objects one to one, by descending score.

    Args:
        eligible_iou: [B, G, N], zero where a detection may not match an object.
        scores: [B, N], not negative.

    Returns:
        bool [B, N]: the detections that matched an object.
    """
    object_count, detection_count = tf.shape(eligible_iou)[1], tf.shape(eligible_iou)[2]

    def match_next(iou: tf.Tensor, matched: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_candidate = tf.reduce_any(iou > 0, axis=1)
        index = tf.argmax(tf.where(is_candidate, scores, -1.0), axis=1)
        is_detection = tf.one_hot(index, detection_count) * tf.cast(is_candidate, tf.float32)
        is_object = tf.one_hot(tf.argmax(tf.linalg.matvec(iou, is_detection), axis=1), object_count)
        iou *= (1 - is_object)[:, :, tf.newaxis] * (1 - is_detection)[:, tf.newaxis]
        return iou, matched | (is_detection > 0)

    # Each iteration matches one object of every image.
    _, matched = tf.while_loop(
        lambda iou, _: tf.reduce_any(iou > 0),
        match_next,
        (eligible_iou, tf.zeros_like(scores, tf.bool)),
        shape_invariants=(tf.TensorShape([None] * 3), tf.TensorShape([None] * 2)),
        maximum_iterations=object_count,
    )
    return matched
