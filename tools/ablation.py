"""Measures the AP gain and the cost of each context part on a dataset, as a table and a plot.

    python -m tools.ablation --data=path/to/voc07 --output=runs/ablation --epochs=6

Run it again to resume. `none` and `full` are trained with each of --seeds, the other rows with the
first. A gain's interval is a bootstrap over images for the first seed; it does not cover seeds.
Times are measured while no training runs, interleaving each row's model with that of `none`.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import ctx_tf
from ctx_tf.data.conversion.converter import prepare_dataset
from ctx_tf.data.dataset import Dataset
from ctx_tf.evaluation.bootstrap import Gain
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import write_json, write_text
from tools.markdown_tables import format_table
from tools.model_timing import measure_model_times
from tools.subprocesses import run_in_subprocesses

EQUAL_TIME_ROW = "none_equal_time"
REQUIRED_ROWS = ("none", "full")
CONTEXT_FREE_ROWS = ("none", EQUAL_TIME_ROW)
# Each row's --context, and its overrides under task.model.context.
ROWS: dict[str, tuple[str, dict[str, object]]] = {
    "none": ("none", {}),
    "full": ("full", {}),
    EQUAL_TIME_ROW: ("none", {}),
    "c_rpn": ("none", {"rpn.enabled": True}),
    "second_stage": (
        "none",
        {"second_stage.type": "paper", "second_stage.duplicate_penalty": True},
    ),
    "gap": ("none", {"pooling": "gap"}),
    "rap": ("none", {"pooling": "rap"}),
    "paper": ("paper", {}),
    "full_without_neighbours": ("full", {"second_stage.use_neighbours": False}),
    "full_without_edges": ("full", {"second_stage.edges": False}),
}
# By column, the path of keys in metrics.json.
METRIC_COLUMNS = {
    "AP": ["AP"],
    "AP50": ["AP50"],
    "AP75": ["AP75"],
    "VOC AP": ["voc", "0.5", "11_point"],
    "Recall@100, 0.7": ["proposal_recall", "100", "0.7"],
    "Recall@100, 0.8": ["proposal_recall", "100", "0.8"],
}


@dataclasses.dataclass(frozen=True)
class Run:
    """The training of one row with one seed."""

    row: str
    seed: int
    epochs: float
    dataset: Dataset
    flags: argparse.Namespace

    @property
    def directory(self) -> Path:
        return self.flags.output / f"{self.row}-seed{self.seed}"

    def read_result(self, name: str) -> Any:
        return json.loads((self.directory / f"{name}.json").read_bytes())

    def has_result(self, name: str) -> bool:
        return (self.directory / f"{name}.json").is_file()

    def train_model(self) -> None:
        context, switches = ROWS[self.row]
        overrides = {f"task.model.context.{key}": value for key, value in switches.items()}
        ctx_tf.train_and_evaluate(
            self.dataset.path,
            self.directory,
            context=context,
            epochs=self.epochs,
            seed=self.seed,
            **get_detector_options(self.flags),
            params_override=overrides | {"trainer.validation_interval": 10**9},
        )

    def measure_times(self) -> None:
        directories = [dataclasses.replace(self, row="none").directory, self.directory]
        write_json(self.directory / "times.json", measure_model_times(directories, self.dataset))

    def estimate_seconds(self, workload: str) -> float:
        """Normalizes to the machine's speed when `full` was timed, so that rows are comparable."""
        reference_seconds, _ = dataclasses.replace(self, row="full").read_result("times")[workload]
        if self.row in CONTEXT_FREE_ROWS:
            return reference_seconds
        baseline_seconds, seconds = self.read_result("times")[workload]
        return seconds * reference_seconds / baseline_seconds

    def estimate_training_seconds(self) -> float:
        return self.read_result("metrics")["step"] * self.estimate_seconds("training_step")


