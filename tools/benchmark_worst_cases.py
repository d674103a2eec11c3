"""Times inference on worst-case inputs, relative to a typical image.

    python -m tools.benchmark_worst_cases IMAGE.jpg [--experiments ...] [--interfaces ...]

Each cell is a time divided by that of IMAGE, for the same detector and interface. Weights are
random, and calibrated as in benchmark_baselines.py. The command line's time includes its startup.
R-FCN cannot be calibrated: all its proposals pass the threshold with 80 classes, few with 1,000.
"""

import argparse
import dataclasses
import functools
import io
import itertools
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

import ctx_tf
from ctx_tf.configs import names
from ctx_tf.serving.export import layout
from tools.baselines.job import Job
from tools.baselines.worker import start_worker
from tools.benchmark_predict import measure_first_result, measure_seconds
from tools.markdown_tables import format_row, format_table
from tools.subprocesses import run_in_subprocess

INTERFACES = ("SavedModel", "Python", "command line")
TYPICAL_CASE = "typical"
# Successive calls cycle through a case's (width, height), so only six calls see a new size.
SIZE_CASES = {
    "12 megapixels": [(4032, 3024)],
    "panorama": [(10000, 1500)],
    "new sizes": [(640, 220), (300, 640), (640, 400), (500, 500), (450, 640), (640, 340)],
}
# Fields of `Job` to replace. Each of these cases needs its own export.
MODEL_CASES: dict[str, dict[str, Any]] = {
    "crowded": {"region_count": sys.maxsize},
    "1,000 classes": {"class_count": 1000},
}

type Cases = Mapping[str, Sequence[bytes]]  # JPEG images by case name.
type Times = dict[tuple[str, str], float]  # Seconds per call, by interface and case name.


def resize_jpeg(image: bytes, size: tuple[int, int]) -> bytes:
    encoded = io.BytesIO()
    Image.open(io.BytesIO(image)).convert("RGB").resize(size).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def load_interface(interface: str, export: Path) -> Callable[[bytes], object]:
    if interface == "Python":
        return ctx_tf.load_predictor(export)
    if interface == "SavedModel":
        import tensorflow as tf

        module = tf.saved_model.load(str(layout.find_version(export)))
        return lambda image: module.signatures[layout.BYTES_SIGNATURE](tf.constant([image]))

    def run_command(image: bytes) -> None:
        with tempfile.TemporaryDirectory() as directory:
            (image_path := Path(directory, "in.jpg")).write_bytes(image)
            measure_first_result(export, image_path, Path(directory, "out"))

    return run_command


def measure_interface(interface: str, job: Job, cases: Cases, call_count: int) -> Times:
    detect = load_interface(interface, job.export_path)
    if interface == "command line":
        call_count = 1
    else:
        detect(job.images[0])  # Warm-up.
    return {
        (interface, name): statistics.mean(
            measure_seconds(functools.partial(detect, image))
            for image in itertools.islice(itertools.cycle(images), call_count)
        )
        for name, images in cases.items()
    }


def measure_cases(job: Job, cases: Cases, interfaces: Sequence[str], call_count: int) -> Times:
    times: Times = {}
    with tempfile.TemporaryDirectory() as directory:
        job = dataclasses.replace(job, export_path=Path(directory))
        with start_worker(sys.executable, "ours", "prepare_export", job) as worker:
            worker.run_workload()
        for interface in interfaces:
            # In a shared process, an interface would reuse the kernels cached for each size.
            arguments = interface, job, cases, call_count
            times |= run_in_subprocess(functools.partial(measure_interface, *arguments))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("image", type=Path)
    add("--experiments", nargs="+", choices=names.EXPERIMENTS, default=list(names.EXPERIMENTS))
    add("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    add("--calls", type=int, default=6, help="timed calls per case (default: %(default)s)")
    add("--sizes_only", action="store_true", help="skip the cases that need their own export")
    flags = parser.parse_args()
    model_cases = {} if flags.sizes_only else MODEL_CASES
    image = flags.image.read_bytes()
    cases = {TYPICAL_CASE: [image]}
    cases |= {name: [resize_jpeg(image, x) for x in sizes] for name, sizes in SIZE_CASES.items()}

    print(format_table(["Detector", "Interface", *cases, *model_cases]))
    for experiment in flags.experiments:
        job = Job(experiment, class_count=80, images=[image], region_count=50)
        times = measure_cases(job, cases, flags.interfaces, flags.calls)
        for name, fields in model_cases.items():
            case_job = dataclasses.replace(job, **fields)
            times |= measure_cases(case_job, {name: [image]}, flags.interfaces, flags.calls)
        for interface in flags.interfaces:
            seconds = times[interface, TYPICAL_CASE]
            ratios = [f"{times[interface, x] / seconds:.2f}" for x in [*SIZE_CASES, *model_cases]]
            print(format_row([experiment, interface, f"{seconds:.3g} s", *ratios]), flush=True)


if __name__ == "__main__":
    main()
