"""Runs the command line, and records which images each replica trains on and evaluates.

    python -m tools.recorded_run --records=DIR [--replicas=N] --mode=train_and_eval ...

Each replica appends each step's image ids to DIR/{train,eval}-REPLICA.txt, and the chief
appends the step and the time after each loop of steps to DIR/times.txt.
`--replicas` splits the first GPU, or else the CPU, into that many logical devices.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ctx_tf.cli.main import main as run_command_line
from ctx_tf.cli.native_log import redirect_native_log
from ctx_tf.cli.startup import preload_tensorflow
from ctx_tf.runtime.workers import is_chief

_LOGICAL_GPU_MEGABYTES = 4096


def split_device(replica_count: int) -> None:
    import tensorflow as tf

    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[0], "GPU")
        device, config = gpus[0], tf.config.LogicalDeviceConfiguration(_LOGICAL_GPU_MEGABYTES)
    else:
        device = tf.config.list_physical_devices("CPU")[0]
        config = tf.config.LogicalDeviceConfiguration()
        _use_logical_cpus_on_workers(replica_count)
    tf.config.set_logical_device_configuration(device, [config] * replica_count)


def _use_logical_cpus_on_workers(replica_count: int) -> None:
    """`MultiWorkerMirroredStrategy` takes all of a worker's GPUs, but only one CPU device."""
    from tensorflow.python.distribute import collective_all_reduce_strategy

    def list_local_devices(_self: Any, _resolver: Any, worker: str) -> tuple[tuple[str, ...], str]:
        return tuple(f"{worker}/device:CPU:{index}" for index in range(replica_count)), "CPU"

    extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
    extended._initialize_local_devices = list_local_devices


def record_step(step: Callable[..., Any], prefix: Path, id_key: str) -> Callable[..., Any]:
    """Wraps a task's step so that it logs `inputs[id_key]`."""
    import tensorflow as tf

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(step)
    def run_step(task: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        replica = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
        stream = f"file://{prefix}-{replica}.txt"
        with tf.device("CPU:0"):
            tf.print(inputs[id_key], summarize=-1, output_stream=stream)
        return step(task, inputs, *arguments, **options)

    return run_step


def record_times(train: Callable[..., Any], path: Path) -> Callable[..., Any]:
    def run_loop(trainer: Any, step_count: Any) -> Any:
        logs = train(trainer, step_count)
        step = int(trainer.global_step.numpy())  # Waits for the device.
        with path.open("a") as file:
            print(step, time.perf_counter(), file=file)
        return logs

    return run_loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--replicas", type=int)
    flags, command = parser.parse_known_args()
    flags.records.mkdir(parents=True, exist_ok=True)
    with redirect_native_log():
        preload_tensorflow()
        if flags.replicas:
            split_device(flags.replicas)
        from ctx_tf.tasks.detection import DetectionTask
        from ctx_tf.training.trainer import Trainer

    task: Any = DetectionTask
    task.train_step = record_step(task.train_step, flags.records / "train", "source_id")
    task.validation_step = record_step(task.validation_step, flags.records / "eval", "image_index")
    if is_chief():
        trainer: Any = Trainer
        trainer.train = record_times(trainer.train, flags.records / "times.txt")
    run_command_line(command)


if __name__ == "__main__":
    main()
