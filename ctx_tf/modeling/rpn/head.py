"""The RPN's head and its losses."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import tensorflow as tf

from ctx_tf.configs import schema
from ctx_tf.losses.reduction import Losses
from ctx_tf.losses.rpn import RPNPredictions, compute_rpn_losses
from ctx_tf.losses.sampling import SeedOffset
from ctx_tf.losses.target_assignment import GroundTruth
from ctx_tf.modeling.garden_layers import GardenRPNHead, get_norm_arguments
from ctx_tf.modeling.parameter_groups import ParameterGroups, group_hidden_kernels
from ctx_tf.modeling.part import DetectorPart
from ctx_tf.modeling.rpn.anchors import AnchorGenerator


class RPNOutputs(NamedTuple):
    """For N cells of A anchors each."""

    hidden: tf.Tensor  # [B, N, C]
    logits: tf.Tensor  # float32 [B, N * A]
    deltas: tf.Tensor  # float32 [B, N * A, 4]


class RPNHead(DetectorPart, GardenRPNHead):
    """`supports_windows` says whether a cell's outputs depend on its 3x3 window only."""

    def __init__(self, supports_windows: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_windows = supports_windows

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        return cls(
            config.rpn_reads_windows(),
            min_level=config.min_level,
            max_level=config.max_level,
            num_anchors_per_location=AnchorGenerator(config.anchor).anchors_per_cell,
            **config.rpn_head.as_dict(),
            **get_norm_arguments(config),
        )

    def call(self, maps: Mapping[int, tf.Tensor]) -> dict[int, RPNOutputs]:
        """Maps [B, H, W, C] by level to the outputs of all their cells, in row-major order."""
        return {
            level: self._predict_anchors(self.compute_hidden_map(feature_map, level))
            for level, feature_map in maps.items()
        }

    def run_on_windows(self, windows: tf.Tensor) -> RPNOutputs:
        """The outputs of single cells, from their windows [B, N, 9 * C]."""
        (conv,), width = self.hidden_layers, windows.shape[-1]
        kernel = tf.reshape(tf.cast(conv.kernel, windows.dtype), [width, -1])
        hidden = tf.reshape(windows, [-1, width]) @ kernel
        hidden = self.apply_activation(tf.nn.bias_add(hidden, tf.cast(conv.bias, windows.dtype)))
        hidden = tf.reshape(hidden, [tf.shape(windows)[0], 1, -1, conv.filters])
        return self._predict_anchors(hidden)

    def _predict_anchors(self, hidden: tf.Tensor) -> RPNOutputs:
        batch_size = tf.shape(hidden)[0]
        return RPNOutputs(
            tf.reshape(hidden, [batch_size, -1, hidden.shape[-1]]),
            tf.reshape(tf.cast(self.classifier(hidden), tf.float32), [batch_size, -1]),
            tf.reshape(tf.cast(self.regressor(hidden), tf.float32), [batch_size, -1, 4]),
        )

    @classmethod
    def get_loss_weights(cls, config: schema.Task) -> dict[str, float]:
        return {
            "rpn_score_loss": config.losses.rpn_score_weight,
            "rpn_box_loss": config.losses.rpn_box_weight,
        }

    def compute_losses(
        self,
        predictions: RPNPredictions,
        ground_truth: GroundTruth,
        seeds: tf.Tensor,
        config: schema.Task,
    ) -> Losses:
        seeds += SeedOffset.RPN.value
        score_loss, box_loss = compute_rpn_losses(predictions, ground_truth, seeds, config)
        return {"rpn_score_loss": score_loss, "rpn_box_loss": box_loss}

    def get_parameter_groups(self) -> ParameterGroups:
        return group_hidden_kernels(self.hidden_layers)
