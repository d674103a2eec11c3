"""Runs an ONNX export with ONNX Runtime. It does not import TensorFlow."""

import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ctx_tf.serving.backend_interface import Backend, RawOutputs
from ctx_tf.serving.export.metadata import ModelMetadata
from ctx_tf.serving.reduced_decoding import load_reduced_rgb
from ctx_tf.utils.errors import UserError

MODEL_NAME = "model.onnx"
PIXELS_NAME = "pixels"
# An initializer of zeros, int32 [2]. As an input, it is the full height and width of an image that
# was decoded at a reduced size.
IMAGE_SIZE_NAME = "image_size"
# Each adds about 5% to the loading time, and saves nothing measurable in a run.
_SKIPPED_OPTIMIZERS = (
    "ConstantSharing",
    "GatherSliceToSplitFusion",
    "GemmActivationFusion",
    "MatmulTransposeFusion",
)


def import_onnxruntime() -> ModuleType:
    """Its official builds upload telemetry, unless this variable is set before the import."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return importlib.import_module("onnxruntime")


def create_session(serialized_model: bytes, simplified_path: Path | None = None) -> Any:
    """Returns an `InferenceSession` on the CPU.

    Given `simplified_path`, it applies only the portable optimizations, and saves the result there.
    """
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.process_cpu_count()  # Its default ignores the CPU affinity.
    # A spinning thread would take a core from the server's other request.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 3  # It would warn that an input overrides an initializer.
    if simplified_path is not None:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(simplified_path)
    skipped = _SKIPPED_OPTIMIZERS if simplified_path is None else ()
    return onnxruntime.InferenceSession(
        serialized_model, options, ["CPUExecutionProvider"], disabled_optimizers=skipped
    )


class OnnxBackend(Backend):
    def __init__(self, version_directory: Path, metadata: ModelMetadata) -> None:
        import onnx

        import_onnxruntime()  # A missing package must not be reported as a corrupt model.
        super().__init__(metadata)
        path = version_directory / MODEL_NAME
        # The file declares one input, as other runtimes expect. Concatenated protocol buffers are
        # merged when parsed, so this declares a second without parsing the model twice.
        size_input = onnx.helper.make_tensor_value_info(
            IMAGE_SIZE_NAME, onnx.TensorProto.INT32, [2]
        )
        addition = onnx.ModelProto(graph=onnx.GraphProto(input=[size_input])).SerializeToString()
        try:
            self._session = create_session(path.read_bytes() + addition)
        except Exception as error:  # ONNX Runtime's errors have no narrower base class.
            raise UserError(f"Cannot load {path}: {' '.join(str(error).split())}") from error
        self._output_names = [output.name for output in self._session.get_outputs()]

    def detect_pixels(self, pixels: np.ndarray) -> RawOutputs:
        return self._run_session(pixels, pixels.shape[:2])

    def detect_encoded(self, encoded: bytes, name: str = "the image") -> RawOutputs:
        metadata = self.metadata
        assert metadata.input_size is not None
        pixels, image_size = load_reduced_rgb(
            encoded, name, metadata.input_size, metadata.tile_scale, metadata.pixel_format
        )
        return self._run_session(pixels, image_size)

    def _run_session(self, pixels: np.ndarray, image_size: tuple[int, ...]) -> RawOutputs:
        inputs = {PIXELS_NAME: pixels[np.newaxis], IMAGE_SIZE_NAME: np.array(image_size, np.int32)}
        values = self._session.run(self._output_names, inputs)
        return {name: value[0, ...] for name, value in zip(self._output_names, values, strict=True)}
