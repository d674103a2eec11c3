"""Localizes each edge of a box by comparing the features inside it with those around it.

A dense layer on a pooled box must learn every shift separately. Here convolutions read a window
that is larger than the box, and each edge gets a distribution over the window's rows or columns
(after Gidaris and Komodakis, LocNet), so the weights are shared between positions.
"""

from typing import Any, Self

import numpy as np
import tensorflow as tf
import tf_keras

from ctx_tf.configs import schema
from ctx_tf.losses import target_assignment
from ctx_tf.losses.box_regression import compute_edge_losses, expected_position
from ctx_tf.losses.reduction import Losses, masked_mean
from ctx_tf.losses.sampling import SeedOffset, generate_random_values, sample_across_objects
from ctx_tf.losses.target_assignment import NEAR_OBJECT_IOU, GroundTruth
from ctx_tf.modeling.first_stage_outputs import FirstStageOutputs
from ctx_tf.modeling.parameter_groups import ParameterGroups, group_hidden_kernels
from ctx_tf.modeling.part import DetectorPart
from ctx_tf.modeling.regions import Regions
from ctx_tf.ops.batching import compute_capacity, gather_rows
from ctx_tf.ops.box_coder import RPN_BOX_CODER
from ctx_tf.ops.layer_normalization import normalize_features
from ctx_tf.ops.nms import apply_batched_nms
from ctx_tf.ops.padding_masks import compute_valid_mask
from ctx_tf.ops.roi_align import RoIAligner

GRID_SIZE = 12
_WINDOW_SCALE = 1.5  # Times the box's height and width.
_CONV_COUNT = 4
_CHANNELS = 48
_LINE_CHANNELS = 64
_CANONICAL_SIZE_SCALE = 2.7  # Selects a finer level than the box head's, to fill the grid.
_PRIOR_STDDEV = 0.15
_DUPLICATE_IOU = 0.7
_COUNT_MULTIPLE = 8
# Few regions are sampled for the loss, because each costs several convolutions.
_SAMPLED_REGION_COUNT = 16
# Boxes are more accurate on training images than on others, so training jitters their deltas.
_JITTER_STDDEV = (0.04, 0.04, 0.08, 0.08)

# Positions along an axis are measured from the box's center, in units of its height or width.
_BIN_WIDTH = _WINDOW_SCALE / GRID_SIZE
_EDGES = np.array([-0.5, -0.5, 0.5, 0.5], np.float32)
_BIN_CENTERS = (np.arange(GRID_SIZE, dtype=np.float32) - (GRID_SIZE - 1) / 2) * _BIN_WIDTH
_PRIOR_LOGITS = -(((_BIN_CENTERS - _EDGES[:, np.newaxis]) / _PRIOR_STDDEV) ** 2) / 2
_PRIOR_MEANS = np.exp(_PRIOR_LOGITS) @ _BIN_CENTERS / np.exp(_PRIOR_LOGITS).sum(axis=1)
# [4, GRID_SIZE]: each edge's position for each bin, shifted so that the prior changes no box.
BIN_POSITIONS = _BIN_CENTERS + (_EDGES - _PRIOR_MEANS)[:, np.newaxis]


