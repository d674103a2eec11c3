"""The demo: the usual modes, on generated scenes, with nothing to download."""

from typing import Any

from rich import box
from rich.table import Table

import ctx_tf
from ctx_tf.api.arguments import parse_path
from ctx_tf.configs import resolver
from ctx_tf.configs.names import DEFAULT_CONTEXT
from ctx_tf.data.scenes import write_scenes
from ctx_tf.evaluation.console_table import format_percent
from ctx_tf.training.model_directory import ModelDirectory
from ctx_tf.utils.console import log_table, logger
from ctx_tf.utils.errors import UserError

SCENE_COUNTS = {"train": 800, "val": 100, "test": 12}
_METRIC_NAMES = ("AP", "AP50", "AP75")


def run_demo(model_dir: str = "runs/demo", context: str = DEFAULT_CONTEXT, **options: Any) -> None:
    """Trains with `context` in `model_dir`, and without it in a directory inside."""
    root = parse_path(model_dir)
    options["config_file"] = ["demo", *options.get("config_file", [])]
    # An invalid option stops the demo before it writes anything.
    resolver.resolve_new_model(resolver.parse_request(**options))
    scenes, records = root / "scenes", root / "records"
    if not scenes.exists():
        if ModelDirectory(root).contains_model():
            raise UserError(f"{root} holds a model. Pass its --data to resume it.")
        write_scenes(scenes, SCENE_COUNTS)
    logger.info("Converting generated scenes")
    ctx_tf.convert(scenes, records)

    table = Table("Context", *_METRIC_NAMES, box=box.SIMPLE_HEAD)
    for name, directory in {"none": root / "no_context", context: root}.items():
        logger.info(f"Training with --context={name}")
        metrics = ctx_tf.train_and_evaluate(records, directory, context=name, **options)
        table.add_row(name, *(format_percent(metrics[key]) for key in _METRIC_NAMES))

    logger.info("Exporting and predicting")
    saved_model = ctx_tf.export(root, root / "export")
    result = ctx_tf.predict(saved_model, scenes / "test", root / "predictions")
    logger.info("Accuracy on scenes that were not trained on")
    log_table(table)
    logger.info(f"Report: {root / 'report.html'}")
    logger.info(f"Images: {result.drawn}")
    logger.info(f"SavedModel: {saved_model}")
