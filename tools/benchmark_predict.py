"""Measures `predict` on an export: the time to a first result, and its rate on a directory.

    python tools/benchmark_predict.py EXPORT IMAGES

The rate is given as a ratio to the bare SavedModel, which gets the same files from memory, one a
call, and neither draws nor writes. The two alternate, and each one's best round counts.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tensorflow as tf

from ctx_tf.serving.export import layout
from ctx_tf.serving.inputs import find_files
from ctx_tf.serving.predict import plan_prediction, run_prediction
from ctx_tf.serving.predictor import Predictor

MAIN = Path(__file__).resolve().parents[1] / "main.py"


def measure_seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def measure_first_result(export: Path, image: Path, output: Path) -> float:
    """Times the whole command on one image, from the start of Python to its exit."""
    flags = ["--mode=predict", f"--model_dir={export}", f"--input={image}", f"--output={output}"]
    command = [sys.executable, str(MAIN), *flags]
    return measure_seconds(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL))


def measure_directory(
    export: Path, directory: Path, files: list[Path], output: Path, rounds: int
) -> tuple[float, float]:
    """Returns the best times of the bare SavedModel and of `predict`, after a warm-up round."""
    predictor = Predictor.load(export)
    module = tf.saved_model.load(str(layout.find_version(export)))
    batches = [tf.constant([file.read_bytes()]) for file in files]

    def run_bare_model() -> None:
        for batch in batches:
            module.signatures[layout.BYTES_SIGNATURE](image_bytes=batch)

    jobs = run_bare_model, lambda: run_prediction(predictor, plan_prediction(directory, output))
    times = [[measure_seconds(job) for job in jobs] for _ in range(1 + rounds)][1:]
    return min(pair[0] for pair in times), min(pair[1] for pair in times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("export", type=Path)
    parser.add_argument("images", type=Path, help="a directory of JPEG or PNG images")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    files = list(find_files(args.images).values())

    with tempfile.TemporaryDirectory() as temporary_directory:
        output = Path(temporary_directory)
        startup_times = [
            measure_first_result(args.export, files[0], output) for _ in range(args.rounds)
        ]
        bare_time, predict_time = measure_directory(
            args.export, args.images, files, output, args.rounds
        )
    print("First result:    " + ", ".join(f"{seconds:.1f} s" for seconds in startup_times))
    print(f"Bare SavedModel: {len(files) / bare_time:.1f} images/s over {len(files)} images")
    ratio = bare_time / predict_time
    print(f"predict:         {len(files) / predict_time:.1f} images/s, {ratio:.2f} of that rate")


if __name__ == "__main__":
    main()
