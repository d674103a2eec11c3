"""A comparison run: several stored models, on the images that none of them was trained on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctx_tf.configs import resolver, settings
from ctx_tf.configs.fields import Scope
from ctx_tf.configs.keys import get_key
from ctx_tf.evaluation.comparison import Comparison, ModelResult, compare_results, log_comparison
from ctx_tf.runtime.workers import is_chief
from ctx_tf.training.evaluate import run_evaluation
from ctx_tf.training.model_directory import ModelDirectory
from ctx_tf.training.results import Evaluation
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import write_json
from ctx_tf.utils.output_directory import OutputDirectory

COMPARISON_FILE = "comparison.json"


def compare_models(
    directories: Sequence[ModelDirectory],
    data: Path | None,
    split: str | None,
    checkpoint: str,
    request: resolver.Request,
    output: Path | None,
) -> Comparison:
    """`data` and `split` default to those that evaluate the first model."""
    if len(directories) < 2:
        raise UserError(f"A comparison needs at least two --model_dir; got {len(directories)}.")
    for directory in directories:  # An invalid argument fails before any model is evaluated.
        resolver.resolve_stored_model(request, directory.read().setup, directory.path)
        directory.find_checkpoint(checkpoint)
    output_directory = None if output is None else OutputDirectory(output, "compare")
    if output_directory is not None:
        output_directory.check_replaceable([COMPARISON_FILE])

    results: list[ModelResult] = []
    for directory in directories:
        logger.info(f"Evaluating {directory.path}.")
        evaluation, setup = run_evaluation(directory, data, split, checkpoint, request)
        if not results:  # One conversion gives every model the same automatic split.
            source, split = evaluation.metrics["data"]["path"], evaluation.metrics["split"]
            # The conversion of a read-only model directory is temporary.
            data = evaluation.dataset.path if evaluation.dataset.path.exists() else Path(source)
        results.append(_build_model_result(directory, setup, evaluation))
    comparison = compare_results(results)

    logger.info(f"Comparing on the images of {source} (split {split}) that no model trained on.")
    log_comparison(comparison, settings.format_value)
    if output_directory is not None and is_chief():
        provenance = {"data": source, "split": split, "checkpoint": checkpoint}
        with output_directory.replace_files() as stage:
            write_json(stage / COMPARISON_FILE, provenance | comparison.to_json())
        logger.info(f"Wrote {output_directory.path / COMPARISON_FILE}.")
    return comparison


def _build_model_result(
    directory: ModelDirectory, setup: resolver.Setup, evaluation: Evaluation
) -> ModelResult:
    config = settings.flatten_settings(setup.config.as_dict())
    description = {
        "experiment": setup.experiment,
        "step": evaluation.metrics["step"],
        "data": [str(path) for path in directory.read().data],
    }
    description |= {
        name: value
        for name, value in config.items()
        if get_key(name).is_used and get_key(name).scope is not Scope.MACHINE
    }
    held_out = np.flatnonzero(np.logical_not(evaluation.is_training_image)).tolist()
    return ModelResult(
        name=str(directory.path),
        settings=description,
        split=evaluation.scored_split.select_images(held_out),
        image_indices=[evaluation.image_indices[index] for index in held_out],
    )
