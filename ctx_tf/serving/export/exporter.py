"""Writes the next version of an export, in any registered format."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctx_tf.serving.backend_interface import Backend
from ctx_tf.serving.export import layout
from ctx_tf.serving.export.inference import build_inference_function
from ctx_tf.serving.export.metadata import DEFAULT_FORMAT, ModelMetadata, write_metadata
from ctx_tf.serving.export.registry import ExportFormat, get_export_format
from ctx_tf.serving.export.verification import verify_export
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import write_atomically


def export_model(
    model: Any,
    metadata: ModelMetadata,
    output_directory: Path,
    format_name: str = DEFAULT_FORMAT,
    passes: Sequence[str] | None = None,
    sample_images: Sequence[np.ndarray] = (),
    compute_ap: Callable[[Backend], float | None] | None = None,
) -> Path:
    """Writes the next numbered version in `output_directory` atomically, and returns its path.

    Args:
        metadata: A `precision` of int8 quantizes the export of a float32 `model`.
        passes: The graph passes to apply. By default, all that the format supports.
        sample_images: Training images, uint8 [h, w, 3], for verification and int8 calibration.
        compute_ap: Returns a backend's box AP on validation images, or None without any.
    """
    export_format = get_export_format(format_name)
    export_format.check_request(format_name, metadata.precision, passes)
    if export_format.find_unsupported and (cause := export_format.find_unsupported(model)):
        raise UserError(
            f"Cannot export {metadata.experiment or 'the model'} to {format_name}: {cause}. "
            f"The format {DEFAULT_FORMAT} supports every detector."
        )
    version_directory = layout.get_next_version(output_directory)
    inference = build_inference_function(
        model,
        dataclasses.replace(metadata, format=format_name),
        export_format.passes if passes is None else passes,
    )
    metadata = inference.metadata
    try:
        with write_atomically(version_directory) as stage:
            stage.mkdir()
            export_format.write(inference, stage)
            if export_format.needs_verification and export_format.load:
                verify_export(export_format.load(stage, metadata), inference, sample_images)
            if metadata.precision == "int8":
                _quantize_export(export_format, stage, metadata, sample_images, compute_ap)
            write_metadata(stage, metadata)
    except OSError as error:
        cause = error.strerror or str(error)
        raise UserError(f"Cannot export to {version_directory}: {cause}.") from error
    return version_directory


def _quantize_export(
    export_format: ExportFormat,
    directory: Path,
    metadata: ModelMetadata,
    calibration_images: Sequence[np.ndarray],
    compute_ap: Callable[[Backend], float | None] | None,
) -> None:
    def evaluate_export() -> float | None:
        load = export_format.load
        return compute_ap(load(directory, metadata)) if compute_ap and load else None

    assert export_format.quantize is not None
    float_ap = evaluate_export()
    export_format.quantize(directory, calibration_images)
    int8_ap = evaluate_export()
    logger.info(f"Calibrated int8 on {len(calibration_images)} training images.")
    if float_ap is None or int8_ap is None:
        logger.warning("Its cost in AP was not measured, because there are no val images.")
    else:
        logger.info(
            f"int8 costs {100 * (float_ap - int8_ap):z.1f} AP on val: "
            f"{100 * int8_ap:.1f}, against {100 * float_ap:.1f} in float32."
        )
