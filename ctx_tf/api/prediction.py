"""Prediction and serving with a model directory or an export."""

from __future__ import annotations  # Lets `inspect.signature` work without the slow imports.

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from ctx_tf.api.arguments import Options, PathLike, parse_path, translate_os_errors
from ctx_tf.api.export import load_model_with_metadata
from ctx_tf.configs.option_names import check_option_names
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.optional_packages import translate_missing_packages

if TYPE_CHECKING:
    from ctx_tf.serving.predict import PredictResult
    from ctx_tf.serving.predictor import Predictor


@translate_os_errors()
@translate_missing_packages()
def load_predictor(
    model_dir: PathLike,
    *,
    min_score: float | None = None,
    checkpoint: str = "latest",
    **options: Unpack[Options],
) -> Predictor:
    """Returns a function from images to detections, for a model directory or an export."""
    from ctx_tf.serving.backends import create_backend
    from ctx_tf.serving.prediction import check_min_score
    from ctx_tf.serving.predictor import Predictor

    check_min_score(min_score)
    if refers_to_export(path := parse_path(model_dir)):
        _reject_export_options(path, checkpoint, options)
        return Predictor.load(path, min_score)
    model, metadata = load_model_with_metadata(model_dir, checkpoint, options)
    return Predictor(create_backend(model, metadata), min_score)


@translate_os_errors()
def predict(
    model_dir: PathLike,
    input: PathLike,
    output: PathLike,
    *,
    split: str | None = None,
    min_score: float | None = None,
    labels: str | None = None,
    checkpoint: str = "latest",
    **options: Unpack[Options],
) -> PredictResult:
    """Writes predictions.json and drawn images for a file, directory, glob, video or dataset.

    `labels` ("coco", "yolo", "voc" or "labelme") also writes a pre-labelled dataset.
    """
    from ctx_tf.serving.predict import plan_prediction, run_prediction

    plan = plan_prediction(parse_path(input), parse_path(output), split, labels)
    predictor = load_predictor(model_dir, min_score=min_score, checkpoint=checkpoint, **options)
    return run_prediction(predictor, plan)


@translate_os_errors()
@translate_missing_packages()
def serve(
    model_dir: PathLike,
    *,
    port: int = 8501,
    host: str = "127.0.0.1",
    checkpoint: str = "latest",
    **options: Unpack[Options],
) -> None:
    """Answers HTTP requests until SIGINT or SIGTERM. Follows new versions of an export."""
    from ctx_tf.serving.server.models import ExportSource, ModelSource, ServedModel
    from ctx_tf.serving.server.runner import run_server

    def load_source() -> ModelSource:
        if refers_to_export(path := parse_path(model_dir)):
            _reject_export_options(path, checkpoint, options)
            return ExportSource(path)
        predictor = load_predictor(model_dir, checkpoint=checkpoint, **options)
        return ModelSource(ServedModel.create(predictor))

    run_server(load_source, host, port)


def refers_to_export(path: Path) -> bool:
    """False for a model directory with checkpoints, even if it holds exported versions too."""
    from ctx_tf.serving.export.layout import is_export

    return is_export(path) and not any(path.glob("ckpt-*.index"))


def _reject_export_options(path: Path, checkpoint: str, options: Options) -> None:
    check_option_names(options)
    names = [name for name, value in options.items() if value is not None]
    if names := names + ([] if checkpoint == "latest" else ["checkpoint"]):
        raise UserError(
            f"Cannot set {', '.join(names)}: {path} is an export, whose weights and settings are "
            "fixed. Use the model directory."
        )
