"""Second-stage context refinement and its losses: the paper's, and one that pools new features.

Both are initialized as the identity, so adding one to a trained detector changes no detection.
"""

import math
from typing import ClassVar, Self

import tensorflow as tf
import tf_keras

from ctx_tf.configs import schema
from ctx_tf.layers.context_refinement import ContextRefinement
from ctx_tf.losses import classification, target_assignment
from ctx_tf.losses.box_regression import compute_box_loss
from ctx_tf.losses.classification import MAX_QUALITY
from ctx_tf.losses.reduction import MIN_REGION_COUNT, Losses
from ctx_tf.losses.target_assignment import NEAR_OBJECT_IOU, GroundTruth
from ctx_tf.modeling.class_layout import (
    CLASS_LOGITS,
    CLASS_SCORES,
    BoxHeadLayouts,
    ClassIndexedVariable,
    Segment,
    SegmentKind,
    describe_outputs,
)
from ctx_tf.modeling.first_stage_outputs import FirstStageOutputs
from ctx_tf.modeling.parameter_groups import ParameterGroups, group_hidden_kernels
from ctx_tf.modeling.part import DetectorPart
from ctx_tf.modeling.regions import Refinement, Regions
from ctx_tf.ops import competing_detections
from ctx_tf.ops.batching import compute_capacity, gather_rows, select_top_k
from ctx_tf.ops.box_coder import ROI_BOX_CODER
from ctx_tf.ops.boxes import aligned_iou, compute_coordinate_limits
from ctx_tf.ops.layer_normalization import normalize_features
from ctx_tf.ops.roi_align import RoIAligner

# Every region's extra inputs start with its objectness and its normalized box.
_COMMON_EXTRA_WIDTH = 1 + 4


def compute_quality(logits: tf.Tensor) -> tf.Tensor:
    """The factor on a region's scores, in [0, 1]. Without the square root it lowers AP50."""
    return tf.sqrt(tf.minimum(tf.sigmoid(logits) / MAX_QUALITY, 1.0))


