"""C-RPN: context refinement of the RPN's candidates before NMS, and its losses."""

import functools
from typing import Any, Self

import tensorflow as tf
import tf_keras

from ctx_tf.configs import schema
from ctx_tf.layers.context_refinement import ContextRefinement
from ctx_tf.losses.reduction import Losses
from ctx_tf.losses.rpn import RPNPredictions, compute_rpn_losses
from ctx_tf.losses.sampling import SeedOffset
from ctx_tf.losses.target_assignment import GroundTruth
from ctx_tf.modeling.part import DetectorPart
from ctx_tf.modeling.rpn.proposals import Candidates
from ctx_tf.ops.batching import compute_capacity, concat_rows, gather_rows, select_top_k
from ctx_tf.ops.box_coder import RPN_BOX_CODER
from ctx_tf.ops.boxes import compute_coordinate_limits

_LOSS_NAMES = ("refined_rpn_score_loss", "refined_rpn_box_loss")


class ProposalRefiner(DetectorPart, tf_keras.layers.Layer):
    """Corrects the scores and boxes of the top candidates from their neighbors."""

    def __init__(self, config: schema.ProposalRefinement, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self._max_regions = config.max_regions
        self._min_score = config.min_score
        self.context = ContextRefinement(1 + 4, [config.hidden_units], tau=config.tau)

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        return cls(config.context.rpn)

    def call(
        self, candidates: Candidates, image_sizes: tf.Tensor
    ) -> tuple[RPNPredictions, Candidates]:
        """Returns its predictions, and all the candidates with those applied."""
        scores = tf.where(candidates.valid, tf.sigmoid(candidates.logits), -1.0)
        capacity = tf.minimum(compute_capacity(scores >= self._min_score), self._max_regions)
        scores, order = select_top_k(scores, tf.shape(scores)[1])
        top = gather_rows(candidates, order[:, :capacity])
        remaining = gather_rows(candidates, order[:, capacity:])

        scores = scores[:, :capacity]
        valid = scores >= self._min_score
        residuals = self.context(
            top.features,
            top.boxes,
            scores[..., tf.newaxis],
            valid,
            extra=top.boxes / compute_coordinate_limits(image_sizes),
            max_regions=self._max_regions,
        )
        logits, deltas = top.logits + residuals[..., 0], residuals[..., 1:]
        boxes = RPN_BOX_CODER.apply_deltas(top.boxes, deltas, image_sizes)
        predict = functools.partial(gather_rows, (logits, deltas))
        refined = top._replace(boxes=boxes, logits=logits)
        return RPNPredictions(top.boxes, valid, predict), concat_rows([refined, remaining])

    @classmethod
    def get_loss_weights(cls, config: schema.Task) -> dict[str, float]:
        return dict.fromkeys(_LOSS_NAMES, config.losses.refinement_weight)

    def compute_losses(
        self,
        predictions: RPNPredictions,
        ground_truth: GroundTruth,
        seeds: tf.Tensor,
        config: schema.Task,
    ) -> Losses:
        seeds += SeedOffset.PROPOSAL_REFINER.value
        losses = compute_rpn_losses(predictions, ground_truth, seeds, config)
        return dict(zip(_LOSS_NAMES, losses, strict=True))
