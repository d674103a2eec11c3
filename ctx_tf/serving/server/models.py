"""The model that the server runs, and its replacement by a newer version of the export."""

import contextlib
import dataclasses
import gc
import io
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from ctx_tf.serving.backends import RawOutputs
from ctx_tf.serving.export.layout import find_version
from ctx_tf.serving.predictor import Predictor
from ctx_tf.utils.console import logger

POLL_INTERVAL_SECONDS = 1.0
_WARMUP_IMAGE_SHAPE = (64, 64, 3)


@dataclasses.dataclass(frozen=True)
class ServedModel:
    version: int
    predictor: Predictor
    example_outputs: RawOutputs  # They give the outputs' types and shapes.

    @classmethod
    def create(cls, predictor: Predictor, version: int = 1) -> ServedModel:
        """Runs both signatures once, so that no request waits for graph optimization."""
        pixels, encoded = np.zeros(_WARMUP_IMAGE_SHAPE, np.uint8), io.BytesIO()
        Image.fromarray(pixels).save(encoded, "JPEG")
        predictor.backend.detect_encoded(encoded.getvalue())
        return cls(version, predictor, predictor.backend.detect_pixels(pixels))


class ModelSource:
    """Holds the model for new requests. A request keeps the one that it started with."""

    def __init__(self, model: ServedModel) -> None:
        self.model = model

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Keeps `model` up to date within the block."""
        yield


class ExportSource(ModelSource):
    """Serves the newest version of an export."""

    def __init__(self, path: Path) -> None:
        self._path = path
        version_directory = find_version(path) or path
        self._file_states = _list_file_states(version_directory)
        super().__init__(_load_version(version_directory))

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        stop_event = threading.Event()

        def poll() -> None:
            while not stop_event.wait(POLL_INTERVAL_SECONDS):
                self.reload_if_changed()

        thread = threading.Thread(target=poll, name="ctx-tf-export-watcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def reload_if_changed(self) -> None:
        """A version that fails to load, as during a copy, is tried again when its files change."""
        try:
            version_directory = find_version(self._path)
            if version_directory is None:
                return
            file_states = _list_file_states(version_directory)
        except OSError:  # Files are being replaced. The next poll sees the result.
            return
        if file_states == self._file_states:
            return
        self._file_states = file_states
        try:
            self.model = _load_version(version_directory)
        except Exception as error:  # No defect of a new version may stop the current one.
            logger.warning(f"Still serving version {self.model.version}: {error}")
        else:
            logger.info(f"Serving version {self.model.version}.")
        gc.collect()  # A loaded graph has reference cycles.


def _list_file_states(directory: Path) -> set[tuple[Path, int, int]]:
    """Returns each file's path, size and modification time."""
    statuses = {path: path.stat() for path in directory.rglob("*") if path.is_file()}
    return {(path, status.st_size, status.st_mtime_ns) for path, status in statuses.items()}


def _load_version(directory: Path) -> ServedModel:
    version = int(directory.name) if directory.name.isdecimal() else 1
    return ServedModel.create(Predictor.load(directory), version)
