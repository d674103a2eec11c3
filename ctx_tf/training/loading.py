"""Loading a trained detector from its model directory."""

import dataclasses

import tensorflow as tf

from ctx_tf.configs import resolver, schema
from ctx_tf.modeling.detector import Detector
from ctx_tf.runtime.precision import use_compute_dtype
from ctx_tf.tasks.detection import DetectionTask
from ctx_tf.training.checkpoints import StoredCheckpoint
from ctx_tf.training.model_directory import ModelDirectory
from ctx_tf.utils.console import logger


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    model: Detector
    config: schema.Experiment
    experiment: str
    category_ids: list[int | str]
    step: int
    score_threshold: float | None  # Of the best F1, if the checkpoint has been evaluated.
    directory: ModelDirectory


def load_model(directory: ModelDirectory, name: str, request: resolver.Request) -> TrainedModel:
    """Loads the `latest` or `best` checkpoint with the request's inference settings."""
    stored = directory.read()
    config = resolver.resolve_stored_model(request, stored.setup, directory.path).config
    model, checkpoint = load_detector(config, directory, name)
    return TrainedModel(
        model=model,
        config=config,
        experiment=stored.setup.experiment,
        category_ids=stored.category_ids,
        step=checkpoint.step,
        score_threshold=directory.read_score_threshold(
            checkpoint, config.task.model.input_size, config.task.model.tiling.scale
        ),
        directory=directory,
    )


def load_detector(
    config: schema.Experiment, directory: ModelDirectory, name: str
) -> tuple[Detector, StoredCheckpoint]:
    checkpoint = directory.find_checkpoint(name)
    log_checkpoint(checkpoint)
    model = build_detector(config, config.task.serving_dtype)
    restore_weights(model, config, checkpoint)
    return model, checkpoint


def log_checkpoint(checkpoint: StoredCheckpoint) -> None:
    logger.info(f"Using the {checkpoint.name} checkpoint, of step {checkpoint.step:,}.")


def build_detector(config: schema.Experiment, dtype: str) -> Detector:
    with use_compute_dtype(dtype):
        return DetectionTask(config.task).build_model()


def restore_weights(
    model: Detector, config: schema.Experiment, checkpoint: StoredCheckpoint
) -> None:
    """Restores the exponential moving average of the weights if the run keeps one."""
    if config.trainer.optimizer_config.ema is None:
        checkpoint.checkpoints.restore(tf.train.Checkpoint(model=model), checkpoint.step)
        return
    average = DetectionTask.create_optimizer(config.trainer.optimizer_config)
    average.shadow_copy(model)
    root = tf.train.Checkpoint(model=model, optimizer=average)
    checkpoint.checkpoints.restore(root, checkpoint.step)
    average.swap_weights()
