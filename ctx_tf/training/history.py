"""A model's training curves, from its TensorBoard logs."""

import collections
from pathlib import Path

import tensorflow as tf

from ctx_tf.training.layout import TRAINING_LOGS, VALIDATION_LOGS


def read_curves(directory: Path) -> dict[str, list[tuple[int, float]]]:
    """Returns each summary's steps and values. A step that was repeated has its last value."""
    curves: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for logs in (TRAINING_LOGS, VALIDATION_LOGS):
        for file in sorted((directory / logs).glob("events.out.tfevents.*")):
            # A run that was killed leaves a truncated record at the end.
            records = tf.data.TFRecordDataset(str(file)).ignore_errors().batch(4096)
            for batch in records.as_numpy_iterator():
                for event in map(tf.compat.v1.Event.FromString, batch):
                    for value in event.summary.value:
                        curves[value.tag][event.step] = float(tf.make_ndarray(value.tensor))
    return {name: sorted(points.items()) for name, points in curves.items()}
