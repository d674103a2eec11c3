"""Compares ctx-tf with the stock Model Garden and torchvision, on the CPU of a Linux machine.

    python -m tools.benchmark_baselines --images JPEGS --data CONVERTED --torch_python PYTHON

All have the same backbone, FPN, heads, image scale and classes, and ctx-tf has --context=full. Each
runs in its own process, and their calls are interleaved. A ratio above 1 means that ctx-tf ("ours")
is faster or smaller. Weights are random; for serving, the classifier is calibrated so that
--regions regions per image pass the implementation's score threshold. --settings takes:

usual    Each implementation has its own numbers of proposals and RoIs, score threshold and frozen
         layers. The baselines compute in float32.
matched  ctx-tf also trains in float32 and runs its RPN on every cell, and the baselines take its
         numbers, threshold and frozen layers. The stock detector still pads to a square, and the
         baselines still train with SGD.

An export is timed from a model in memory, and a startup from the launch of Python. The stock export
has a fixed batch size if --batches names only one.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import write_json
from tools.baselines import measurements
from tools.baselines.table import Row, format_rows

R50, MASK_R50, SMALL = "ctx_fasterrcnn_r50", "ctx_maskrcnn_r50", "ctx_fasterrcnn_small"
# By value of --rows: the measurement, the flag that names its input, and its default experiments.
MEASUREMENTS = {
    "serve": (measurements.measure_serving, "images", [R50, MASK_R50, SMALL]),
    "train": (measurements.measure_training, "data", [R50, SMALL]),
    "input": (measurements.measure_input_pipeline, "data", [R50, SMALL]),
    "context": (measurements.measure_context_overhead, "images", [R50]),
}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    for flag_names, choices in {
        ("--rows",): [*MEASUREMENTS, "help"],
        ("--baselines", "--peers"): ["stock", "torchvision"],
        ("--settings",): ["usual", "matched"],
    }.items():
        add(*flag_names, nargs="+", choices=choices, default=choices, help="default: all")
    experiments = [R50, MASK_R50, SMALL, "ctx_maskrcnn_small"]
    add("--experiments", nargs="+", choices=experiments, help="replaces each row's defaults")
    add("--images", "--pictures", type=Path, help="a directory of JPEG images to serve")
    add("--data", type=Path, help="a converted dataset to train on")
    add("--torch_python", help="a Python interpreter that has torch and torchvision")
    add("--batches", type=int, nargs="+", default=[1, 8], help="serving batch sizes (default: 1 8)")
    dtypes = ["bfloat16", "float16"]
    add("--precisions", nargs="+", choices=dtypes, default=[], help="also serve ctx-tf in these")
    add("--classes", type=int, default=80, help="classes in serving (default: %(default)s)")
    add("--regions", type=int, default=50, help="see above (default: %(default)s)")
    add("--rounds", type=int, default=3, help="timed calls (default: %(default)s)")
    add("--steps", type=int, default=4, help="training steps per call (default: %(default)s)")
    add("--output", type=Path, help="a JSON file for the results")
    flags = parser.parse_args()

    required_flags = [MEASUREMENTS[row][1] for row in flags.rows if row in MEASUREMENTS]
    if "torchvision" in flags.baselines and {"serve", "train"} & {*flags.rows}:
        required_flags.append("torch_python")
    for name in required_flags:
        if getattr(flags, name) is None:
            parser.error(f"the selected --rows and --baselines need --{name}")
    if "train" in flags.rows and any("mask" in name for name in flags.experiments or ()):
        parser.error("--rows train supports no --experiments with masks")
    flags.batches.sort()  # Peak memory never decreases, so the smaller batches run first.
    return flags


def run_measurements(flags: argparse.Namespace) -> list[Row]:
    rows = [measurements.measure_help(flags.rounds)] if "help" in flags.rows else []
    for name, (measure, _, experiments) in MEASUREMENTS.items():
        for experiment in (flags.experiments or experiments) if name in flags.rows else ():
            print(f"== {name}, {experiment}", file=sys.stderr)
            with tempfile.TemporaryDirectory() as directory:
                new_rows = list(measure(flags, experiment, Path(directory)))
            print(format_rows(new_rows), file=sys.stderr)  # Partial results of a long run.
            rows += new_rows
    return rows


def main() -> None:
    flags = parse_flags()
    try:
        rows = run_measurements(flags)
    except UserError as error:
        sys.exit(str(error))
    print(format_rows(rows))
    if flags.output:
        write_json(flags.output, {"arguments": sys.argv[1:], "rows": [x.to_json() for x in rows]})


if __name__ == "__main__":
    main()
