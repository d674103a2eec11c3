"""Translates TensorFlow's runtime errors into messages that users can act on."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from ctx_tf.data.dataset import Dataset
from ctx_tf.data.records import read_split
from ctx_tf.runtime.tensorflow_errors import parse_file_error
from ctx_tf.runtime.workers import read_tf_config
from ctx_tf.utils.errors import UserError

_WORKER_ERRORS = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


@contextlib.contextmanager
def translate_runtime_errors(datasets: Sequence[Dataset]) -> Iterator[None]:
    try:
        yield
    except tf.errors.DataLossError:
        # TensorFlow does not name the corrupt file, but `read_split` does.
        for dataset in datasets:
            for split in dataset.splits:
                collections.deque(read_split(dataset, split, masks=False), maxlen=0)
        raise
    except tf.errors.OpError as error:
        if isinstance(error, _WORKER_ERRORS) and read_tf_config():
            raise UserError(
                "Another worker was lost. Start them all again to resume from the last checkpoint."
            ) from error
        if file_error := parse_file_error(error.message):
            raise UserError(f"Cannot access {file_error.path}: {file_error.cause}.") from error
        if isinstance(error, tf.errors.ResourceExhaustedError):
            raise UserError(
                "The device ran out of memory. Raise task.gradient_accumulation_steps, or lower "
                "task.train_data.global_batch_size, task.validation_data.global_batch_size or "
                "task.model.input_size, or set runtime.mixed_precision_dtype=float16."
            ) from error
        raise
