"""The registry of export formats."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ctx_tf.serving.backend_interface import Backend
from ctx_tf.serving.export.metadata import ModelMetadata
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.registry import Registry

if TYPE_CHECKING:
    from ctx_tf.serving.export.inference import InferenceFunction

# Each registers its format when imported, and imports its runtime only when it is used.
_BUILT_IN_MODULES = ("ctx_tf.serving.export.saved_model", "ctx_tf.serving.export.onnx_model")


@dataclasses.dataclass(frozen=True)
class ExportFormat:
    """How to write, and optionally run, one kind of export.

    Attributes:
        write: Writes the model into an existing, empty directory.
        load: Opens such a directory. Without it, ctx-tf can neither run nor verify the export.
        passes: The graph passes that the format supports. All are applied by default.
        precisions: The compute dtypes that the format supports.
        find_unsupported: Given a detector, says why the format cannot express it, or returns None.
        quantize: Converts a written float32 export to int8 in place, given calibration images,
            each uint8 [h, w, 3].
        needs_verification: Whether an export must agree with TensorFlow before it is published.
    """

    write: Callable[[InferenceFunction, Path], None]
    load: Callable[[Path, ModelMetadata], Backend] | None = None
    passes: tuple[str, ...] = ("weight_folding",)
    precisions: tuple[str, ...] = ("float32",)
    find_unsupported: Callable[[Any], str | None] | None = None
    quantize: Callable[[Path, Sequence[np.ndarray]], None] | None = None
    needs_verification: bool = True

    def check_request(self, name: str, precision: str | None, passes: Sequence[str] | None) -> None:
        """Rejects a precision or a pass that this format, registered as `name`, lacks."""
        precisions = (*self.precisions, "int8") if self.quantize else self.precisions
        if precision is not None and precision not in precisions:
            raise UserError(
                f"precision must be one of {', '.join(precisions)} for the format {name}; "
                f"got {precision}."
            )
        if passes is not None and not set(passes) <= set(self.passes):
            raise UserError(
                f"passes must be a list of names from {', '.join(self.passes)} for the format "
                f"{name}; got {passes!r}."
            )


_FORMATS = Registry[ExportFormat]("export format")


def register_export_format(name: str, export_format: ExportFormat) -> None:
    """Makes `ctx_tf.export(format=name)` write this format, and `load_predictor` open it."""
    _import_built_in_formats()
    _FORMATS.add(name, export_format)


def get_export_format(name: str) -> ExportFormat:
    _import_built_in_formats()
    return _FORMATS.get(name)


def _import_built_in_formats() -> None:
    for module_name in _BUILT_IN_MODULES:
        importlib.import_module(module_name)
