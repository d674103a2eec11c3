"""Stress tests of training through the command line: kills, signals, workers, seeds and memory.

    python -m tools.trials [--kills=20] [--only=kills,workers]

Each test trains the demo's detector on generated scenes, and raises if it fails. The test suite
runs short versions of them.
"""

import argparse
import json
import random
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ctx_tf  # noqa: F401  It chooses the CPU kernels, which must precede TensorFlow.

# isort: split
import numpy as np
import psutil
import tensorflow as tf

from ctx_tf.data.scenes import write_scenes
from ctx_tf.training.checkpoints import Checkpoints
from tools.workers import start_python, start_workers

_TIMEOUT_SECONDS = 600
_FREQUENT_CHECKPOINTS = "trainer.steps_per_loop=2,trainer.checkpoint_interval=2"
_EMA = "trainer.optimizer_config.ema.average_decay=0.9"


def build_arguments(
    data: Path, model: Path, steps: int, context: str, *overrides: str, mode: str = "train"
) -> list[str]:
    settings = ",".join([f"trainer.train_steps={steps}", *overrides])
    arguments = f"--mode={mode}", f"--data={data}", f"--model_dir={model}", "--config_file=demo"
    return ["main.py", *arguments, f"--context={context}", f"--params_override={settings}"]


def wait_for_exit(process: subprocess.Popen, status: int = 0) -> str:
    output = process.communicate(timeout=_TIMEOUT_SECONDS)[0]
    assert process.returncode == status and "Traceback" not in output, output
    return output


def wait_until(condition: Callable[[], object], process: subprocess.Popen) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "The trainer makes no progress."
        time.sleep(0.002)


def get_saved_step(model: Path) -> int:
    return max(Checkpoints(model).list_steps(), default=0)


def parse_resumed_step(output: str) -> int:
    match = re.search(r"Resuming at step ([\d,]+)", output)
    return int(match[1].replace(",", "")) if match else 0


def read_checkpoint_values(model: Path) -> dict[str, np.ndarray]:
    reader = tf.train.load_checkpoint(Checkpoints(model).get_prefix(get_saved_step(model)))
    keys = reader.get_variable_to_shape_map()
    return {key: reader.get_tensor(key) for key in keys if key.endswith("VARIABLE_VALUE")}


def check_kills(data: Path, model: Path, count: int, context: str = "full") -> str:
    """Kills alternately during a save, between saves and at any time since the start."""
    rng, steps = random.Random(0), 20 * count + 20
    arguments = build_arguments(data, model, steps, context, _FREQUENT_CHECKPOINTS, _EMA)
    partial_save_count, startup_seconds = 0, 1.0
    for attempt in range(count):
        before, started = get_saved_step(model), time.monotonic()
        with start_python(arguments) as process:
            if attempt % 3 == 2:
                time.sleep(rng.uniform(0, 0.9) * startup_seconds)
            else:
                wait_until(lambda step=before: get_saved_step(model) > step, process)  # type: ignore[misc]
                startup_seconds = time.monotonic() - started
                time.sleep(rng.uniform(0, 0.3))
                if attempt % 3 == 0:
                    wait_until(lambda: any(model.glob("ckpt-*_temp")), process)
            process.kill()
            output = wait_for_exit(process, -signal.SIGKILL)
        partial_save_count += any(model.glob("ckpt-*_temp"))
        assert get_saved_step(model) >= before
        assert attempt % 3 == 2 or parse_resumed_step(output) == before
    with start_python(arguments) as process:
        wait_for_exit(process)
    # The optimizer counts every update since step 0 only if it was restored each time.
    counts = [
        int(value)
        for key, value in read_checkpoint_values(model).items()
        if "optimizer/iter/" in key
    ]
    assert counts == [steps] == [get_saved_step(model)] and not any(model.glob("ckpt-*_temp"))
    return (
        f"{count} kills, of which {partial_save_count} interrupted a save; finished {steps} steps"
    )


