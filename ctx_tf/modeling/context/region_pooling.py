"""Region Average Pooling and global average pooling (GAP) in the detector."""

from typing import Any, Self

import tensorflow as tf

from ctx_tf.configs import schema
from ctx_tf.layers.region_average_pooling import RegionAveragePooling
from ctx_tf.modeling.class_layout import BoxHeadLayouts, ClassIndexedVariable
from ctx_tf.modeling.part import DetectorPart
from ctx_tf.modeling.rpn.proposals import Proposals
from ctx_tf.ops.padding_masks import masked_spatial_mean


class RegionPooling(DetectorPart, RegionAveragePooling):
    """`mode` is gap, rap or weighted_rap."""

    def __init__(self, mode: str, **kwargs: Any) -> None:
        super().__init__(name="region_average_pooling", **kwargs)
        self._mode = mode

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        return cls(config.context.pooling)

    def compute_context(
        self,
        feature_map: tf.Tensor,
        valid_size: tf.Tensor,
        proposals: Proposals,
        roi_maps: tf.Tensor,
    ) -> tf.Tensor:
        """Each image's context [B, C], from its map [B, H, W, C] or RoI maps [B, P, h, w, C]."""
        if self._mode == "gap":
            return masked_spatial_mean(feature_map, valid_size)
        weights = proposals.scores if self._mode == "weighted_rap" else proposals.valid
        return self.pool_context(roi_maps, weights)

    def get_class_indexed_variables(self, layouts: BoxHeadLayouts) -> list[ClassIndexedVariable]:
        if not (channels := layouts.roi_map_channels):
            return []
        return [
            ClassIndexedVariable(self.region_kernel, channels, channels),
            ClassIndexedVariable(self.context_kernel, channels, channels),
            ClassIndexedVariable(self.bias, outputs=channels),
        ]
