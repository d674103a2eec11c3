"""The mask head and its loss."""

from typing import Any, Self

import tensorflow as tf
import tf_keras

from ctx_tf.configs import schema
from ctx_tf.losses.mask import GroundTruthMasks, compute_mask_loss, crop_mask_targets
from ctx_tf.losses.reduction import Losses
from ctx_tf.modeling.class_layout import BoxHeadLayouts, ClassIndexedVariable, Segment, SegmentKind
from ctx_tf.modeling.garden_layers import GardenMaskHead, get_norm_arguments
from ctx_tf.modeling.heads.box_heads import SampledRoIs
from ctx_tf.modeling.parameter_groups import ParameterGroups, group_hidden_kernels
from ctx_tf.modeling.part import DetectorPart
from ctx_tf.ops.batching import gather_rows, round_up_count
from ctx_tf.ops.roi_align import RoIAligner

_COUNT_MULTIPLE = 4


class MaskHead(DetectorPart, GardenMaskHead):
    """Predicts one mask per box, of that box's class only. `crop_size` is the RoI map's side."""

    def __init__(self, crop_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._crop_size = crop_size

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        return cls(
            config.mask_roi_aligner.crop_size,
            num_classes=config.num_classes,
            **config.mask_head.as_dict(),
            **get_norm_arguments(config),
        )

    def predict_masks(
        self, aligner: RoIAligner, boxes: tf.Tensor, labels: tf.Tensor, selected: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Runs the head on the N `selected` [B, R] of boxes [B, R, 4] with labels [B, R].

        Returns:
            Logits [N, m, m], and their indices [N, 2] into [B, R].
        """
        indices = tf.cast(tf.where(selected), tf.int32)
        count = tf.shape(indices)[0]
        padded = tf.pad(indices, [[0, round_up_count(count, _COUNT_MULTIPLE) - count], [0, 0]])
        maps = aligner.pool_flat_boxes(tf.gather_nd(boxes, padded), padded[:, 0], self._crop_size)
        return self(maps, tf.gather_nd(labels, padded))[:count], indices

    def call(self, roi_maps: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Maps [N, h, w, C] to the float32 mask logits [N, m, m] of `labels` [N]."""
        hidden = self.compute_upsampled_maps(roi_maps)
        _, height, width, channels = hidden.shape
        kernels, biases = (tf.cast(x, hidden.dtype) for x in self._gather_class_weights(labels))
        logits = tf.linalg.matvec(tf.reshape(hidden, [-1, height * width, channels]), kernels)
        return tf.reshape(tf.cast(logits + biases[:, None], tf.float32), [-1, height, width])

    @property
    def _is_class_agnostic(self) -> bool:
        return self.predictor.filters == 1

    @property
    def _is_separable(self) -> bool:
        return isinstance(self.predictor, tf_keras.layers.SeparableConv2D)

    def _gather_class_weights(self, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The predictor's kernel [N, C] and bias [N] for each label, so no other class is run."""
        predictor = self.predictor
        if self._is_separable:
            kernel = predictor.depthwise_kernel[0, 0] * predictor.pointwise_kernel[0, 0]
        else:
            kernel = predictor.kernel[0, 0]
        if self._is_class_agnostic:
            labels = tf.zeros_like(labels)
        # The gradient sums over the boxes of a class, which half precision would round away.
        table = tf.cast(tf.concat([kernel, predictor.bias[None]], 0), tf.float32)
        rows = tf.gather(tf.transpose(table), labels)
        return rows[:, :-1], rows[:, -1]

    @classmethod
    def get_loss_weights(cls, config: schema.Task) -> dict[str, float]:
        return {"mask_loss": config.losses.mask_weight}

    def compute_losses(
        self,
        aligner: RoIAligner,
        rois: SampledRoIs,
        ground_truth: GroundTruthMasks,
        config: schema.Task,
    ) -> Losses:
        """Trains on the first `num_sampled_masks` positive RoIs whose objects have a mask."""
        selected = rois.positive & gather_rows(ground_truth.has_mask, rois.matches.indices)
        rank = tf.cumsum(tf.cast(selected, tf.float32), axis=1)
        selected &= rank <= config.model.mask_sampler.num_sampled_masks
        logits, indices = self.predict_masks(aligner, rois.boxes, rois.matches.labels, selected)
        object_indices = tf.stack([indices[:, 0], tf.gather_nd(rois.matches.indices, indices)], 1)
        boxes = tf.gather_nd(rois.boxes, indices)
        targets = crop_mask_targets(ground_truth, object_indices, boxes, logits.shape[-1])
        return {"mask_loss": compute_mask_loss(logits, targets, indices, selected)}

    def get_parameter_groups(self) -> ParameterGroups:
        return group_hidden_kernels(self.hidden_layers)

    def get_class_indexed_variables(self, layouts: BoxHeadLayouts) -> list[ClassIndexedVariable]:
        if self._is_class_agnostic:
            return []
        predictor, outputs = self.predictor, [Segment(SegmentKind.PER_LABEL)]
        kernel = predictor.pointwise_kernel if self._is_separable else predictor.kernel
        return [ClassIndexedVariable(x, outputs=outputs) for x in (kernel, predictor.bias)]
