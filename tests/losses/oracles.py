"""Ground truth for the tests of the losses, and their terms in NumPy."""

import numpy as np
import tensorflow as tf

from ctx_tf.losses.target_assignment import GroundTruth


def build_ground_truth(boxes, labels, crowd):
    """Of a single image."""
    return GroundTruth(
        tf.constant([boxes], tf.float32), tf.constant([labels]), tf.constant([crowd]) > 0
    )


def binary_cross_entropy(targets, logits):
    probabilities = 1 / (1 + np.exp(-np.float64(logits)))
    return -targets * np.log(probabilities) - (1 - targets) * np.log(1 - probabilities)
