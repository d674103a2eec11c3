"""Runs a detector's TensorFlow signatures, from a SavedModel or from memory."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ctx_tf.runtime.private_apis import limit_graph_optimization
from ctx_tf.runtime.tensorflow_errors import describe_error
from ctx_tf.serving.backend_interface import Backend, RawOutputs
from ctx_tf.serving.export.layout import BYTES_SIGNATURE, PIXELS_SIGNATURE
from ctx_tf.serving.export.metadata import ModelMetadata
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import use_glob_safe_path


class TensorFlowBackend(Backend):
    def __init__(
        self, metadata: ModelMetadata, signatures: Mapping[str, Any], variable_owner: object
    ) -> None:
        """Signatures refer to their variables weakly, so `variable_owner` is kept alive."""
        output_specs = signatures[BYTES_SIGNATURE].structured_outputs
        max_detections = output_specs["detection_scores"].shape[1]  # 0.4.0 did not record it.
        super().__init__(dataclasses.replace(metadata, max_detections=max_detections))
        self.signatures = signatures
        self._variable_owner = variable_owner

    @classmethod
    def load(cls, version_directory: Path, metadata: ModelMetadata) -> TensorFlowBackend:
        try:
            with use_glob_safe_path(version_directory) as path:
                module = tf.saved_model.load(str(path))
        except (OSError, IndexError, RuntimeError, ValueError, tf.errors.OpError) as error:
            cause = describe_error(str(error))
            raise UserError(f"{version_directory} is corrupt: {cause}") from error
        return cls(metadata, module.signatures, module)

    def detect_pixels(self, pixels: np.ndarray) -> RawOutputs:
        return self._call_signature(PIXELS_SIGNATURE, pixels[np.newaxis])

    def detect_encoded(self, encoded: bytes, name: str = "the image") -> RawOutputs:
        try:
            return self._call_signature(BYTES_SIGNATURE, [encoded])
        except tf.errors.InvalidArgumentError:
            # Pillow decodes more formats than the graph, and names the cause when it fails.
            return super().detect_encoded(encoded, name)

    def _call_signature(self, name: str, batch: np.ndarray | list[bytes]) -> RawOutputs:
        with limit_graph_optimization():
            tensors = self.signatures[name](tf.constant(batch))
        outputs = {key: tensor.numpy()[0, ...] for key, tensor in tensors.items()}
        class_names = [class_name.decode() for class_name in outputs["detection_class_names"]]
        return outputs | {"detection_class_names": np.array(class_names, object)}
