"""Times a training step and the inference of trained models, for tools/ablation.py."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import ctx_tf
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.records import read_split

if TYPE_CHECKING:
    from ctx_tf.training.model_directory import ModelDirectory

_ROUND_COUNT = 8
_STEPS_PER_ROUND = 4
_IMAGES_PER_ROUND = 16

type Workload = Callable[[], object]


def measure_model_times(paths: Sequence[Path], dataset: Dataset) -> dict[str, list[float]]:
    """Returns each model's seconds per `training_step` and per image in `serving`.

    The model directories in `paths` are not modified.
    """
    from ctx_tf.training.model_directory import ModelDirectory

    directories = [ModelDirectory(path) for path in paths]
    training = _time_interleaved([_create_training_workload(x, dataset) for x in directories])
    split = directories[0].read().setup.config.task.validation_data.split
    images = [x.encoded for x in itertools.islice(read_split(dataset, split), _IMAGES_PER_ROUND)]
    serving = _time_interleaved(
        [functools.partial(ctx_tf.load_predictor(path), images) for path in paths]
    )
    return {
        "training_step": [seconds / _STEPS_PER_ROUND for seconds in training],
        "serving": [seconds / len(images) for seconds in serving],
    }


def _time_interleaved(workloads: Sequence[Workload]) -> list[float]:
    """Returns mean seconds after a warm-up call. Interleaving cancels drift in machine speed."""
    for workload in workloads:
        workload()
    total_seconds = [0.0] * len(workloads)
    for _ in range(_ROUND_COUNT):
        for index, workload in enumerate(workloads):
            start = time.perf_counter()
            workload()
            total_seconds[index] += time.perf_counter() - start
    return [seconds / _ROUND_COUNT for seconds in total_seconds]


def _create_training_workload(directory: ModelDirectory, dataset: Dataset) -> Workload:
    import tensorflow as tf

    from ctx_tf.runtime.cluster import create_cluster
    from ctx_tf.training.train import build_trainer

    config = directory.read().setup.config
    config.task.train_data.input_path = [str(dataset.path)]
    strategy = create_cluster(config.runtime).strategy
    with strategy.scope():
        trainer = build_trainer(config, first_step=0, validate=False)
        directory.checkpoints.restore(trainer.checkpoint, directory.checkpoints.list_steps()[-1])

    def run_steps() -> None:
        with strategy.scope():
            trainer.train(tf.constant(_STEPS_PER_ROUND))

    return run_steps
