"""The outputs of the first stage, which are the inputs of the second."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from ctx_tf.losses.rpn import RPNPredictions
from ctx_tf.modeling.rpn.proposals import Proposals
from ctx_tf.ops.roi_align import RoIAligner


class FirstStageOutputs(NamedTuple):
    """Features and proposals of a batch. Nothing here depends on the ground truth."""

    image_sizes: tf.Tensor  # [B, 2], each image's height and width without padding
    last_map: tf.Tensor  # [B, H, W, C], the backbone's
    last_stride: int
    feature_maps: dict[int, tf.Tensor]  # [B, H, W, C] of the levels that RoIs are pooled from
    aligner: RoIAligner  # Pools from `feature_maps`.
    # Maps boxes [B, R, 4] to the box head's inputs [B, R, h, w, C].
    pool_rois: Callable[[tf.Tensor], tf.Tensor]
    rpn: RPNPredictions
    refined_rpn: RPNPredictions | None
    proposals: Proposals
    # The proposals that inference classifies. Only they provide context, also in training.
    inference_proposals: Proposals
    inference_roi_maps: tf.Tensor  # [B, P, h, w, C]
    pooled_context: tf.Tensor | None  # [B, C], from RAP or GAP
    scene_logits: tf.Tensor | None  # [B, K], which classes occur in each image
