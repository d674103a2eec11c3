"""Selection from padded batches [B, N, ...], and the sizes that they are padded to."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

# Ranks below every valid logit or score.
MASKED_LOGIT = -1e9
_COUNT_MULTIPLE = 16
_MAX_DOUBLINGS = 24
_MAX_UNROLLED_BATCH_SIZE = 16


def gather_rows[Rows](rows: Rows, indices: tf.Tensor) -> Rows:
    """Gathers indices [B, M] from every [B, N, ...] tensor of a structure."""
    return tf.nest.map_structure(lambda row: tf.gather(row, indices, batch_dims=1), rows)


def concat_rows[Rows](parts: Sequence[Rows]) -> Rows:
    """Concatenates structures of [B, N, ...] tensors along N."""
    return tf.nest.map_structure(lambda *rows: tf.concat(rows, axis=1), *parts)


def map_images(
    function: Callable[..., tf.Tensor], batches: Sequence[tf.Tensor], spec: tf.TensorSpec
) -> tf.Tensor:
    """Stacks the results of `function`, of type `spec`, for each image's rows of `batches`.

    A small batch of known size is unrolled. A graph without a loop is faster to trace, to optimize
    and to run, and converts to more runtimes.
    """
    batch_size = batches[0].shape[0]
    if batch_size is None or batch_size > _MAX_UNROLLED_BATCH_SIZE:
        return tf.map_fn(lambda rows: function(*rows), tuple(batches), fn_output_signature=spec)
    return tf.stack(list(map(function, *(tf.unstack(x, batch_size) for x in batches))))


def select_top_k(scores: tf.Tensor, k: int | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The values and indices [B, min(k, N)] of each row's highest scores [B, N]."""
    return tf.math.top_k(scores, tf.minimum(k, tf.shape(scores)[1]))


def round_up_count(count: tf.Tensor, multiple: int = _COUNT_MULTIPLE) -> tf.Tensor:
    """The positive size that a data-dependent `count` is padded to, so that few shapes occur.

    On a CPU it is the next `multiple`. cuDNN tunes each convolution again for each new shape, so
    with a GPU it is the next power of two, and at least 16.
    """
    if not tf.config.list_logical_devices("GPU"):
        return tf.maximum((count + multiple - 1) // multiple, 1) * multiple
    sizes = _COUNT_MULTIPLE << np.arange(_MAX_DOUBLINGS, dtype=np.int32)
    return tf.reduce_min(tf.where(count <= sizes, sizes, sizes[-1]))


def compute_capacity(mask: tf.Tensor, multiple: int = _COUNT_MULTIPLE) -> tf.Tensor:
    """A padded size that holds the true entries of any row of `mask` [B, N]."""
    max_count = tf.reduce_max(tf.reduce_sum(tf.cast(mask, tf.int32), axis=1))
    return round_up_count(max_count, multiple)
