"""Verifies and times training and serving on the devices of this machine.

    python -m tools.check_devices [--data=DIR] [--workers=2 --replicas=2] [flags of train_and_eval]

It trains through the command line and checks that the replicas share each global batch, that every
training image is used once an epoch, and that every validation image is evaluated once. With
several replicas, AP must be within 2 points of one device's at the same global batch. The export
must then reach the AP of `eval`, on the default device and on the CPU.

Without --data it trains the demo's detector on generated scenes. `--workers` starts that many
processes on loopback, and `--replicas` splits one GPU, or the CPU, into logical devices.
"""

import argparse
import collections
import functools
import json
import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

import ctx_tf
from ctx_tf.data.conversion.converter import prepare_dataset
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.records import read_split
from ctx_tf.data.scenes import write_scenes
from ctx_tf.evaluation.metrics import compute_box_ap
from ctx_tf.evaluation.scored_split import ScoredSplit
from ctx_tf.structures.detections import Detections
from tools.subprocesses import run_in_subprocess
from tools.workers import start_workers

_MAX_DEVICE_AP_GAP = 0.02
_MAX_EXPORT_AP_GAP = 0.005


type Step = list[int]  # The ids of the images in one batch of a replica.


class RecordedRun(NamedTuple):
    output: str  # The chief's.
    metrics: dict[str, Any]
    global_batch_size: int
    loop_times: np.ndarray  # [loops, 2]: the step and the seconds after each loop of steps.
    training_steps: list[list[Step]]  # By replica.
    evaluation_steps: list[list[Step]]  # By replica, for the last evaluation.


class Check(NamedTuple):
    passed: bool
    description: str


def record_run(
    dataset: Dataset, directory: Path, flags: Sequence[str], worker_count: int, replicas: int | None
) -> RecordedRun:
    model = directory / "model"
    arguments = ["-m", "tools.recorded_run", f"--records={directory}", "--mode=train_and_eval"]
    arguments += [f"--data={dataset.path}", f"--model_dir={model}", *flags]
    arguments += ["--params_override=trainer.validation_interval=1000000000"]
    arguments += [f"--replicas={replicas}"] if replicas else []
    with start_workers(arguments, worker_count) as workers, ThreadPoolExecutor() as pool:
        outputs = list(pool.map(lambda worker: worker.communicate()[0], workers))
        if any(worker.returncode for worker in workers):
            raise RuntimeError("Training failed:\n" + "\n".join(outputs))
    config = yaml.safe_load((model / "params.yaml").read_bytes())
    return RecordedRun(
        outputs[0],
        json.loads((model / "metrics.json").read_bytes()),
        config["task"]["train_data"]["global_batch_size"],
        np.loadtxt(directory / "times.txt", ndmin=2),
        *(_read_steps(directory, phase) for phase in ("train", "eval")),
    )


def _read_steps(directory: Path, phase: str) -> list[list[Step]]:
    paths = sorted(directory.glob(f"{phase}-*.txt"), key=lambda x: int(x.stem.rpartition("-")[2]))
    return [
        [list(map(int, ids.split())) for ids in re.findall(r"\[([\d\s]*)\]", path.read_text())]
        for path in paths
    ]


