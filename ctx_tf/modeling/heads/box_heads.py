"""The box heads, their RoI sampling and their losses."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import tensorflow as tf
import tf_keras
from official.vision.configs import maskrcnn

from ctx_tf.configs import schema
from ctx_tf.layers.deformable import DeformablePositionSensitivePooling
from ctx_tf.losses import target_assignment
from ctx_tf.losses.box_regression import compute_box_loss
from ctx_tf.losses.classification import compute_class_loss
from ctx_tf.losses.reduction import Losses
from ctx_tf.losses.sampling import SeedOffset, sample_balanced
from ctx_tf.losses.target_assignment import GroundTruth, Matches
from ctx_tf.modeling.backbones import resnet, vgg
from ctx_tf.modeling.backbones.backbone import BACKBONE_SCOPE
from ctx_tf.modeling.class_layout import (
    CLASS_LOGITS,
    BoxHeadLayouts,
    ClassIndexedVariable,
    Segment,
    SegmentKind,
    describe_outputs,
)
from ctx_tf.modeling.garden_layers import GardenBoxHead, get_norm_arguments
from ctx_tf.modeling.parameter_groups import ParameterGroup, ParameterGroups, group_hidden_kernels
from ctx_tf.modeling.part import DetectorPart
from ctx_tf.modeling.regions import Regions
from ctx_tf.modeling.rpn.proposals import Proposals
from ctx_tf.ops.batching import concat_rows, gather_rows
from ctx_tf.ops.box_coder import ROI_BOX_CODER
from ctx_tf.ops.layer_normalization import normalize_features

_RFCN_STRIDE = 16


class SampledRoIs(NamedTuple):
    """The RoIs that the box and mask heads train on, with the positives first."""

    boxes: tf.Tensor  # [B, R, 4]
    positive: tf.Tensor  # [B, R]
    valid: tf.Tensor  # [B, R]
    matches: Matches


class BoxHead(DetectorPart):
    """Maps RoI maps [N, h, w, C] to features [N, D], class logits [N, K + 1] and box deltas.

    The deltas are [N, 4 * (K + 1)], or [N, 4] if regression is class-agnostic.
    """

    def get_class_layouts(self) -> BoxHeadLayouts:
        raise NotImplementedError

    def sample_rois(
        self,
        proposals: Proposals,
        ground_truth: GroundTruth,
        seeds: tf.Tensor,
        config: maskrcnn.ROISampler,
    ) -> SampledRoIs:
        rois, valid = proposals.boxes, proposals.valid
        if config.mix_gt_boxes:
            targets = ground_truth.boxes, ground_truth.compute_target_mask()
            rois, valid = concat_rows([(rois, valid), targets])
        positive, negative = target_assignment.label_rois(rois, valid, ground_truth, config)
        seeds += SeedOffset.BOX_HEAD.value
        indices, positive, valid = sample_balanced(
            positive, negative, config.num_sampled_rois, config.foreground_fraction, seeds
        )
        rois = gather_rows(rois, indices)
        iou = target_assignment.compute_target_iou(rois, ground_truth)
        return SampledRoIs(rois, positive, valid, target_assignment.match_by_iou(iou, ground_truth))

    @classmethod
    def get_loss_weights(cls, config: schema.Task) -> dict[str, float]:
        return {
            "frcnn_class_loss": config.losses.frcnn_class_weight,
            "frcnn_box_loss": config.losses.frcnn_box_weight,
        }

    def compute_losses(self, regions: Regions, rois: SampledRoIs, config: schema.Task) -> Losses:
        """`regions` holds the predictions for `rois`."""
        sampler = config.model.roi_sampler
        labels = tf.where(rois.positive, rois.matches.labels, 0)
        return {
            "frcnn_class_loss": compute_class_loss(regions.logits, labels, rois.valid),
            "frcnn_box_loss": compute_box_loss(
                regions.gather_deltas(labels),
                ROI_BOX_CODER.compute_deltas(rois.boxes, rois.matches.boxes),
                rois.positive,
                min_count=sampler.num_sampled_rois * sampler.foreground_fraction,
                beta=config.losses.frcnn_huber_loss_delta,
            ),
        }


class _DenseBoxHead(BoxHead):
    """A head that ends in a dense classifier and a dense regressor."""

    classifier: Any
    regressor: Any

    def get_class_layouts(self) -> BoxHeadLayouts:
        return BoxHeadLayouts((), [Segment(SegmentKind.SHARED, self.classifier.kernel.shape[0])])

    def get_class_indexed_variables(self, layouts: BoxHeadLayouts) -> list[ClassIndexedVariable]:
        return [
            *describe_outputs(self.classifier, [CLASS_LOGITS], is_classifier=True),
            *describe_outputs(self.regressor, [_describe_deltas(self.regressor.units // 4)]),
        ]


class FullyConnectedHead(_DenseBoxHead, GardenBoxHead):
    """The Model Garden's head: optional convolutions, then dense layers."""

    def __init__(self, use_layer_norm: bool, **kwargs: Any) -> None:
        super().__init__(name="detection_head", **kwargs)
        self._normalize = normalize_features if use_layer_norm else tf.identity

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        head = config.detection_head
        return cls(
            config.standardised,
            num_classes=config.num_classes,
            num_convs=head.num_convs,
            num_filters=head.num_filters,
            use_separable_conv=head.use_separable_conv,
            num_fcs=head.num_fcs,
            fc_dims=head.fc_dims,
            class_agnostic_bbox_pred=head.class_agnostic_bbox_pred,
            **get_norm_arguments(config),
        )

    def call(self, roi_maps: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        features = self.compute_features(roi_maps, self._normalize)
        return features, self.classifier(features), self.regressor(features)

    def get_parameter_groups(self) -> ParameterGroups:
        return group_hidden_kernels(self.hidden_layers)


class PretrainedHead(_DenseBoxHead, tf_keras.layers.Layer):
    """Predictors on the last layers of an ImageNet network: fc6 and fc7, or res5."""

    def __init__(
        self, trunk: tf_keras.layers.Layer, num_classes: int, num_boxes: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.trunk = trunk
        dense = tf_keras.layers.Dense
        self.classifier = dense(num_classes, kernel_initializer=_create_initializer(0.01))
        self.regressor = dense(4 * num_boxes, kernel_initializer=_create_initializer(0.001))

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        with tf.name_scope(BACKBONE_SCOPE):
            if config.detection_head.type == "vgg":
                trunk = vgg.VGGHead(config.detection_head.fc_dims, name=BACKBONE_SCOPE)
            else:
                depth, width = config.backbone.resnet.model_id, resnet.compute_width(config)
                trunk = resnet.Res5Head(depth, width, name=BACKBONE_SCOPE)
        return cls(trunk, config.num_classes, _count_boxes(config))

    def call(self, roi_maps: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        features = self.trunk(roi_maps)
        return features, self.classifier(features), self.regressor(features)

    def get_parameter_groups(self) -> ParameterGroups:
        return {ParameterGroup.BACKBONE: self.trunk.variables}


class PositionSensitiveHead(BoxHead, tf_keras.layers.Layer):
    """Deformable R-FCN's head. A RoI's map holds each bin's vote, and is also its feature."""

    def __init__(
        self, num_classes: int, num_boxes: int, filters: int, bins: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._num_classes = num_classes
        self._num_boxes = num_boxes
        conv = functools.partial(tf_keras.layers.Conv2D, kernel_size=1)
        self.reduction = conv(filters, activation="relu", name="reduction")
        channels = bins * bins * (num_classes + 4 * num_boxes)
        self.votes = conv(channels, kernel_initializer=_create_initializer(0.01), name="votes")
        self.offsets = conv(bins * bins * 2, kernel_initializer="zeros", name="bin_offsets")
        self.pooling = DeformablePositionSensitivePooling(bins)

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        filters, bins = config.detection_head.fc_dims, config.roi_aligner.crop_size
        return cls(config.num_classes, _count_boxes(config), filters, bins)

    def create_pooler(self, res5: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
        """For a map of stride 16, a function from boxes [B, R, 4] to [B, R, bins, bins, C]."""
        reduced = self.reduction(res5)
        votes, offsets = self.votes(reduced), self.offsets(reduced)
        return lambda boxes: self.pooling(votes, boxes / _RFCN_STRIDE, offsets)

    def call(self, roi_maps: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        mean_votes = tf.reduce_mean(roi_maps, axis=[1, 2])
        features = tf.reshape(roi_maps, [-1, roi_maps.shape[1:].num_elements()])
        return features, mean_votes[:, : self._num_classes], mean_votes[:, self._num_classes :]

    def get_class_layouts(self) -> BoxHeadLayouts:
        channels = [CLASS_LOGITS, _describe_deltas(self._num_boxes)]
        return BoxHeadLayouts(channels, channels * self.pooling.bins**2)

    def get_class_indexed_variables(self, layouts: BoxHeadLayouts) -> list[ClassIndexedVariable]:
        return describe_outputs(self.votes, layouts.features, is_classifier=True)


# By `task.model.detection_head.type`.
BOX_HEADS: dict[str, type[BoxHead]] = {
    "fc": FullyConnectedHead,
    "vgg": PretrainedHead,
    "res5": PretrainedHead,
    "position_sensitive": PositionSensitiveHead,
}


def _create_initializer(stddev: float) -> tf_keras.initializers.Initializer:
    return tf_keras.initializers.RandomNormal(stddev=stddev)


def _describe_deltas(num_boxes: int) -> Segment:
    return Segment(SegmentKind.PER_LABEL if num_boxes > 1 else SegmentKind.SHARED, 4)


def _count_boxes(config: schema.Detector) -> int:
    """The boxes that are regressed for each RoI."""
    return 1 if config.detection_head.class_agnostic_bbox_pred else config.num_classes
