"""The measurements. Each takes the command's flags, an experiment and a temporary directory."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import pickle
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ctx_tf.data.dataset import Dataset
from ctx_tf.data.records import read_split
from tools.baselines import ours
from tools.baselines.job import Job
from tools.baselines.table import MATCHED_SUFFIX, OURS, Row
from tools.baselines.worker import Sample, Worker, start_worker
from tools.benchmark_predict import MAIN, measure_seconds

_MIN_SERVING_IMAGES = 8
_MAX_TORCH_EXAMPLES = 512
_INPUT_STEP_COUNT = 50  # Makes the few batches that are prefetched between calls negligible.

type Samples = Mapping[str, list[Sample]]  # By column name.


class Variant(NamedTuple):
    """What one column of the table runs."""

    python: str
    implementation: str
    job: Job


def measure_serving(flags: Namespace, experiment: str, directory: Path) -> Iterator[Row]:
    job = _create_serving_job(flags, experiment)
    variants = _list_variants(flags, job)
    for precision in flags.precisions:
        variants[f"{OURS}, {precision}"] = _create_ctx_tf_variant(job, precision=precision)
    variants, export_seconds = _export_variants(variants, directory)
    for name, variant in variants.items():
        if variant.implementation == "torchvision":  # It has no export, and is only pickled.
            del export_seconds[name]
    yield Row(f"Export {experiment}", "s", export_seconds)
    with contextlib.ExitStack() as stack:
        first_batch = job.images[: flags.batches[0]]
        workers, startup_seconds = _start_workers(stack, variants, "prepare_serving", first_batch)
        yield Row(f"Start, load and first call, {experiment}", "s", startup_seconds)
        for batch_size in flags.batches:
            samples = _serve_batches(workers, job.images, batch_size, flags.rounds)
            workload = f"{experiment}, batches of {batch_size}"
            throughput = _compute_throughput(samples, batch_size)
            yield Row(f"Serve {workload}", "images/s", throughput, _describe_detections(samples))
            yield Row(f"Peak memory, serving {workload}", "MB", _get_peak_memory(samples))


def measure_context_overhead(flags: Namespace, experiment: str, directory: Path) -> Iterator[Row]:
    job = _create_serving_job(flags, experiment)
    variants = {x: _create_ctx_tf_variant(job, context=x, batch_size=1) for x in ("none", "paper")}
    variants, _ = _export_variants(variants, directory)
    with contextlib.ExitStack() as stack:
        workers, _ = _start_workers(stack, variants, "prepare_serving", job.images[:1])
        samples = _serve_batches(workers, job.images, 1, flags.rounds * len(job.images))
    throughput = _compute_throughput(samples, 1)
    workload = f"Share of {experiment} serving time that --context=paper adds"
    percent = 100 * (1 - throughput["paper"] / throughput["none"])
    yield Row(workload, "%", {OURS: percent}, {OURS: _describe_detections(samples)["paper"]})


def measure_training(flags: Namespace, experiment: str, directory: Path) -> Iterator[Row]:
    job, batch_size = _create_training_job(flags, experiment, directory)
    variants = _list_variants(flags, job)
    with contextlib.ExitStack() as stack:
        workers, startup_seconds = _start_workers(stack, variants, "prepare_training", 1)
        samples = _interleave_calls(workers, [flags.steps] * (1 + flags.rounds))
    throughput = _compute_throughput(samples, batch_size * flags.steps)
    yield Row(f"Start to first training step, {experiment}", "s", startup_seconds)
    yield Row(f"Train {experiment}", "images/s", throughput)
    yield Row(f"Peak memory, training {experiment}", "MB", _get_peak_memory(samples))


def measure_input_pipeline(flags: Namespace, experiment: str, directory: Path) -> Iterator[Row]:
    job, batch_size = _create_training_job(flags, experiment, directory)

    def measure_throughput(function_name: str, step_count: int) -> float:
        variants = {OURS: _create_ctx_tf_variant(job)}
        with contextlib.ExitStack() as stack:
            workers, _ = _start_workers(stack, variants, function_name, 1)
            samples = _interleave_calls(workers, [step_count] * (1 + flags.rounds))
        return _compute_throughput(samples, batch_size * step_count)[OURS]

    training = measure_throughput("prepare_training", flags.steps)
    pipeline = measure_throughput("prepare_input_pipeline", _INPUT_STEP_COUNT)
    note = f"{pipeline / training:.1f} times what training consumes"
    yield Row(f"Input pipeline alone, {experiment}", "images/s", {OURS: pipeline}, {OURS: note})


def measure_help(round_count: int) -> Row:
    command = [sys.executable, str(MAIN), "--help"]
    run_help = functools.partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    seconds = statistics.median(measure_seconds(run_help) for _ in range(round_count))
    return Row("--help", "s", {OURS: seconds})


def _create_ctx_tf_variant(job: Job, **fields: Any) -> Variant:
    return Variant(sys.executable, OURS, dataclasses.replace(job, **fields))


def _list_variants(flags: Namespace, job: Job) -> dict[str, Variant]:
    """Returns ctx-tf and each of --baselines, with each of --settings, by column name."""
    job = dataclasses.replace(job, model_config=ours.build_config(job).task.model.as_dict())
    return {
        implementation + MATCHED_SUFFIX * is_matched: Variant(
            flags.torch_python if implementation == "torchvision" else sys.executable,
            implementation,
            dataclasses.replace(job, is_matched=is_matched),
        )
        for implementation in [OURS, *flags.baselines]
        for is_matched in (setting == "matched" for setting in flags.settings)
    }


def _create_serving_job(flags: Namespace, experiment: str) -> Job:
    """Selects images of the most common size, because the stock export batches only one size."""
    paths_by_size = collections.defaultdict(list)
    for path in sorted(flags.images.rglob("*")):
        if path.suffix.lower() in (".jpg", ".jpeg"):
            with Image.open(path) as image:
                paths_by_size[image.size].append(path)
    paths = max(paths_by_size.values(), key=len, default=[])
    image_count = max(_MIN_SERVING_IMAGES, *flags.batches)
    if len(paths) < image_count:
        sys.exit(
            f"--images needs {image_count} JPEGs of one size; {flags.images} has {len(paths)}."
        )
    return Job(
        experiment,
        batch_size=flags.batches[0] if len(flags.batches) == 1 else None,
        class_count=flags.classes,
        images=[path.read_bytes() for path in paths[:image_count]],
        region_count=flags.regions,
    )


def _create_training_job(flags: Namespace, experiment: str, directory: Path) -> tuple[Job, int]:
    """Returns the job and its batch size."""
    dataset = Dataset.load(flags.data)
    job = Job(experiment, dataset_path=flags.data, batches_path=directory / "batches.pickle")
    batch_size = ours.build_config(job).task.train_data.global_batch_size
    # Each batch has one orientation, as in torchvision's own training script.
    batches, partial_batches = [], collections.defaultdict(list)
    for record in itertools.islice(read_split(dataset, "train", masks=False), _MAX_TORCH_EXAMPLES):
        is_portrait, is_target = record.height > record.width, ~record.crowd
        boxes, labels = record.boxes[is_target].tolist(), record.labels[is_target].tolist()
        partial_batches[is_portrait].append((record.encoded, boxes, labels))
        if len(partial_batches[is_portrait]) == batch_size:
            batches.append(partial_batches.pop(is_portrait))
    job.batches_path.write_bytes(pickle.dumps(batches))
    shard_paths = [str(path) for path in dataset.list_files("train")]
    return dataclasses.replace(job, batch_size=batch_size, shard_paths=shard_paths), batch_size


def _export_variants(
    variants: Mapping[str, Variant], directory: Path
) -> tuple[dict[str, Variant], dict[str, float]]:
    """Returns the variants with their `export_path` set, and the seconds of each export."""
    exported_variants, seconds = {}, {}
    for name, (python, implementation, job) in variants.items():
        print(f"{name}: prepare_export", file=sys.stderr)
        job = dataclasses.replace(job, export_path=directory / name)
        with start_worker(python, implementation, "prepare_export", job) as worker:
            seconds[name] = worker.run_workload().seconds
        exported_variants[name] = Variant(python, implementation, job)
    return exported_variants, seconds


def _start_workers(
    stack: contextlib.ExitStack,
    variants: Mapping[str, Variant],
    function_name: str,
    first_argument: Any,
) -> tuple[dict[str, Worker], dict[str, float]]:
    """Starts them sequentially. Also returns the seconds from each launch to its first result."""
    workers, seconds = {}, {}
    for name, (python, implementation, job) in variants.items():
        print(f"{name}: {function_name}", file=sys.stderr)
        start = time.perf_counter()
        worker = stack.enter_context(start_worker(python, implementation, function_name, job))
        worker.run_workload(first_argument)
        workers[name], seconds[name] = worker, time.perf_counter() - start
    return workers, seconds


def _interleave_calls(workers: Mapping[str, Worker], arguments: Sequence[Any]) -> Samples:
    """Calls every worker with each argument before the next one. The first is a warm-up."""
    rounds = [{name: worker.run_workload(x) for name, worker in workers.items()} for x in arguments]
    return {name: [samples[name] for samples in rounds[1:]] for name in workers}


def _serve_batches(
    workers: Mapping[str, Worker], images: Sequence[bytes], batch_size: int, min_calls: int
) -> Samples:
    """Times at least `min_calls` calls, and enough to cover every image."""
    batches = itertools.batched(itertools.cycle(images), batch_size, strict=True)
    call_count = 1 + max(min_calls, len(images) // batch_size)
    return _interleave_calls(workers, list(map(list, itertools.islice(batches, call_count))))


def _compute_throughput(samples: Samples, images_per_call: int) -> dict[str, float]:
    return {
        name: images_per_call / statistics.mean(call.seconds for call in calls)
        for name, calls in samples.items()
    }


def _get_peak_memory(samples: Samples) -> dict[str, float]:
    return {name: calls[-1].peak_megabytes for name, calls in samples.items()}


def _describe_detections(samples: Samples) -> dict[str, str]:
    return {
        name: f"{statistics.mean(count for call in calls for count in call.result):.0f} detections"
        for name, calls in samples.items()
    }
