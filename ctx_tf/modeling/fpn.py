"""The Model Garden's feature pyramid network, with its batch norms frozen or omitted."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tf_keras
from official.vision.modeling.decoders import fpn

from ctx_tf.configs import schema
from ctx_tf.modeling.batch_norm import freeze_batch_norms
from ctx_tf.modeling.garden_layers import get_norm_arguments
from ctx_tf.modeling.parameter_groups import ParameterGroups, group_hidden_kernels
from ctx_tf.modeling.part import DetectorPart


class FPN(DetectorPart, tf_keras.Model):
    """Maps the backbone's [B, H, W, C] by level to the pyramid's. Levels are strings."""

    def __init__(self, use_batch_norm: bool, **kwargs: Any) -> None:
        # Checkpoints number the layers by their depth in the graph, so a stock graph is kept as is.
        stock = freeze_batch_norms(fpn.FPN(**kwargs, use_keras_layer=not use_batch_norm))
        outputs = stock.output
        if not use_batch_norm:
            outputs = {level: stock.get_layer(f"norm_{level}").input for level in outputs}
        super().__init__(inputs=stock.input, outputs=outputs, name="fpn")

    def get_parameter_groups(self) -> ParameterGroups:
        return group_hidden_kernels(self.layers)


def build_fpn(config: schema.Detector, input_specs: Mapping[str, tf.TensorShape]) -> FPN:
    return FPN(
        input_specs=input_specs,
        min_level=config.min_level,
        max_level=config.max_level,
        num_filters=config.decoder.fpn.num_filters,
        fusion_type=config.decoder.fpn.fusion_type,
        use_separable_conv=config.decoder.fpn.use_separable_conv,
        **get_norm_arguments(config),
    )
