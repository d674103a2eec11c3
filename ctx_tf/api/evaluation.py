"""Evaluation of a model directory or an export."""

from typing import Unpack

from ctx_tf.api.arguments import Metrics, Options, PathLike, parse_path, translate_os_errors
from ctx_tf.api.prediction import load_predictor, refers_to_export


@translate_os_errors()
def evaluate(
    model_dir: PathLike,
    data: PathLike | None = None,
    *,
    split: str | None = None,
    checkpoint: str = "latest",
    output: PathLike | None = None,
    **options: Unpack[Options],
) -> Metrics:
    """Evaluates a model directory or an export, by default on the run's validation data.

    Writes metrics.json, coco_results.json and report.html to `output`. The default is `model_dir`,
    or a subdirectory of its evaluations/ if other results would be replaced.
    """
    path = parse_path(model_dir)
    source, output_path = (None if x is None else parse_path(x) for x in (data, output))
    if refers_to_export(path):
        from ctx_tf.training.evaluate_export import evaluate_export

        predictor = load_predictor(path, checkpoint=checkpoint, **options)
        return evaluate_export(predictor.backend, path, source, split, output_path)

    from ctx_tf.configs.resolver import parse_request
    from ctx_tf.training.evaluate import evaluate
    from ctx_tf.training.model_directory import ModelDirectory

    request = parse_request(**options)
    return evaluate(ModelDirectory(path), source, split, checkpoint, request, output_path)
