"""Random sampling of anchors and RoIs for the losses.

Each image has its own seed in `seeds`, int64 [B, 2], so its sample is the same on any replica.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import tensorflow as tf

from ctx_tf.ops.batching import MASKED_LOGIT, map_images, select_top_k


class SeedOffset(IntEnum):
    """What each sampler adds to an image's seed. The seeds of two images differ by at least 8."""

    RPN = 0
    PROPOSAL_REFINER = 1
    BOX_HEAD = 2
    BOUNDARY_HEAD = 3
    BOUNDARY_JITTER = 4


class Sample(NamedTuple):
    """Each field is [B, count], with the positives first."""

    indices: tf.Tensor
    positive: tf.Tensor
    valid: tf.Tensor  # False for padding, where an image has too few candidates.


def generate_random_values(
    generator: Callable[..., tf.Tensor], count: int | tf.Tensor, seeds: tf.Tensor
) -> tf.Tensor:
    """float32 [B, count] from a stateless generator, such as `tf.random.stateless_uniform`."""
    shape = tf.stack([count])
    return map_images(lambda seed: generator(shape, seed), [seeds], tf.TensorSpec([None]))


def sample_balanced(
    positive: tf.Tensor, negative: tf.Tensor, count: int, positive_fraction: float, seeds: tf.Tensor
) -> Sample:
    """Samples `count` boxes per image, at most `positive_fraction` of them positive.

    Args:
        positive, negative: bool [B, N], disjoint.
    """
    noise = generate_random_values(tf.random.stateless_uniform, tf.shape(positive)[1], seeds)
    max_positives = max(int(count * positive_fraction), 1)
    positive_noise, _ = select_top_k(tf.where(positive, noise, -1.0), max_positives)
    positive &= noise >= positive_noise[:, -1:]
    priority = tf.where(positive, noise + 2, tf.where(negative, noise, -1.0))
    priority, indices = select_top_k(priority, count)
    return Sample(indices, priority >= 2, priority >= 0)


def sample_across_objects(
    eligible: tf.Tensor, object_indices: tf.Tensor, count: int, seeds: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Samples `count` boxes per image, with about the same probability for each object.

    Args:
        eligible: bool [B, N].
        object_indices: [B, N], the index of each box's object.

    Returns:
        Indices [B, min(count, N)] and their validity mask.
    """
    batch_size, box_count = tf.shape(object_indices)[0], tf.shape(object_indices)[1]
    # Unique across the images of the batch.
    object_ids = tf.cast(object_indices, tf.int32) * batch_size
    object_ids += tf.range(batch_size)[:, tf.newaxis]
    boxes_per_object = tf.math.unsorted_segment_sum(
        tf.cast(eligible, tf.float32), object_ids, tf.reduce_max(object_ids) + 1
    )
    inverse_weights = 1 + tf.gather(boxes_per_object, object_ids)
    # The smallest exponential variates, each over its weight, are a sample without replacement.
    uniform = generate_random_values(tf.random.stateless_uniform, box_count, seeds)
    priority = tf.where(eligible, tf.math.log1p(-uniform) * inverse_weights, MASKED_LOGIT)
    priority, indices = select_top_k(priority, count)
    return indices, priority > MASKED_LOGIT
