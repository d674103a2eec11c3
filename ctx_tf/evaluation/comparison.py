"""The comparison of several detectors on the images that all of them were evaluated on."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.table import Table

from ctx_tf.evaluation.bootstrap import Gain, ap_gain
from ctx_tf.evaluation.console_table import (
    create_table,
    format_cell,
    format_percent,
    select_class_rows,
)
from ctx_tf.evaluation.metrics import compute_metrics
from ctx_tf.evaluation.scored_split import ScoredSplit
from ctx_tf.utils.console import log_table, logger
from ctx_tf.utils.errors import UserError


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The first model is the baseline. Every list but `gains` has one entry per model.

    Attributes:
        models: The models' names.
        settings: The values of each setting that differs, by dotted key.
        gains: For each model after the first, its box AP minus the baseline's.
        metrics: The result of `compute_metrics` on the common images.
        splits: The ground truth and the detections of the common images.
    """

    models: list[str]
    settings: dict[str, list[Any]]
    gains: list[Gain]
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    splits: list[ScoredSplit] = dataclasses.field(repr=False)

    @property
    def per_class(self) -> dict[str, list[float]]:
        """The box AP of each class that has objects."""
        return {
            name: [metrics["per_class"][name]["AP"] for metrics in self.metrics]
            for name, row in self.metrics[0]["per_class"].items()
            if row["objects"]
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "models": self.models,
            "settings": self.settings,
            "gains": [{"gain": x.gain, "low": x.low, "high": x.high} for x in self.gains],
            "per_class": self.per_class,
            "metrics": self.metrics,
        }


class ModelResult(NamedTuple):
    name: str
    settings: Mapping[str, Any]
    split: ScoredSplit
    image_indices: Sequence[int]  # Ascending: each image's index in the dataset's split.


def compare_results(results: Sequence[ModelResult]) -> Comparison:
    """Each result covers some images of one split. Only those that all results cover count."""
    models = [result.name for result in results]
    common = list(set(results[0].image_indices).intersection(*(x.image_indices for x in results)))
    splits = [
        result.split.select_images(np.flatnonzero(np.isin(result.image_indices, common)).tolist())
        for result in results
    ]
    if not splits[0].count_objects().any():
        raise UserError(
            f"No labelled image of the split is held out from all of {', '.join(models)}. Choose "
            "another --split or --data."
        )
    file_names = {tuple(record.file_name for record in split.ground_truth) for split in splits}
    if len(file_names) > 1:
        raise UserError(f"{', '.join(models)} were evaluated on different images. Pass --data.")
    splits = [_copy_image_ids(splits[0], split) for split in splits]
    keys = dict.fromkeys(key for result in results for key in result.settings)
    rows = {key: [result.settings.get(key) for result in results] for key in keys}
    return Comparison(
        models=models,
        settings={key: row for key, row in rows.items() if any(x != row[0] for x in row)},
        gains=[ap_gain(splits[0], split) for split in splits[1:]],
        metrics=[compute_metrics(split) for split in splits],
        splits=splits,
    )


def _copy_image_ids(source: ScoredSplit, target: ScoredSplit) -> ScoredSplit:
    """An evaluation of several splits renames its images if, and only if, their ids collide."""
    records = [
        dataclasses.replace(record, image_id=source_record.image_id)
        for source_record, record in zip(source.ground_truth, target.ground_truth, strict=True)
    ]
    return dataclasses.replace(target, ground_truth=records)


def log_comparison(comparison: Comparison, format_value: Callable[[Any], str]) -> None:
    labels = [f"#{number}" for number in range(1, len(comparison.models) + 1)]
    for label, model in zip(labels, comparison.models, strict=True):
        logger.info(f"{label}: {model}")
    if comparison.settings:
        table = Table("Setting", *labels, box=box.SIMPLE_HEAD)
        for key, values in comparison.settings.items():
            table.add_row(format_cell(key), *(format_cell(format_value(x)) for x in values))
        log_table(table)
    else:
        logger.info("Their settings are equal.")

    headings = [f"AP {label}" for label in labels] + [f"{x} - {labels[0]}" for x in labels[1:]]
    table = create_table("Class", "Objects", *headings)

    def add_row(name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        aps = [row["AP"] for row in rows]
        cells = [*map(format_percent, aps), *(_format_gain(ap - aps[0]) for ap in aps[1:])]
        table.add_row(format_cell(name), f"{rows[0]['objects']:,}", *cells)

    add_row("all", comparison.metrics)
    names, omitted_count = select_class_rows(comparison.metrics[0]["per_class"])
    for name in names:
        add_row(name, [metrics["per_class"][name] for metrics in comparison.metrics])
    log_table(table)
    if omitted_count:
        logger.info(f"The {omitted_count:,} rarest classes are in the file that --output writes.")

    for label, gain in zip(labels[1:], comparison.gains, strict=True):
        conclusion = "the difference is not significant"
        if gain.low > 0 or gain.high < 0:
            conclusion = f"{label if gain.low > 0 else labels[0]} is better"
        logger.info(
            f"{label} - {labels[0]}: {_format_gain(gain.gain)} box AP on "
            f"{comparison.metrics[0]['pictures']:,} images, with a 95% interval from "
            f"{_format_gain(gain.low)} to {_format_gain(gain.high)}; {conclusion}."
        )
    logger.info(
        "The interval covers the choice of images, not the variance between training seeds."
    )


def _format_gain(difference: float) -> str:
    return f"{100 * difference:+z.1f}"
