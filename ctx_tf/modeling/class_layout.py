"""Which entries of a variable belong to which class, and how they move to another class list."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras

from ctx_tf.structures.class_mapping import build_label_map

# The initial probability of all new classes together, relative to that of the background.
_NEW_CLASS_ODDS = 0.01


class SegmentKind(enum.Enum):
    SHARED = enum.auto()  # Independent of the classes.
    LOGITS = enum.auto()  # Softmax logits: the background's, then one per class.
    PER_LABEL = enum.auto()  # Other values of the background, then of each class.
    PER_CLASS = enum.auto()  # Values of each class, without the background.


class Segment(NamedTuple):
    """Consecutive entries of an axis: `width` of them if shared, else `width` per class."""

    kind: SegmentKind
    width: int = 1


# The segments of an axis, in order. Any entries after the last segment are shared.
type Layout = Sequence[Segment]

CLASS_LOGITS = Segment(SegmentKind.LOGITS)
CLASS_SCORES = Segment(SegmentKind.PER_CLASS)


class BoxHeadLayouts(NamedTuple):
    """The layouts of what the context parts read from the box head."""

    roi_map_channels: Layout
    features: Layout  # Its segments cover the whole axis.


class ClassIndexedVariable(NamedTuple):
    variable: tf.Variable
    inputs: Layout = ()  # Of axis -2
    outputs: Layout = ()  # Of axis -1
    is_classifier_bias: bool = False  # The one bias that sets the prior of each class.


def describe_outputs(
    layer: tf_keras.layers.Layer, outputs: Layout, is_classifier: bool = False
) -> list[ClassIndexedVariable]:
    """The kernel and bias of a dense or convolutional layer whose outputs have that layout."""
    return [
        ClassIndexedVariable(layer.kernel, outputs=outputs),
        ClassIndexedVariable(layer.bias, outputs=outputs, is_classifier_bias=is_classifier),
    ]


class ClassRemapper:
    """Converts the values of class-indexed variables to other classes, matched by name.

    A new class leaves the known classes' outputs unchanged. Its input weights are zero, and its
    logit is the background's minus a constant. Its other outputs keep their initial weights.
    """

    def __init__(self, source_classes: Sequence[str], target_classes: Sequence[str]) -> None:
        self._source_count = len(source_classes)
        # The source label of each target label; 0 for the background and for new classes.
        self._source_labels = np.array(build_label_map(target_classes, source_classes))
        self._is_new = self._source_labels == 0
        self._is_new[0] = False

    def remap(self, target: ClassIndexedVariable, value: np.ndarray) -> np.ndarray | None:
        """The source's `value` in the target's layout, or None if its shape does not fit."""
        shape = target.variable.shape
        axes = {-2: target.inputs, -1: target.outputs}
        maps = {
            axis: self._map_axis(layout, shape[axis]) for axis, layout in axes.items() if layout
        }
        source_shape = shape.as_list()
        for axis, axis_map in maps.items():
            source_shape[axis] = axis_map.source_size
        if list(value.shape) != source_shape:
            return None
        if inputs := maps.get(-2):
            value = np.where(inputs.is_new[:, np.newaxis], 0, value[..., inputs.indices, :])
        if outputs := maps.get(-1):
            keeps_initial = outputs.is_new & ~outputs.is_logit
            value = np.where(keeps_initial, target.variable.numpy(), value[..., outputs.indices])
            if target.is_classifier_bias and self._is_new.any():
                log_odds = math.log(_NEW_CLASS_ODDS / self._is_new.sum())
                value = np.where(outputs.is_new & outputs.is_logit, value + log_odds, value)
        return value

    def _map_axis(self, layout: Layout, size: int) -> _AxisMap:
        indices, is_new, is_logit = np.arange(size), np.zeros(size, bool), np.zeros(size, bool)
        start = source_start = 0
        for kind, width in layout:
            rows, new_rows, source_rows = np.zeros(1, int), np.zeros(1, bool), 1
            if kind != SegmentKind.SHARED:
                first = int(kind == SegmentKind.PER_CLASS)
                rows = np.maximum(self._source_labels[first:] - first, 0)
                new_rows, source_rows = self._is_new[first:], self._source_count + 1 - first
            span = slice(start, start + len(rows) * width)
            indices[span] = source_start + (rows[:, np.newaxis] * width + np.arange(width)).ravel()
            is_new[span], is_logit[span] = new_rows.repeat(width), kind == SegmentKind.LOGITS
            start, source_start = span.stop, source_start + source_rows * width
        indices[start:] += source_start - start
        return _AxisMap(indices, is_new, is_logit, size + source_start - start)


class _AxisMap(NamedTuple):
    """For each entry of a target axis."""

    indices: np.ndarray  # Into the source axis. A new class's logit has the background's index.
    is_new: np.ndarray
    is_logit: np.ndarray
    source_size: int
