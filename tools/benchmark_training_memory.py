"""Measures the memory that each `train()` keeps, and the peak memory on crowded images.

    python -m tools.benchmark_training_memory [--experiment NAME] [--runs 6] [--objects 3000]

Each measurement has its own process, random weights, and generated images with small boxes.
"""

import argparse
import functools
import gc
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import ctx_tf
from ctx_tf.configs import experiments, names
from tools.markdown_tables import format_row, format_table
from tools.subprocesses import run_in_subprocess

_IMAGE_SIZE = 1024
_TYPICAL_OBJECT_COUNT = 10
_STEP_COUNT = 3
_WARM_UP_RUN_COUNT = 2  # These fill the allocators' pools and the caches of kernels.
_PEAK_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def write_dataset(directory: Path, object_count: int) -> Path:
    """Converts YOLO labels with `object_count` boxes in each image, and returns the records."""
    rng, source = np.random.default_rng(0), directory / "source"
    for split, image_count in {"train": 8, "val": 1}.items():
        for kind in ("images", "labels"):
            (source / kind / split).mkdir(parents=True)
        for index in range(image_count):
            image = Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8))
            image.resize((_IMAGE_SIZE,) * 2).save(source / "images" / split / f"{index}.jpg")
            rows = rng.uniform([0.1, 0.1, 0.02, 0.02], [0.9, 0.9, 0.05, 0.05], (object_count, 4))
            np.savetxt(source / "labels" / split / f"{index}.txt", rows, "0 %.4f %.4f %.4f %.4f")
    (source / "classes.txt").write_text("object\n")
    return ctx_tf.convert(source, directory / "records").path


def train_briefly(data: Path, experiment: str) -> None:
    settings = {"trainer.train_steps": _STEP_COUNT, "task.model.backbone_weights": "random"}
    with tempfile.TemporaryDirectory() as directory:
        ctx_tf.train(
            data,
            directory,
            experiment=experiment,
            # A size that was fitted to the data could enable tiling, which divides the objects.
            image_size=experiments.build_experiment(experiment).task.model.input_size,
            params_override=settings,
        )


def measure_retained_bytes(data: Path, experiment: str, run_count: int) -> float:
    """The mean growth of the resident memory per run, after the warm-up runs."""
    resident_bytes = []
    for _ in range(_WARM_UP_RUN_COUNT + run_count):
        train_briefly(data, experiment)
        gc.collect()
        resident_bytes.append(psutil.Process().memory_info().rss)
    return (resident_bytes[-1] - resident_bytes[_WARM_UP_RUN_COUNT - 1]) / run_count


def measure_peak_bytes(data: Path, experiment: str) -> float:
    train_briefly(data, experiment)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _PEAK_UNIT_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--experiment", choices=names.EXPERIMENTS, default="ctx_fasterrcnn_small")
    add("--runs", type=int, default=6, help="measured runs; 0 skips them (default: %(default)s)")
    add("--objects", type=int, default=3000, help="per crowded image (default: %(default)s)")
    flags = parser.parse_args()

    def print_row(name: str, job: functools.partial[float]) -> None:
        print(format_row([name, f"{run_in_subprocess(job) / 2**20:,.0f} MB"]), flush=True)

    print(format_table(["Measurement", "Memory"]))
    with tempfile.TemporaryDirectory() as directory:
        datasets = {
            count: write_dataset(Path(directory, str(count)), count)
            for count in dict.fromkeys([_TYPICAL_OBJECT_COUNT, flags.objects])
        }
        for count, data in datasets.items():
            job = functools.partial(measure_peak_bytes, data, flags.experiment)
            print_row(f"Peak, with {count:,} objects per image", job)
        if flags.runs:
            arguments = datasets[_TYPICAL_OBJECT_COUNT], flags.experiment, flags.runs
            print_row("Kept by each run", functools.partial(measure_retained_bytes, *arguments))


if __name__ == "__main__":
    main()
