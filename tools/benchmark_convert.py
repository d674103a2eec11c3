"""Times conversion with masks against the Model Garden's create_coco_tf_record.

    python tools/benchmark_convert.py COCO_DIRECTORY [--images 2000 20000]

The directory has the official layout. Both tools convert it as it is, and then repeated up to each
number of images, as whole commands with their default use of the cores.
"""

import argparse
import collections
import dataclasses
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_BASELINE_MODULE = "official.vision.data.create_coco_tf_record"
_ANNOTATION_FILE = "instances_val.json"  # Names a split, since the baseline makes none.
_CONVERT_SCRIPT = "import sys, ctx_tf; ctx_tf.convert(*sys.argv[1:])"

type Entry = dict[str, Any]
type Image = tuple[Path, Entry, list[Entry]]  # its file, its entry and its annotations


@dataclasses.dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float  # the peak of its largest process


def measure_command(*arguments: str | Path) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(log.read())
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / unit)


def read_images(directory: Path) -> tuple[list[Image], list[Entry]]:
    images, categories = [], []
    for path in sorted(directory.glob("annotations/instances_*.json")):
        document = json.loads(path.read_bytes())
        categories = document["categories"]
        annotations = collections.defaultdict(list)
        for annotation in document["annotations"]:
            annotations[annotation["image_id"]].append(annotation)
        image_directory = directory.resolve() / path.stem.removeprefix("instances_")
        images += [
            (image_directory / i["file_name"], i, annotations[i["id"]]) for i in document["images"]
        ]
    if not images:
        sys.exit(f"{directory} has no annotations/instances_*.json.")
    return images, categories


def write_repeated_dataset(
    directory: Path, source_images: list[Image], categories: list[Entry], image_count: int
) -> None:
    """Writes links to the images and one annotation file, so that the baseline runs once."""
    (directory / "images").mkdir(parents=True)
    images, annotations = [], []
    for index, (path, image, objects) in zip(range(image_count), itertools.cycle(source_images)):
        (directory / "images" / f"{index}.jpg").symlink_to(path)
        images.append(image | {"id": index, "file_name": f"{index}.jpg"})
        annotations += [annotation | {"image_id": index} for annotation in objects]
    with (directory / _ANNOTATION_FILE).open("w") as file:
        json.dump({"images": images, "annotations": annotations, "categories": categories}, file)


def measure_converters(source: Path, output: Path) -> tuple[Cost, Cost]:
    ctx_tf = measure_command("-c", _CONVERT_SCRIPT, source, output)
    shutil.rmtree(output)
    baseline = measure_command(
        f"-m{_BASELINE_MODULE}",
        "--include_masks",
        f"--image_dir={source / 'images'}",
        f"--object_annotations_file={source / _ANNOTATION_FILE}",
        f"--output_file_prefix={output / 'train'}",
    )
    return ctx_tf, baseline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--images", type=int, nargs="*", default=[2000, 20000])
    arguments = parser.parse_args()
    images, categories = read_images(arguments.directory)
    ctx_tf_import = measure_command("-c", "import ctx_tf.data.conversion.converter").seconds
    baseline_import = measure_command("-c", f"import {_BASELINE_MODULE}").seconds
    print(f"Imports: ctx-tf {ctx_tf_import:.1f} s, Model Garden {baseline_import:.1f} s")
    print("| Images | ctx-tf | Model Garden | Speed | Without imports | In CPU time |")
    print("| --- " * 6 + "|")
    seconds = {}
    for count in [len(images), *arguments.images]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_repeated_dataset(Path(temporary_directory, "source"), images, categories, count)
            ctx_tf, baseline = measure_converters(
                Path(temporary_directory, "source"), Path(temporary_directory, "output")
            )
        seconds[count] = ctx_tf.seconds
        costs = [f"{cost.seconds:.1f} s, {cost.megabytes:.0f} MB" for cost in (ctx_tf, baseline)]
        ratios = [
            baseline.seconds / ctx_tf.seconds,
            (baseline.seconds - baseline_import) / (ctx_tf.seconds - ctx_tf_import),
            baseline.cpu_seconds / ctx_tf.cpu_seconds,
        ]
        cells = [f"{count:,}", *costs, *(f"{ratio:.1f}x" for ratio in ratios)]
        print(f"| {' | '.join(cells)} |", flush=True)
    for smaller, larger in itertools.pairwise(arguments.images):
        time_ratio = seconds[larger] / seconds[smaller]
        print(f"{larger / smaller:g}x the images took {time_ratio:.1f}x as long.")


if __name__ == "__main__":
    main()
