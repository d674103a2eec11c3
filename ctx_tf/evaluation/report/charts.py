"""The report's line charts. The page renders the legends, so that names need no font here."""

import base64
import dataclasses
import io
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ctx_tf.evaluation.curves import ThresholdSweep

type Line = tuple[np.ndarray, np.ndarray]

RECALLS = np.linspace(0, 1, 51)
_COLORS = (
    "#1d4ed8",
    "#ea580c",
    "#059669",
    "#9333ea",
    "#db2777",
    "#0891b2",
    "#a16207",
    "#64748b",
    "#84cc16",
    "#0f172a",
    "#facc15",
    "#fda4af",
    "#a5b4fc",
    "#7f1d1d",
)
_MAX_CLASS_CURVES = 7
_MAX_POINTS = 300
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ctx-tf",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#94a3b8",
    "axes.labelcolor": "#475569",
    "axes.grid": True,
    "grid.color": "#e8edf3",
    "xtick.color": "#64748b",
    "ytick.color": "#64748b",
}


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    data_url: str
    legend: list[tuple[str, str]]  # Names and colors.


def encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def plot_precision_recall(
    precisions: Mapping[str, np.ndarray], object_counts: Mapping[str, int]
) -> Chart:
    """Plots the mean of `precisions`, sampled at `RECALLS`, and the most frequent classes."""
    frequent = sorted(precisions, key=lambda name: -object_counts[name])[:_MAX_CLASS_CURVES]
    lines = [("mean of all classes", (RECALLS, np.mean(list(precisions.values()), axis=0)))]
    lines += [(name, (RECALLS, precisions[name])) for name in frequent]
    return _plot_lines(
        "Precision by recall", "recall", lines, percent_axes="xy", emphasize_first=True
    )


def plot_threshold_sweep(sweep: ThresholdSweep, best_threshold: float) -> Chart:
    thresholds = np.linspace(sweep.threshold[-1], sweep.threshold[0], _MAX_POINTS)
    thresholds = np.sort(np.append(thresholds, best_threshold))
    rows = np.searchsorted(-sweep.threshold, -thresholds, side="right") - 1
    values = {"F1": sweep.f1, "precision": sweep.precision, "recall": sweep.recall}
    lines = [(name, (thresholds, y[rows])) for name, y in values.items()]
    return _plot_lines(
        "Metrics by score threshold",
        "score threshold",
        lines,
        percent_axes="y",
        emphasize_first=True,
        marker_x=best_threshold,
    )


def plot_proposal_recall(recall: Mapping[str, Mapping[str, float]]) -> list[Chart]:
    if not recall:
        return []
    counts = np.array(list(recall), int)
    by_iou = [
        (f"top {count}", (np.array(list(row), float), np.array(list(row.values()))))
        for count, row in reversed(list(recall.items()))
    ]
    by_count = [
        (f"IoU {iou}", (counts, np.array([row[iou] for row in recall.values()])))
        for iou in ("0.5", "0.7", "0.8", "0.9")
    ]
    return [
        _plot_lines("Recall by IoU", "IoU", by_iou, percent_axes="y"),
        _plot_lines("Recall by number of proposals", "proposals", by_count, percent_axes="y"),
    ]


def plot_training_curves(curves: Mapping[str, Sequence[tuple[int, float]]]) -> list[Chart]:
    lines = [(name, _downsample_curve(points)) for name, points in curves.items() if points]
    groups = {
        "Losses": ([line for line in lines if "loss" in line[0]], ""),
        "Validation AP": ([line for line in lines if line[0].startswith("AP")], "y"),
        "Learning rate": ([line for line in lines if line[0] == "learning_rate"], ""),
    }
    return [
        _plot_lines(title, "step", group, percent_axes=percent_axes, log_scale=title == "Losses")
        for title, (group, percent_axes) in groups.items()
        if group
    ]


def _downsample_curve(points: Sequence[tuple[int, float]]) -> Line:
    """Averages consecutive points, which keeps the curve of a long run small and legible."""
    windows = itertools.batched(points, math.ceil(len(points) / _MAX_POINTS), strict=False)
    steps, values = np.array([np.mean(window, axis=0) for window in windows]).T
    return steps, values


def _plot_lines(
    title: str,
    x_label: str,
    lines: list[tuple[str, Line]],
    *,
    percent_axes: str,
    emphasize_first: bool = False,
    log_scale: bool = False,
    marker_x: float | None = None,
) -> Chart:
    """`percent_axes` names the axes, of x and y, that run from 0 to 100%."""
    legend = list(zip((name for name, _ in lines), itertools.cycle(_COLORS), strict=False))
    # The context isolates the report from the caller's Matplotlib settings, in both directions.
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(5.4, 3.3))
        axes = figure.add_axes((0.12, 0.15, 0.84, 0.81), xlabel=x_label)
        for index, ((_, (x, y)), (_, color)) in enumerate(zip(lines, legend, strict=True)):
            is_emphasized = emphasize_first and index == 0
            axes.plot(
                x,
                y,
                color=color,
                linewidth=2.8 if is_emphasized else 1.4,
                zorder=3 if is_emphasized else 2,
                marker="o" if len(x) <= 30 else "",
                markersize=3.5,
            )
        if marker_x is not None:
            axes.axvline(marker_x, color="#0f172a", linestyle=":", linewidth=1)
        if x_label in ("step", "proposals"):
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        if log_scale and any((y > 0).any() for _, (_, y) in lines):
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")
        for name in percent_axes:
            axes.set(**{f"{name}lim": (0, 1.02)})
            getattr(axes, f"{name}axis").set_major_formatter(PercentFormatter(1))
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Chart(title, encode_data_url("image/svg+xml", svg.getvalue()), legend)
