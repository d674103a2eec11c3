"""The `onnx` export format."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ctx_tf.serving.export.registry import ExportFormat, register_export_format
from ctx_tf.serving.onnx_backend import MODEL_NAME, OnnxBackend

if TYPE_CHECKING:
    from ctx_tf.serving.export.inference import InferenceFunction


def write_onnx_model(inference: InferenceFunction, directory: Path) -> None:
    from ctx_tf.serving.export.onnx_converter import convert_to_onnx

    convert_to_onnx(inference, directory / MODEL_NAME)


def quantize_onnx_model(directory: Path, calibration_images: Sequence[np.ndarray]) -> None:
    from ctx_tf.serving.export.onnx_quantization import quantize_convolutions

    quantize_convolutions(directory / MODEL_NAME, calibration_images)


def find_unsupported_setting(model: Any) -> str | None:
    config = model.config
    for key, value, supported_value in (
        ("decoder.type", config.decoder.type, "fpn"),
        ("detection_head.type", config.detection_head.type, "fc"),
        ("backbone.resnet.deformable", config.backbone.resnet.deformable, False),
    ):
        if value != supported_value:
            return f"it supports the FPN detectors, and not task.model.{key}={str(value).lower()}"
    return None


register_export_format(
    "onnx",
    ExportFormat(
        write=write_onnx_model,
        load=OnnxBackend,
        find_unsupported=find_unsupported_setting,
        quantize=quantize_onnx_model,
    ),
)
