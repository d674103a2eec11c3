"""Training, and loading a trained model."""

from __future__ import annotations  # Lets `inspect.signature` work without the slow imports.

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from ctx_tf.api.arguments import (
    Metrics,
    Options,
    PathLike,
    parse_path,
    parse_paths,
    translate_os_errors,
)

if TYPE_CHECKING:
    from ctx_tf.configs.schema import Experiment
    from ctx_tf.training.loading import TrainedModel


def train(
    data: PathLike | Sequence[PathLike], model_dir: PathLike, **options: Unpack[Options]
) -> None:
    """Trains on raw or converted datasets, or resumes, without any evaluation."""
    _run_training(data, model_dir, options, evaluate=False)


def train_and_evaluate(
    data: PathLike | Sequence[PathLike], model_dir: PathLike, **options: Unpack[Options]
) -> Metrics:
    """As `train`, validating on the first dataset. Returns the content of metrics.json."""
    return _run_training(data, model_dir, options, evaluate=True)


@translate_os_errors()
def _run_training(
    data: PathLike | Sequence[PathLike], model_dir: PathLike, options: Options, evaluate: bool
) -> Metrics:
    from ctx_tf.configs.resolver import parse_request
    from ctx_tf.training.model_directory import ModelDirectory
    from ctx_tf.training.train import train

    directory = ModelDirectory(parse_path(model_dir))
    return train(parse_paths(data), directory, parse_request(**options), evaluate)


@translate_os_errors()
def experiment_config(
    data: PathLike | Sequence[PathLike], *, replicas: int = 1, **options: Unpack[Options]
) -> Experiment:
    """Returns a complete config for converted datasets, for the Model Garden's `train_lib`."""
    import tensorflow as tf

    from ctx_tf.configs import fitting, resolver
    from ctx_tf.data.dataset import Dataset
    from ctx_tf.runtime.devices import Devices
    from ctx_tf.training.model_directory import find_initial_checkpoint

    request = resolver.parse_request(**options)
    plan = resolver.resolve_new_model(request, find_initial_checkpoint(request))
    devices = Devices(replicas, "GPU" if tf.config.get_visible_devices("GPU") else "CPU")
    fitting.fit_to_data(plan, [Dataset.load(path) for path in parse_paths(data)], devices)
    if "trainer.validation_steps" not in plan.overrides:
        # `train_lib` would apply the plan's limit to the final evaluation too.
        plan.setup.config.trainer.validation_steps = -1
    return plan.setup.config


def load_trained_model(model_dir: PathLike, checkpoint: str, options: Options) -> TrainedModel:
    """Loads the `latest` or `best` checkpoint of a model directory, for export or prediction."""
    from ctx_tf.configs.resolver import parse_request
    from ctx_tf.training.loading import load_model
    from ctx_tf.training.model_directory import ModelDirectory

    return load_model(ModelDirectory(parse_path(model_dir)), checkpoint, parse_request(**options))
