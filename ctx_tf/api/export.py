"""Export of a trained model."""

from __future__ import annotations  # Lets `inspect.signature` work without the slow imports.

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from ctx_tf.api.arguments import Options, PathLike, parse_path, translate_os_errors
from ctx_tf.api.training import load_trained_model
from ctx_tf.configs.option_names import check_option_names
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.optional_packages import translate_missing_packages

if TYPE_CHECKING:
    from ctx_tf.data.dataset import Dataset
    from ctx_tf.serving.backends import Backend
    from ctx_tf.serving.export.metadata import ModelMetadata


_CALIBRATION_IMAGES = 64


@translate_os_errors()
@translate_missing_packages()
def export(
    model_dir: PathLike,
    output: PathLike,
    *,
    format: str = "saved_model",
    passes: Sequence[str] | None = None,
    data: PathLike | None = None,
    checkpoint: str = "latest",
    **options: Unpack[Options],
) -> Path:
    """Writes the next numbered version in `output`, and returns that version's directory.

    Args:
        format: "saved_model", "onnx", or the name of another registered format.
        passes: The graph passes to apply. By default, all that the format supports.
        data: The dataset that verifies the export and calibrates `precision="int8"`. By default,
            the first that the model was trained on.
    """
    from ctx_tf.serving.export import sample_images, verification
    from ctx_tf.serving.export.exporter import export_model
    from ctx_tf.serving.export.registry import get_export_format
    from ctx_tf.training.evaluate_export import evaluate_backend

    check_option_names(options)
    export_format, output_directory = get_export_format(format), parse_path(output)
    export_format.check_request(format, options.get("precision"), passes)
    is_int8 = options.get("precision") == "int8"
    uses_data = is_int8 or export_format.needs_verification
    if data is not None and not uses_data:
        raise UserError(f"--data has no effect on an export in the format {format}.")
    if is_int8:
        options["precision"] = "float32"
    with contextlib.ExitStack() as stack:
        dataset = _prepare_dataset(stack, model_dir, data, is_int8) if uses_data else None
        model, metadata = load_model_with_metadata(model_dir, checkpoint, options)
        if is_int8:
            metadata = dataclasses.replace(metadata, precision="int8")
        if dataset is None:
            return export_model(model, metadata, output_directory, format, passes)
        count = _CALIBRATION_IMAGES if is_int8 else verification.MAX_IMAGES
        input_size, tile_scale = model.config.input_size, model.config.tiling.scale
        images = sample_images.read_sample_images(dataset, count, input_size, tile_scale)

        def compute_ap(backend: Backend) -> float | None:
            has_val = "val" in dataset.splits
            return evaluate_backend(backend, dataset, "val")["AP"] if has_val else None

        return export_model(model, metadata, output_directory, format, passes, images, compute_ap)


def _prepare_dataset(
    stack: contextlib.ExitStack, model_dir: PathLike, data: PathLike | None, is_int8: bool
) -> Dataset | None:
    """Returns None if the model's own data is unavailable and only verification would use it."""
    from ctx_tf.training.evaluation_data import use_temporary_conversion
    from ctx_tf.training.model_directory import ModelDirectory

    directory = ModelDirectory(parse_path(model_dir))
    stored = directory.read()
    pixel_format = stored.setup.config.task.model.get_pixel_format()
    is_temporary = data is not None or not directory.is_writable()
    conversion = stack.enter_context(use_temporary_conversion()) if is_temporary else None
    if data is not None:
        return directory.prepare_dataset(parse_path(data), pixel_format, conversion)
    directory.read_training_images(store=True)  # A new conversion would replace their only record.
    try:
        return directory.prepare_dataset(stored.data[0], pixel_format, conversion)
    except UserError as error:
        if is_int8:
            raise UserError(f"int8 needs training images. {error} Pass --data.") from error
        return None


def load_model_with_metadata(
    model_dir: PathLike, checkpoint: str, options: Options
) -> tuple[Any, ModelMetadata]:
    """Returns the arguments of `create_backend` for a model directory."""
    from ctx_tf.serving.export.metadata import ModelMetadata

    trained = load_trained_model(model_dir, checkpoint, options)
    model = trained.model
    return model, ModelMetadata(
        classes=tuple(trained.config.task.classes),
        category_ids=tuple(trained.category_ids),
        pixel_format=model.config.get_pixel_format(),
        input_size=tuple(model.config.input_size[:2]),
        experiment=trained.experiment,
        step=trained.step,
        precision=trained.config.task.serving_dtype,
        score_threshold=trained.score_threshold,
        training_digests=trained.directory.read_training_digests(),
    )
