"""The optimizer group of each variable.

A group is stored on the variable, because the Model Garden creates an optimizer without its model.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf
import tf_keras

_ATTRIBUTE = "ctx_tf_parameter_group"


class ParameterGroup(enum.Enum):
    DEFAULT = enum.auto()
    # Trains at `backbone_learning_rate_factor` times the learning rate.
    BACKBONE = enum.auto()
    # Randomly initialized hidden kernels, which Muon updates if `muon_rate_factor` is set. They
    # have one optimizer slot fewer, so changing this group changes the keys of checkpoints.
    HIDDEN_KERNEL = enum.auto()


type ParameterGroups = Mapping[ParameterGroup, Sequence[tf.Variable]]


def group_hidden_kernels(layers: Iterable[tf_keras.layers.Layer]) -> ParameterGroups:
    """The kernels of dense and convolutional `layers`. Separable convolutions stay in DEFAULT."""
    kinds = tf_keras.layers.Dense, tf_keras.layers.Conv2D
    return {ParameterGroup.HIDDEN_KERNEL: [x.kernel for x in layers if isinstance(x, kinds)]}


def assign_parameter_groups(groups: ParameterGroups) -> None:
    for group, variables in groups.items():
        for variable in variables:
            # An optimizer updates each replica's copy of a distributed variable.
            for copy in (variable, *getattr(variable, "values", ())):
                setattr(copy, _ATTRIBUTE, group)


def get_parameter_group(variable: tf.Variable) -> ParameterGroup:
    return getattr(variable, _ATTRIBUTE, ParameterGroup.DEFAULT)