class Refiner(DetectorPart, tf_keras.layers.Layer):
    """Refines every region that could become a detection; the others are dropped first."""

    _NAME: ClassVar[str]
    context: ContextRefinement

    def __init__(self, config: schema.Detector) -> None:
        super().__init__(autocast=False, name=self._NAME)
        self._min_score = config.detection_generator.pre_nms_score_threshold
        self._max_regions = config.roi_generator.test_num_proposals

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        return cls(config)

    def refine(self, first_stage: FirstStageOutputs, regions: Regions) -> Refinement:
        image_sizes = first_stage.image_sizes
        regions = regions._replace(logits=tf.stop_gradient(regions.logits))
        max_scores = tf.reduce_max(regions.compute_class_scores(), axis=-1)
        max_scores = tf.where(regions.valid, max_scores, -1.0)
        capacity = compute_capacity(max_scores >= self._min_score)
        max_scores, indices = select_top_k(max_scores, capacity)
        regions = gather_rows(regions, indices)._replace(valid=max_scores >= self._min_score)
        scores = regions.compute_class_scores()
        labels = tf.argmax(scores, axis=-1, output_type=tf.int32) + 1
        boxes = ROI_BOX_CODER.apply_deltas(regions.rois, regions.gather_deltas(labels), image_sizes)

        features, logit_offsets = self._extract_features(first_stage, regions, boxes)
        objectness = gather_rows(first_stage.inference_proposals.scores, indices)[..., tf.newaxis]
        extra = [objectness, boxes / compute_coordinate_limits(image_sizes)]
        extra += self._compute_extra_inputs(boxes, scores, regions.valid)
        residuals = self.context(
            features,
            boxes,
            scores,
            regions.valid,
            extra=tf.concat(extra, -1),
            max_regions=self._max_regions,
        )

        widths = [regions.logits.shape[-1], 4, -1]
        logit_residuals, corrections, quality = tf.split(residuals, widths, axis=-1)
        logits = regions.logits + logit_residuals + logit_offsets
        initial_quality = math.log(MAX_QUALITY / (1 - MAX_QUALITY))
        return Refinement(
            regions=regions._replace(features=features, logits=logits),
            boxes=boxes,
            class_scores=scores,
            corrections=corrections,
            quality_logits=quality[..., 0] + initial_quality if quality.shape[-1] else None,
        )

    def _extract_features(
        self, first_stage: FirstStageOutputs, regions: Regions, boxes: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each region's features [B, M, D], and a term to add to its class logits."""
        raise NotImplementedError

    def _compute_extra_inputs(
        self, boxes: tf.Tensor, scores: tf.Tensor, valid: tf.Tensor
    ) -> list[tf.Tensor]:
        """Further inputs [B, M, E] of each region."""
        return []

    @classmethod
    def get_loss_weights(cls, config: schema.Task) -> dict[str, float]:
        names = ["refined_class_loss", "refined_box_loss"]
        weights = dict.fromkeys(names, config.losses.refinement_weight)
        if config.model.context.second_stage.duplicate_penalty:
            weights["duplicate_loss"] = config.losses.duplicate_weight
        return weights

    def compute_losses(
        self,
        refinement: Refinement,
        final_boxes: tf.Tensor,
        ground_truth: GroundTruth,
        config: schema.Task,
    ) -> Losses:
        """`final_boxes` [B, M, 4] are from `Refinement.compute_final_boxes`."""
        valid, logits = refinement.regions.valid, refinement.regions.logits
        iou, max_iou, in_crowd = target_assignment.compute_overlaps(refinement.boxes, ground_truth)
        matches = target_assignment.match_by_iou(iou, ground_truth)
        positive = valid & (max_iou >= config.model.roi_sampler.foreground_iou_threshold)
        labels, labelled = tf.where(positive, matches.labels, 0), positive | (valid & ~in_crowd)
        losses = {
            "refined_class_loss": classification.compute_class_loss(
                logits, labels, labelled, MIN_REGION_COUNT
            ),
            "refined_box_loss": compute_box_loss(
                refinement.corrections,
                ROI_BOX_CODER.compute_deltas(refinement.boxes, matches.boxes),
                positive,
                min_count=MIN_REGION_COUNT,
                beta=config.losses.frcnn_huber_loss_delta,
            ),
        }
        if refinement.quality_logits is not None:
            final_iou = tf.where(max_iou > 0, aligned_iou(final_boxes, matches.boxes), 0.0)
            losses["quality_loss"] = classification.compute_quality_loss(
                refinement.quality_logits, final_iou, valid & (max_iou >= NEAR_OBJECT_IOU)
            )
        if config.model.context.second_stage.duplicate_penalty:
            losses["duplicate_loss"] = classification.compute_duplicate_loss(
                final_boxes, logits, valid, ground_truth
            )
        return losses


class PaperRefiner(Refiner):
    """One dense layer on the box head's features and their fused context."""

    _NAME = "paper_refiner"

    def __init__(self, config: schema.Detector) -> None:
        super().__init__(config)
        stage = config.context.second_stage
        self.context = ContextRefinement(
            config.num_classes + 4,
            tau=stage.tau,
            use_neighbours=stage.use_neighbours,
            name=self.name,
        )

    def _extract_features(
        self, first_stage: FirstStageOutputs, regions: Regions, boxes: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return regions.features, tf.zeros([])

    def get_class_indexed_variables(self, layouts: BoxHeadLayouts) -> list[ClassIndexedVariable]:
        inputs, outputs = [*layouts.features, CLASS_SCORES], [CLASS_LOGITS]
        return [
            ClassIndexedVariable(self.context.from_region.kernel, inputs, outputs),
            ClassIndexedVariable(self.context.from_region.bias, outputs=outputs),
            ClassIndexedVariable(self.context.from_context.kernel, inputs, outputs),
        ]


class RepooledRefiner(Refiner):
    """Pools new features at each regressed box, and also predicts the final box's quality."""

    _NAME = "repooled_refiner"
    _CROP_SIZE = 5
    _UNITS = 512
    _CONTEXT_UNITS = 64

    def __init__(self, config: schema.Detector) -> None:
        super().__init__(config)
        stage = config.context.second_stage
        self._normalize = normalize_features if config.standardised else tf.identity
        self._uses_competitors = stage.rivals
        self.hidden = [
            tf_keras.layers.Dense(self._UNITS, "relu", name=f"{self.name}_hidden_{index}")
            for index in range(2)
        ]
        self.surroundings = tf_keras.layers.Dense(
            config.num_classes,
            kernel_initializer="zeros",
            dtype="float32",
            name=f"{self.name}_surroundings",
        )
        self.context = ContextRefinement(
            config.num_classes + 4 + 1,
            hidden_units=[256],
            context_units=self._CONTEXT_UNITS,
            statistics=True,
            tau=stage.tau,
            use_neighbours=stage.use_neighbours,
            name=self.name,
        )

    def _compute_extra_inputs(
        self, boxes: tf.Tensor, scores: tf.Tensor, valid: tf.Tensor
    ) -> list[tf.Tensor]:
        if not self._uses_competitors:
            return []
        max_scores = tf.reduce_max(scores, axis=-1, keepdims=True)
        statistics = competing_detections.compute_competitor_statistics(
            boxes, scores, valid & self.context.use_neighbours
        )
        # Scaled to about the magnitude of the features.
        return [3 * statistics, 3 * max_scores, tf.math.log(max_scores + 1e-3)]

    def _extract_features(
        self, first_stage: FirstStageOutputs, regions: Regions, boxes: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        maps = first_stage.aligner.pool_boxes(boxes, self._CROP_SIZE)
        features = tf.reshape(maps, [-1, maps.shape[2:].num_elements()])
        for layer in self.hidden:
            features = self._normalize(layer(features))
        features = tf.reshape(features, [tf.shape(boxes)[0], tf.shape(boxes)[1], self._UNITS])
        # The backbone's last map is the most class-specific, and its receptive field far exceeds
        # the box. A linear layer commutes with pooling, so only its few outputs are pooled.
        logit_map = self.surroundings(normalize_features(tf.cast(first_stage.last_map, tf.float32)))
        aligner = RoIAligner({int(math.log2(first_stage.last_stride)): logit_map})
        return features, tf.reduce_mean(aligner.pool_boxes(boxes, 3), axis=[2, 3])

    @classmethod
    def get_loss_weights(cls, config: schema.Task) -> dict[str, float]:
        return super().get_loss_weights(config) | {"quality_loss": config.losses.refinement_weight}

    def get_parameter_groups(self) -> ParameterGroups:
        context = self.context
        return group_hidden_kernels(
            [*self.hidden, context.projection, context.from_region, context.from_context]
        )

    def get_class_indexed_variables(self, layouts: BoxHeadLayouts) -> list[ClassIndexedVariable]:
        context = self.context
        region_inputs = [Segment(SegmentKind.SHARED, self._UNITS), CLASS_SCORES]
        if self._uses_competitors:
            width = context.geometry_width + _COMMON_EXTRA_WIDTH
            width += competing_detections.CLASS_AGNOSTIC_STATISTIC_COUNT
            region_inputs += [Segment(SegmentKind.SHARED, width), CLASS_SCORES]
        context_inputs = [Segment(SegmentKind.SHARED, self._CONTEXT_UNITS), CLASS_SCORES]
        return [
            ClassIndexedVariable(context.from_region.kernel, region_inputs),
            ClassIndexedVariable(context.from_context.kernel, context_inputs),
            *describe_outputs(context.later_layers[-1], [CLASS_LOGITS]),
            *describe_outputs(self.surroundings, [CLASS_LOGITS]),
        ]