def check_signals(
    data: Path, model: Path, signal_numbers: tuple[int, ...], context: str = "full"
) -> str:
    """Many views keep the feature cache's threads busy until the process exits."""
    cache = "task.model.frozen_stages=2,task.train_data.view_count=1000"
    for number in signal_numbers:
        before, logs = get_saved_step(model), set(model.glob("train/*"))
        with start_python(build_arguments(data, model, 100_000, context, cache)) as process:
            wait_until(lambda old=logs: set(model.glob("train/*")) - old, process)  # type: ignore[misc]
            process.send_signal(number)
            output = wait_for_exit(process, 128 + number)
        step = get_saved_step(model)
        assert step > before and f"step {step:,}" in output, output
    return "saved on " + " and ".join(signal.Signals(number).name for number in signal_numbers)


def check_workers(data: Path, model: Path, steps: int, context: str = "full") -> str:
    """One of two workers is killed; both restart, resume, evaluate and export."""
    arguments = build_arguments(
        data, model, steps, context, _FREQUENT_CHECKPOINTS, mode="train_and_eval"
    )
    with start_workers(arguments, 2) as (chief, other):
        wait_until(lambda: get_saved_step(model), chief)
        other.kill()
        first_outputs = [
            worker.communicate(timeout=_TIMEOUT_SECONDS)[0] for worker in (chief, other)
        ]
        assert chief.returncode != 0, first_outputs[0]
    assert sum("Writing train" in output for output in first_outputs) == 1, first_outputs
    stopped_step = get_saved_step(model)
    with start_workers(arguments, 2) as both:
        outputs = [wait_for_exit(worker) for worker in both]
    assert [parse_resumed_step(output) for output in outputs] == [stopped_step] * 2
    assert stopped_step < steps
    assert len(list(model.glob("train/*"))) == 2, "Only the chief writes logs, once in each run."
    metrics = json.loads((model / "metrics.json").read_text())
    export = ["main.py", "--mode=export", f"--model_dir={model}", f"--output={model}/served"]
    with start_workers(export, 2) as both:
        for worker in both:
            wait_for_exit(worker)
    assert [path.name for path in (model / "served").iterdir()] == ["1"]
    return (
        f"both resumed at step {stopped_step}; {metrics['pictures']} images, AP {metrics['AP']:.3f}"
    )


def check_seeds(data: Path, models: Path, steps: int) -> str:
    values = []
    for name, seed in {"first": 1, "second": 1, "other": 2}.items():
        with start_python(
            [*build_arguments(data, models / name, steps, "full"), f"--seed={seed}"]
        ) as process:
            wait_for_exit(process)
        values.append(read_checkpoint_values(models / name))
    same = [all(np.array_equal(run[key], values[0][key]) for key in run) for run in values[1:]]
    assert same == [True, False], same
    return f"after {steps} steps, the same seed gives bit-equal checkpoints and another does not"


def check_memory(data: Path, model: Path, steps: int) -> str:
    megabytes = []
    arguments = build_arguments(
        data, model, steps + 100, "full", f"trainer.checkpoint_interval={steps // 4}"
    )
    with start_python(arguments) as process:
        for quarter in range(1, 5):
            wait_until(lambda q=quarter: get_saved_step(model) >= q * steps // 4, process)  # type: ignore[misc]
            megabytes.append(psutil.Process(process.pid).memory_info().rss // 2**20)
    assert megabytes[-1] < 1.05 * megabytes[1], megabytes
    return f"resident MB after each quarter of {steps:,} steps: {megabytes}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--only", default="kills,signals,workers,seeds,memory")
    options = parser.parse_args()
    checks: dict[str, Callable[[Path, Path], str]] = {
        "kills": lambda data, model: check_kills(data, model, options.kills),
        "signals": lambda data, model: check_signals(data, model, (signal.SIGTERM, signal.SIGINT)),
        "workers": lambda data, model: check_workers(data, model, 300),
        "seeds": lambda data, model: check_seeds(data, model, 100),
        "memory": lambda data, model: check_memory(data, model, 4000),
    }
    with tempfile.TemporaryDirectory() as directory:
        scenes = Path(directory, "scenes")
        write_scenes(scenes, {"train": 200, "val": 37})
        for name in options.only.split(","):
            print(f"{name}: {checks[name](scenes, Path(directory, name))}", flush=True)


if __name__ == "__main__":
    main()