def get_detector_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Without a config file, the detector is that of the documented table."""
    if flags.config_file:
        return {"config_file": flags.config_file}
    return {"experiment": "ctx_fasterrcnn_small", "image_size": "320x384"}


def complete_runs(runs: Sequence[Run], flags: argparse.Namespace) -> None:
    """Trains and times the runs whose results are missing."""
    unfinished_runs = [run for run in runs if not run.has_result("metrics")]
    run_in_subprocesses([run.train_model for run in unfinished_runs], flags.jobs)
    timed_runs = [x for x in runs if x.seed == flags.seeds[0] and x.row not in CONTEXT_FREE_ROWS]
    timing_jobs = [run.measure_times for run in timed_runs if not run.has_result("times")]
    run_in_subprocesses(timing_jobs, max_concurrency=1)


def format_metric(metrics: Mapping[str, Any], keys: Sequence[str]) -> str:
    """Recall@100 is absent for a model with fewer proposals."""
    value: Any = metrics
    for key in keys:
        if (value := value.get(key)) is None:
            return "n/a"
    return f"{100 * value:.1f}"


def format_cells(runs: Sequence[Run], gain: Gain | None) -> list[str]:
    """`runs` holds one row's run of each seed."""
    metrics = [run.read_result("metrics") for run in runs]
    return [
        runs[0].row,
        *(", ".join(format_metric(x, keys) for x in metrics) for keys in METRIC_COLUMNS.values()),
        f"{runs[0].estimate_training_seconds() / 60:.1f}",
        f"{1000 * runs[0].estimate_seconds('serving'):.0f}",
        f"{100 * gain.gain:+.1f} ({100 * gain.low:+.1f} to {100 * gain.high:+.1f})" if gain else "",
    ]


def plot_gains(gains: Mapping[str, Gain], path: Path) -> None:
    figure = Figure(figsize=(7, 1.2 + 0.4 * len(gains)), layout="constrained")
    axes = figure.subplots()
    lows, estimates, highs = 100 * np.array([[x.low, x.gain, x.high] for x in gains.values()]).T
    axes.hlines(list(gains), lows, highs)
    axes.plot(estimates, list(gains), "o")
    axes.axvline(0, color="gray", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("AP gain over no context, with its 95% interval")
    figure.savefig(path)


def check_same_study(flags: argparse.Namespace, dataset: Dataset) -> None:
    """Rejects an output directory whose runs were trained with other data or settings."""
    from ctx_tf.configs.resolver import parse_request

    path = flags.output / "study.json"
    request = parse_request(config_file=flags.config_file, epochs=flags.epochs)
    if request.context:
        raise UserError("--config_file must not set the context, because each row sets its own.")
    study = {
        "data": dataset.fingerprint,
        "experiment": request.experiment,
        "epochs": flags.epochs,
        "settings": request.overrides,
    }
    if any(flags.output.glob("*/ckpt-*")):
        stored = json.loads(path.read_bytes()) if path.is_file() else "unknown settings"
        if stored != study:
            raise UserError(f"{flags.output} holds a study of {stored}. Choose another --output.")
    write_json(path, study)


def run_study(flags: argparse.Namespace) -> None:
    if flags.jobs < 1:
        raise UserError(f"--jobs must be at least 1; got {flags.jobs}.")
    dataset = prepare_dataset(flags.data, flags.output / "records")
    check_same_study(flags, dataset)
    runs = {
        row: [Run(row, seed, flags.epochs, dataset, flags) for seed in flags.seeds]
        for row in REQUIRED_ROWS
    }
    complete_runs([run for pair in zip(*runs.values(), strict=True) for run in pair], flags)
    none_seconds, full_seconds = (runs[x][0].estimate_training_seconds() for x in REQUIRED_ROWS)
    for row in ROWS:
        if row in flags.rows and row not in REQUIRED_ROWS:
            epochs = flags.epochs * (full_seconds / none_seconds if row == EQUAL_TIME_ROW else 1)
            runs[row] = [Run(row, flags.seeds[0], epochs, dataset, flags)]
    first_seed_runs = [row_runs[0] for row_runs in runs.values()]
    complete_runs(first_seed_runs, flags)

    comparison = ctx_tf.compare([run.directory for run in first_seed_runs], dataset.path)
    gains = dict(zip(list(runs)[1:], comparison.gains, strict=True))
    table = format_table(
        ["Row", *METRIC_COLUMNS, "Training, min", "Serving, ms", "Gain in AP"],
        [format_cells(row_runs, gains.get(row)) for row, row_runs in runs.items()],
    )
    write_text(flags.output / "ablation.md", f"{table}\n")
    plot_gains(gains, flags.output / "ablation.png")
    print(table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--epochs", type=float, default=6)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--config_file", action="append", default=[])
    parser.add_argument("--jobs", type=int, default=1, help="concurrent training processes")
    try:
        run_study(parser.parse_args())
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