def _compute_edge_frames(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The origin and unit [..., 4] of each edge's position, for boxes [..., 4]."""
    centers, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    return tf.concat([centers, centers], -1), tf.concat([sides, sides], -1)


def compute_boundary_losses(
    logits: tf.Tensor, boxes: tf.Tensor, target_boxes: tf.Tensor
) -> tf.Tensor:
    """The loss [B, M] of `BoundaryHead.compute_logits` for boxes and their targets [B, M, 4]."""
    origins, units = _compute_edge_frames(boxes)
    targets = tf.math.divide_no_nan(target_boxes - origins, units)
    return compute_edge_losses(logits, targets, BIN_POSITIONS, _BIN_WIDTH)


class BoundaryHead(DetectorPart, tf_keras.layers.Layer):
    """Boxes are [B, M, 4], as ymin, xmin, ymax, xmax; their regions' features are [B, M, D]."""

    def __init__(self, config: schema.Detector, **kwargs: Any) -> None:
        # The name is part of the checkpoint key of `positions`.
        super().__init__(name="edge_reader", autocast=False, **kwargs)
        self._canonical_size = config.roi_aligner.canonical_size * _CANONICAL_SIZE_SCALE
        self._duplicate_iou = max(_DUPLICATE_IOU, config.detection_generator.nms_iou_threshold)
        layers, format_name = tf_keras.layers, f"{self.name}_hidden_{{}}".format
        self.narrowing = layers.Dense(_CHANNELS, name=format_name(0))
        self.from_region = layers.Dense(_CHANNELS, name=format_name(1))
        self.along_lines = layers.Conv2D(
            _LINE_CHANNELS, (1, 3), padding="same", activation="relu", name=format_name(2)
        )
        self.convs = [
            layers.Conv2D(_CHANNELS, 3, padding="same", activation="relu", name=format_name(index))
            for index in range(3, 3 + _CONV_COUNT)
        ]
        self.scores = layers.Dense(
            2, kernel_initializer="zeros", dtype="float32", name=f"{self.name}_scores"
        )
        self.positions = self.add_weight(
            f"{self.name}/positions",
            [GRID_SIZE, GRID_SIZE, _CHANNELS],
            initializer=tf_keras.initializers.RandomNormal(stddev=0.5),
        )

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        return cls(config)

    def refine_boxes(
        self,
        first_stage: FirstStageOutputs,
        boxes: tf.Tensor,
        features: tf.Tensor,
        scores: tf.Tensor,
    ) -> tf.Tensor:
        """The boxes with each edge at its expected position.

        Most regions are near duplicates of one with higher class `scores` [B, M, K]. NMS will
        remove them, so they are skipped, as are regions whose scores are all zero.
        """
        batch_size, region_count = tf.shape(boxes)[0], tf.shape(boxes)[1]
        max_scores, labels = tf.reduce_max(scores, -1), tf.argmax(scores, -1, output_type=tf.int32)
        indices, valid = apply_batched_nms(
            boxes,
            max_scores,
            labels,
            max_scores > 0,
            first_stage.image_sizes,
            self._duplicate_iou,
            region_count,
        )
        capacity = compute_capacity(valid, _COUNT_MULTIPLE)
        indices, valid = indices[:, :capacity], valid[:, :capacity, tf.newaxis]
        selected, features = gather_rows((boxes, features), indices)
        logits = self.compute_logits(first_stage, selected, features)
        offsets = expected_position(logits, BIN_POSITIONS) - _EDGES
        shifts = tf.where(valid, _compute_edge_frames(selected)[1] * offsets, 0.0)
        # ONNX converts only segment ids of rank 1.
        rows = tf.reshape(indices + region_count * tf.range(batch_size)[:, tf.newaxis], [-1])
        shifts = tf.math.unsorted_segment_sum(tf.reshape(shifts, [-1, 4]), rows, tf.size(labels))
        return boxes + tf.reshape(shifts, tf.shape(boxes))

    def compute_logits(
        self, first_stage: FirstStageOutputs, boxes: tf.Tensor, features: tf.Tensor
    ) -> tf.Tensor:
        """float32 [B, M, 4, GRID_SIZE], for each edge over its `BIN_POSITIONS`."""
        origins, units = _compute_edge_frames(boxes)
        maps = {
            level: self._reduce_channels(feature_map, first_stage.image_sizes / 2**level)
            for level, feature_map in first_stage.feature_maps.items()
        }
        aligner = RoIAligner(maps, self._canonical_size)
        windows = aligner.pool_boxes(origins + units * (_EDGES * _WINDOW_SCALE), GRID_SIZE)

        region = self.from_region(features)[:, :, tf.newaxis, tf.newaxis]
        cells = tf.cast(windows, region.dtype) + region + tf.cast(self.positions, region.dtype)
        cells = tf.nn.relu(tf.reshape(cells, [-1, GRID_SIZE, GRID_SIZE, _CHANNELS]))
        for conv in self.convs:
            cells = conv(cells)

        # Rows and columns share the layers that score each line as a minimum and a maximum edge.
        cells = tf.cast(cells, tf.float32)
        lines = tf.stack([tf.reduce_mean(cells, axis=2), tf.reduce_mean(cells, axis=1)], axis=1)
        logits = self.scores(normalize_features(self.along_lines(normalize_features(lines))))
        logits = tf.transpose(logits, [0, 3, 1, 2])
        shape = [tf.shape(boxes)[0], tf.shape(boxes)[1], 4, GRID_SIZE]
        return tf.reshape(logits, shape) + _PRIOR_LOGITS

    def _reduce_channels(self, feature_map: tf.Tensor, valid_size: tf.Tensor) -> tf.Tensor:
        """Fewer channels pool faster. Windows extend past the image, so padding is zeroed."""
        reduced = normalize_features(self.narrowing(feature_map))
        valid = compute_valid_mask(reduced, valid_size)[..., tf.newaxis]
        return reduced * tf.cast(valid, reduced.dtype)

    @classmethod
    def get_loss_weights(cls, config: schema.Task) -> dict[str, float]:
        return {"edge_loss": config.losses.refinement_weight}

    def compute_losses(
        self,
        first_stage: FirstStageOutputs,
        regions: Regions,
        boxes: tf.Tensor,
        ground_truth: GroundTruth,
        seeds: tf.Tensor,
    ) -> Losses:
        """Trains on a jittered sample of the refined `regions`, whose final boxes are `boxes`."""
        iou, max_iou, _ = target_assignment.compute_overlaps(boxes, ground_truth)
        matches = target_assignment.match_by_iou(iou, ground_truth)
        indices, valid = sample_across_objects(
            regions.valid & (max_iou >= NEAR_OBJECT_IOU),
            matches.indices,
            _SAMPLED_REGION_COUNT,
            seeds + SeedOffset.BOUNDARY_HEAD.value,
        )
        boxes, features, targets = gather_rows((boxes, regions.features, matches.boxes), indices)
        noise = generate_random_values(
            tf.random.stateless_normal,
            tf.shape(indices)[1] * 4,
            seeds + SeedOffset.BOUNDARY_JITTER.value,
        )
        jitter = tf.reshape(noise, tf.shape(boxes)) * _JITTER_STDDEV
        boxes = RPN_BOX_CODER.apply_deltas(boxes, jitter, first_stage.image_sizes)
        logits = self.compute_logits(first_stage, boxes, features)
        losses = compute_boundary_losses(logits, boxes, targets)
        return {"edge_loss": masked_mean(losses, valid, _SAMPLED_REGION_COUNT / 2)}

    def get_parameter_groups(self) -> ParameterGroups:
        return group_hidden_kernels(
            [self.narrowing, self.from_region, self.along_lines, *self.convs]
        )
