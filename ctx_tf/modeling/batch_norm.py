"""Batch norms are always frozen, because an image's detections must not depend on its batch."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras


def freeze_batch_norms(model: tf_keras.Model) -> tf_keras.Model:
    for layer in model.submodules:
        if isinstance(layer, tf_keras.layers.BatchNormalization):
            layer.trainable = False
    return model


def create_mirrored_variable(create: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
    """A variable creator under which reading batch norm statistics needs no all-reduce.

    Otherwise the worker that writes a checkpoint would block on the others.
    """
    return create(**kwargs | {"synchronization": tf.VariableSynchronization.AUTO})
