"""A disk cache of training examples whose image is replaced by the backbone's frozen features.

A hit and a miss return the same float16 values, so the capacity changes the time but no result.
"""

import atexit
import contextlib
import gc
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import IO

import numpy as np
import safetensors.numpy
import tensorflow as tf

from ctx_tf.dataloaders.parser import Example
from ctx_tf.modeling.detector import Detector

type Arrays = dict[str, np.ndarray]


class ArrayStore:
    """Arrays by key, in one temporary file that the system deletes when the process ends.

    It stores at most `capacity` bytes, and at most half of the free disk space. Only the index is
    in memory. It is thread-safe.
    """

    def __init__(self, capacity: int, directory: str | None = None) -> None:
        self._capacity = capacity
        self._directory = directory
        self._file: IO[bytes] | None = None
        self._spans: dict[Hashable, tuple[int, int]] = {}
        self._lock = threading.Lock()
        self.byte_count = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._spans

    def read_arrays(self, key: Hashable) -> Arrays:
        offset, length = self._spans[key]
        with self._lock:
            file = self._open_file()
            file.seek(offset)
            data = file.read(length)
        return safetensors.numpy.load(data)

    def write_arrays(self, key: Hashable, arrays: Arrays) -> None:
        """Does nothing if the store or the disk is full."""
        data = safetensors.numpy.save(arrays)
        with self._lock, contextlib.suppress(OSError):
            file = self._open_file()
            if key in self or self.byte_count + len(data) > self._capacity:
                return
            file.seek(self.byte_count)
            if file.write(data) == len(data):
                self._spans[key] = self.byte_count, len(data)
                self.byte_count += len(data)

    def _open_file(self) -> IO[bytes]:
        if self._file is None:
            directory = self._directory or tempfile.gettempdir()
            self._capacity = min(self._capacity, shutil.disk_usage(directory).free // 2)
            self._file = tempfile.TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file


class FeatureCache:
    """Runs the frozen layers of `model` on one image at a time, as inference does."""

    def __init__(self, model: Detector, store: ArrayStore) -> None:
        # After `train_lib`, the iterator is garbage whose threads must stop before Python does.
        atexit.register(gc.collect)
        self._store = store
        specs = tf.TensorSpec([None, None, 3]), tf.TensorSpec([2])
        function = tf.function(model.compute_frozen_inputs, autograph=False)
        self._compute_features = function.get_concrete_function(*specs)

    def read_example(self, key: tf.Tensor, parse: Callable[[], Example]) -> Example:
        """Returns `parse()` with frozen features for its `image`, inside a `tf.data` function.

        Args:
            key: int64 [K], which identifies the result of `parse`.
        """
        templates: Example = {}  # Tracing a miss fills it, and `tf.cond` traces that branch first.

        def compute_missing() -> Example:
            example = parse()
            names = list(example)
            templates.update(example | self._compute_features.structured_outputs)
            del templates["image"]

            def compute_arrays(key: np.ndarray, *values: np.ndarray) -> Arrays:
                arrays = dict(zip(names, map(np.asarray, values), strict=True))
                image, size = tf.constant(arrays.pop("image")), tf.constant(arrays["size"])
                arrays |= {k: x.numpy() for k, x in self._compute_features(image, size).items()}
                self._store.write_arrays(key.tobytes(), arrays)
                return arrays

            return _call_python(compute_arrays, [key, *example.values()], templates)

        def read_stored() -> Example:
            return _call_python(lambda x: self._store.read_arrays(x.tobytes()), [key], templates)

        is_missing = tf.numpy_function(lambda x: x.tobytes() not in self._store, [key], tf.bool)
        return tf.cond(tf.reshape(is_missing, []), compute_missing, read_stored)


def _call_python(
    function: Callable[..., Arrays], inputs: list[tf.Tensor], templates: Example
) -> Example:
    """Calls `function` from a graph. Its results have the dtypes and shapes of `templates`."""
    names = list(templates)

    def list_outputs(*values: np.ndarray) -> list[np.ndarray]:
        arrays = function(*values)
        return [arrays[name] for name in names]

    outputs = tf.numpy_function(list_outputs, inputs, [x.dtype for x in templates.values()])
    return {
        name: tf.ensure_shape(output, templates[name].shape)
        for name, output in zip(names, outputs, strict=True)
    }
