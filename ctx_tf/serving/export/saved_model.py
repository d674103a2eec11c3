"""The `saved_model` export format."""

from pathlib import Path
from typing import TYPE_CHECKING

from ctx_tf.runtime.tensorflow_errors import describe_error
from ctx_tf.serving.backend_interface import Backend
from ctx_tf.serving.export.metadata import ModelMetadata
from ctx_tf.serving.export.registry import ExportFormat, register_export_format

if TYPE_CHECKING:
    from ctx_tf.serving.export.inference import InferenceFunction


def write_saved_model(inference: InferenceFunction, directory: Path) -> None:
    import tensorflow as tf

    from ctx_tf.serving.export.signatures import create_signatures

    module = tf.Module()
    module.weights = inference.weights
    signatures = create_signatures(inference)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        tf.saved_model.save(module, str(directory), signatures, options)
    except tf.errors.OpError as error:
        raise OSError(describe_error(error.message)) from error


def load_saved_model(directory: Path, metadata: ModelMetadata) -> Backend:
    from ctx_tf.serving.tensorflow_backend import TensorFlowBackend

    return TensorFlowBackend.load(directory, metadata)


register_export_format(
    "saved_model",
    ExportFormat(
        write=write_saved_model,
        load=load_saved_model,
        passes=("weight_folding", "winograd", "onednn_bypass"),
        precisions=("float32", "bfloat16", "float16"),
        needs_verification=False,  # It stores the reference graph itself.
    ),
)
