"""Trains the ctx-tf task with the Model Garden's own `train_lib`, on generated scenes.

python examples/model_garden_train_lib.py runs/garden
"""

import sys
from pathlib import Path

import ctx_tf  # Selects the CPU kernels, so it must be imported before TensorFlow.

# isort: split
import tensorflow as tf
from official.core import task_factory, train_lib

import ctx_tf.tasks.detection  # Registers the task and the experiments.
from ctx_tf.data.scenes import write_scenes


def main(directory: Path, steps: int = 400) -> dict[str, float]:
    write_scenes(directory / "scenes", {"train": 400, "val": 40})
    ctx_tf.convert(directory / "scenes", directory / "records")
    config = ctx_tf.experiment_config(
        directory / "records", config_file="demo", params_override={"trainer.train_steps": steps}
    )
    strategy = tf.distribute.OneDeviceStrategy("/CPU:0")
    with strategy.scope():
        task = task_factory.get_task(config.task, logging_dir=str(directory / "model"))
    _, metrics = train_lib.run_experiment(
        strategy, task, "train_and_post_eval", config, str(directory / "model")
    )
    return metrics


if __name__ == "__main__":
    print(main(Path(sys.argv[1])))
