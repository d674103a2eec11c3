import numpy as np
import tensorflow as tf

from ctx_tf.modeling.class_layout import (
    CLASS_LOGITS,
    CLASS_SCORES,
    ClassIndexedVariable,
    ClassRemapper,
    Segment,
    SegmentKind,
)

# "b" is removed, "a" and "c" are swapped, and "x" and "y" are new.
REMAPPER = ClassRemapper(["a", "b", "c"], ["C", "x", "a", "y"])


def test_remap_moves_outputs_and_gives_new_classes_a_low_prior():
    layout = [CLASS_LOGITS, Segment(SegmentKind.PER_LABEL, 2)]
    target = ClassIndexedVariable(tf.Variable([-1.0] * 16), outputs=layout, is_classifier_bias=True)
    actual = REMAPPER.remap(target, np.array([10, 11, 12, 13, 0, 1, 2, 3, 4, 5, 6, 7, 99.0]))
    new_logit = 10 + np.log(0.01 / 2)
    expected = [10, 13, new_logit, 11, new_logit, 0, 1, 6, 7, -1, -1, 2, 3, -1, -1, 99]
    np.testing.assert_allclose(actual, expected)


def test_remap_zeroes_inputs_of_new_classes():
    inputs = [Segment(SegmentKind.SHARED, 2), CLASS_SCORES]
    target = ClassIndexedVariable(tf.Variable(tf.ones([7, 5])), inputs, [CLASS_LOGITS])
    actual = REMAPPER.remap(target, np.outer([1, 2, 3, 4, 5, 6], [10, 11, 12, 13]))
    np.testing.assert_array_equal(actual, np.outer([1, 2, 5, 0, 3, 0, 6], [10, 13, 10, 11, 10]))


def test_remap_returns_none_for_another_shape():
    target = ClassIndexedVariable(tf.Variable(tf.ones([2, 5])), outputs=[CLASS_LOGITS])
    assert REMAPPER.remap(target, np.ones((2, 4))) is not None
    assert REMAPPER.remap(target, np.ones((2, 5))) is None
    assert REMAPPER.remap(target, np.ones((3, 4))) is None
