"""The mask loss and its targets."""

from typing import NamedTuple

import tensorflow as tf

from ctx_tf.losses.classification import sigmoid_cross_entropy
from ctx_tf.losses.reduction import masked_mean
from ctx_tf.ops.roi_align import crop_masks

_FOREGROUND_THRESHOLD = 128


class GroundTruthMasks(NamedTuple):
    """One row for each row of `GroundTruth`."""

    masks: tf.Tensor  # uint8 [B, G, S, S], coverage from 0 to 255
    boxes: tf.Tensor  # [B, G, 4], the box that each mask spans
    has_mask: tf.Tensor  # bool [B, G]


def crop_mask_targets(
    ground_truth: GroundTruthMasks, object_indices: tf.Tensor, rois: tf.Tensor, size: int
) -> tf.Tensor:
    """bool [N, size, size]: each object's mask within its RoI.

    Args:
        object_indices: [N, 2], into [B, G].
        rois: [N, 4].
    """
    side = ground_truth.masks.shape[-1]
    rows = object_indices[:, 0] * tf.shape(ground_truth.masks)[1] + object_indices[:, 1]
    # GPUs cannot gather uint8. float16 holds its values exactly.
    masks = tf.gather(tf.reshape(tf.cast(ground_truth.masks, tf.float16), [-1, side, side]), rows)
    boxes = tf.gather_nd(ground_truth.boxes, object_indices)
    origin, extent = tf.tile(boxes[:, :2], [1, 2]), tf.tile(boxes[:, 2:] - boxes[:, :2], [1, 2])
    # One padding mask, because CropAndResize rejects an empty batch of images.
    masks = tf.pad(tf.cast(masks, tf.float32), [[0, 1], [0, 0], [0, 0]])
    crops = crop_masks(masks, (rois - origin) / extent * side, tf.range(tf.size(rows)), size)
    return crops >= _FOREGROUND_THRESHOLD


def compute_mask_loss(
    logits: tf.Tensor, targets: tf.Tensor, roi_indices: tf.Tensor, selected: tf.Tensor
) -> tf.Tensor:
    """The mean cross entropy over the pixels of each image's `selected` [B, R] RoIs.

    Args:
        logits, targets: [N, m, m], for the N selected RoIs.
        roi_indices: [N, 2], into [B, R].
    """
    losses = tf.reduce_mean(sigmoid_cross_entropy(targets, logits), axis=[1, 2])
    return masked_mean(tf.scatter_nd(roi_indices, losses, tf.shape(selected)), selected)