def check_image_coverage(run: RecordedRun, dataset: Dataset, worker_count: int) -> Iterator[Check]:
    replica_count = len(run.training_steps)
    batch_sizes = {len(step) for steps in run.training_steps for step in steps}
    yield Check(
        batch_sizes == {run.global_batch_size // replica_count},
        f"{replica_count} replicas take {sorted(batch_sizes)} of {run.global_batch_size} images",
    )

    per_worker, shares, repeats = replica_count // worker_count, [], 0
    for first in range(0, replica_count, per_worker):
        steps = zip(*run.training_steps[first : first + per_worker], strict=True)
        ids = [image_id for step in steps for part in step for image_id in part]
        shares.append(set(ids))
        epoch_size = len(shares[-1])
        epochs = (ids[start : start + epoch_size] for start in range(0, len(ids), epoch_size))
        repeats += sum(len(epoch) - len(set(epoch)) for epoch in epochs)
    expected = [x.source_id for x in read_split(dataset, "train", images=False, masks=False)]
    used = [image_id for share in shares for image_id in share]
    is_long_enough = len(run.training_steps[0]) * run.global_batch_size >= 2 * len(expected)
    yield Check(
        len(used) == len(set(used))
        and not repeats
        and (set(used) == set(expected) if is_long_enough else set(used) <= set(expected)),
        f"the workers train on {[len(share) for share in shares]} of {len(expected)} images, "
        f"with {repeats} repeats within an epoch",
    )

    counts = collections.Counter(
        index for steps in run.evaluation_steps for step in steps for index in step
    )
    image_count = dataset.splits["val"].pictures
    yield Check(
        sorted(counts) == list(range(image_count)) and run.metrics["pictures"] == image_count,
        f"{len(counts)} of {image_count} validation images are evaluated and "
        f"{run.metrics['pictures']} counted; {counts.total() - len(counts)} repeats fill batches",
    )


def describe_training(run: RecordedRun) -> str:
    """The rate is that of the second half of the run, after every shape has been compiled."""
    step_count, seconds = run.loop_times[-1] - run.loop_times[(len(run.loop_times) - 1) // 2]
    rate = step_count * run.global_batch_size / seconds if seconds else math.nan
    plan = next(line for line in run.output.splitlines() if line.startswith("Training "))
    return f"{plan}\n  {rate:.1f} images/s, AP {100 * run.metrics['AP']:.1f}"


def measure_export(export: Path, dataset: Dataset, use_cpu: bool) -> tuple[float, float]:
    """Returns the AP on val and the images a second, one at a time, on a second pass."""
    if use_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    predictor = ctx_tf.load_predictor(export)
    records = list(read_split(dataset, "val", masks=False))
    images = [record.encoded for record in records]
    predictor(images)
    start = time.perf_counter()
    detections: list[Detections] = list(predictor(images))
    rate = len(images) / (time.perf_counter() - start)
    max_count = max(100, *(len(x.scores) for x in detections))
    split = ScoredSplit(
        records, detections, [x.boxes for x in detections], dataset.classes, max_count
    )
    return compute_box_ap(split)["AP"], rate


def run_checks(flags: argparse.Namespace, train_flags: list[str], root: Path) -> Iterator[Check]:
    if flags.data is None:
        write_scenes(root / "scenes", {"train": 800, "val": 100})
        train_flags = train_flags or ["--config_file=demo"]
    dataset = prepare_dataset(flags.data or root / "scenes", root / "records")
    dataset = Dataset.load(dataset.path.resolve())
    run = record_run(dataset, root / "all", train_flags, flags.workers, flags.replicas)
    print(describe_training(run), flush=True)
    yield from check_image_coverage(run, dataset, flags.workers)

    if len(run.training_steps) > 1:
        single_flags = [*train_flags, f"--batch_size={run.global_batch_size}"]
        single_flags += ["--params_override=runtime.distribution_strategy=one_device"]
        single = record_run(dataset, root / "single", single_flags, 1, None)
        print(describe_training(single), flush=True)
        gap = run.metrics["AP"] - single.metrics["AP"]
        yield Check(abs(gap) <= _MAX_DEVICE_AP_GAP, f"AP is {100 * gap:+.1f} against one device")

    export = run_in_subprocess(
        functools.partial(ctx_tf.export, root / "all/model", root / "export")
    )
    for device in dict.fromkeys(["GPU" if " GPU device" in run.output else "CPU", "CPU"]):
        job = functools.partial(measure_export, export, dataset, use_cpu=device == "CPU")
        ap, rate = run_in_subprocess(job)
        yield Check(
            abs(ap - run.metrics["AP"]) <= _MAX_EXPORT_AP_GAP,
            f"the export serves {rate:.1f} images/s on the {device}, at AP {100 * ap:.1f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--replicas", type=int, help="logical devices of each worker")
    parser.add_argument("--output", type=Path, help="a new directory that keeps the runs")
    flags, train_flags = parser.parse_known_args()
    failure_count = 0
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for check in run_checks(flags, train_flags, (flags.output or Path(scratch)).resolve()):
                failure_count += not check.passed
                print(f"{'ok' if check.passed else 'FAILED'}: {check.description}", flush=True)
        except (RuntimeError, ctx_tf.UserError) as error:
            sys.exit(f"error: {error}")
    sys.exit(failure_count)


if __name__ == "__main__":
    main()
