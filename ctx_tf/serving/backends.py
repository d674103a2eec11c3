"""Creates the backend that runs a detector, from an export or from a model in memory."""

from pathlib import Path
from typing import Any

from ctx_tf.serving.backend_interface import Backend, RawOutputs
from ctx_tf.serving.export import layout
from ctx_tf.serving.export.metadata import ModelMetadata, read_metadata
from ctx_tf.serving.export.registry import get_export_format
from ctx_tf.utils.errors import UserError

__all__ = ["Backend", "ModelMetadata", "RawOutputs", "create_backend", "load_backend"]


def load_backend(path: str | Path) -> Backend:
    """Loads one version of an export, or the newest in the directory that holds the versions."""
    version_directory = layout.find_version(Path(path))
    if version_directory is None:
        raise UserError(f"{path} holds no exported model.")
    metadata = read_metadata(version_directory)
    load = get_export_format(metadata.format).load
    if load is None:
        raise UserError(
            f"Cannot run {version_directory}: the export format {metadata.format!r} has no backend."
        )
    return load(version_directory, metadata)


def create_backend(model: Any, metadata: ModelMetadata) -> Backend:
    """Runs the graphs that a SavedModel would hold, on a copy of the model's current weights."""
    from ctx_tf.serving.export.inference import build_inference_function
    from ctx_tf.serving.export.signatures import create_signatures
    from ctx_tf.serving.tensorflow_backend import TensorFlowBackend

    inference = build_inference_function(model, metadata, get_export_format("saved_model").passes)
    return TensorFlowBackend(inference.metadata, create_signatures(inference), inference)
