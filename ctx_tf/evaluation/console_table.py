"""Metrics as a table in the log."""

import math
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from ctx_tf.utils.console import log_table, logger
from ctx_tf.utils.text import escape_control_characters

_METRIC_NAMES = ("AP", "AP50", "AP75", "AR")
_MAX_CLASS_ROWS = 100


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def format_threshold(threshold: float) -> str:
    """Rounds down, because rounding up would exclude the detection that set the threshold."""
    return f"{math.floor(1000 * threshold) / 1000:.3f}"


def create_table(first_heading: str, *numeric_headings: str) -> Table:
    table = Table(first_heading, box=box.SIMPLE_HEAD)
    for heading in numeric_headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def format_cell(text: str) -> Text:
    """Keeps users' text from being parsed as markup, or stripped of its control characters."""
    return Text(escape_control_characters(text))


def select_class_rows(per_class: Mapping[str, Mapping[str, Any]]) -> tuple[list[str], int]:
    """Returns the most frequent classes in their own order, and the number of omitted ones."""
    present = [name for name, row in per_class.items() if row["objects"]]
    selected = set(sorted(present, key=lambda name: -per_class[name]["objects"])[:_MAX_CLASS_ROWS])
    return [name for name in present if name in selected], len(present) - len(selected)


def print_metrics(metrics: dict[str, Any]) -> None:
    """Logs the result of `compute_metrics`: all classes together, then each class with objects."""
    masks = metrics.get("mask")
    table = create_table("Class", "Objects", *_METRIC_NAMES, *(["Mask AP"] if masks else []))

    def add_row(name: str, box_row: dict[str, Any], mask_row: dict[str, Any] | None) -> None:
        values = [box_row[key] for key in _METRIC_NAMES] + ([mask_row["AP"]] if mask_row else [])
        table.add_row(format_cell(name), f"{box_row['objects']:,}", *map(format_percent, values))

    add_row("all", metrics, masks)
    names, omitted_count = select_class_rows(metrics["per_class"])
    for name in names:
        add_row(name, metrics["per_class"][name], masks and masks["per_class"][name])
    log_table(table)
    if omitted_count:
        logger.info(f"The {omitted_count:,} rarest classes are in metrics.json.")
    if best := metrics["best_f1"]:
        f1, precision, recall = (format_percent(best[key]) for key in ("f1", "precision", "recall"))
        logger.info(
            f"Best F1 {f1} at a score threshold of {format_threshold(best['threshold'])}: "
            f"precision {precision}, recall {recall}."
        )
