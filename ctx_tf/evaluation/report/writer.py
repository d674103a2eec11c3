"""The HTML report of an evaluation."""

import collections
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from ctx_tf.evaluation.console_table import format_percent, format_threshold
from ctx_tf.evaluation.curves import interpolate_precision, rank_true_positives, sweep_thresholds
from ctx_tf.evaluation.error_analysis import (
    BACKGROUND_LABEL,
    ConfusionCounts,
    DetectionError,
    ErrorType,
    analyze_errors,
)
from ctx_tf.evaluation.matching import ClassifiedMatches, classify_matches, match_split
from ctx_tf.evaluation.report import charts, thumbnails
from ctx_tf.evaluation.scored_split import ScoredSplit
from ctx_tf.structures.detections import ContextTrace
from ctx_tf.utils.files import write_text

_DEFAULT_THRESHOLD = 0.5  # For a split without true positives, which has no best F1.
_EXAMPLES_PER_ERROR_TYPE = 4
_MAX_MATRIX_CLASSES = 20
_MAX_CONFUSED_PAIRS = 8


def write_report(
    path: Path,
    *,
    title: str,
    split: ScoredSplit,
    metrics: dict[str, Any],
    load_images: Callable[[Sequence[int]], Mapping[int, Image.Image]],
    curves: Mapping[str, Sequence[tuple[int, float]]],
    traces: Mapping[int, ContextTrace],
    plan: Sequence[tuple[str, str, str]] = (),
) -> None:
    """Writes one HTML file that needs no other file, no network and no script.

    Args:
        metrics: The result of `compute_metrics(split)`.
        load_images: Called once, with indices into `split.ground_truth`. Returns upright images.
        curves: Steps and values of the losses (names with "loss"), "learning_rate" and "AP".
        traces: The effect of refinement on a few images, by index into `split.ground_truth`.
        plan: The subject, value and reason of each decision that was made before training.
    """
    best_f1 = metrics["best_f1"]
    threshold = best_f1["threshold"] if best_f1 else _DEFAULT_THRESHOLD
    classified = classify_matches(match_split(split))
    analysis = analyze_errors(split, classified, threshold)
    examples = {
        error_type: _select_examples(analysis.errors, error_type) for error_type in ErrorType
    }
    example_indices = {error.image_index for errors in examples.values() for error in errors}
    images = load_images(sorted(example_indices | traces.keys()))
    object_counts = {name: row["objects"] for name, row in metrics["per_class"].items()}
    precisions = _compute_precision_curves(classified, object_counts)
    error_counts = collections.Counter(error.type for error in analysis.errors)
    precision_charts = []
    if best_f1:
        precision_charts = [
            charts.plot_precision_recall(precisions, object_counts),
            charts.plot_threshold_sweep(
                sweep_thresholds(classified, metrics["objects"]), threshold
            ),
        ]

    page = _load_template().render(
        title=title,
        metrics=metrics,
        threshold=format_threshold(threshold),
        precisions=precisions,
        precision_charts=precision_charts,
        error_groups=[
            {
                "type": error_type,
                "count": error_counts[error_type],
                "thumbnails": [
                    thumbnails.render_error(split, error, images[error.image_index])
                    for error in errors
                ],
            }
            for error_type, errors in examples.items()
        ],
        confusion=_build_confusion_matrix(analysis.confusion, split.classes),
        traces=[
            {
                "file_name": split.ground_truth[index].file_name,
                "thumbnails": thumbnails.render_context_trace(
                    split, index, trace, images[index], threshold
                ),
                "weights": sorted(filter(None, trace.neighbor_weights.tolist()), reverse=True),
            }
            for index, trace in traces.items()
        ],
        proposal_charts=charts.plot_proposal_recall(metrics["proposal_recall"]),
        training_charts=charts.plot_training_curves(curves),
        plan=plan,
    )
    write_text(path, page)


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=format_percent, number="{:,}".format)
    return environment.get_template("report.html")


def _select_examples(errors: list[DetectionError], error_type: ErrorType) -> list[DetectionError]:
    """Returns the first errors of `error_type`, at most one per image."""
    by_image: dict[int, DetectionError] = {}
    for error in errors:
        if error.type is error_type:
            by_image.setdefault(error.image_index, error)
    return list(by_image.values())[:_EXAMPLES_PER_ERROR_TYPE]


def _compute_precision_curves(
    classified: ClassifiedMatches, object_counts: dict[str, int]
) -> dict[str, np.ndarray]:
    rankings = classified.split_by_class(len(object_counts))
    return {
        name: interpolate_precision(charts.RECALLS, *rank_true_positives(ranking), count)
        for (name, count), ranking in zip(object_counts.items(), rankings, strict=True)
        if count
    }


def _build_confusion_matrix(counts: ConfusionCounts, classes: Sequence[str]) -> dict[str, Any]:
    """The most frequent classes get a row each and the rest share one. Background comes last."""
    frequency: collections.Counter[int] = collections.Counter()
    confused_pairs: collections.Counter[tuple[str, str]] = collections.Counter()
    for (true, predicted), count in counts.items():
        frequency[true or predicted] += count
        if true != predicted and BACKGROUND_LABEL not in (true, predicted):
            confused_pairs[classes[true - 1], classes[predicted - 1]] = count
    labels = {label for pair in counts for label in pair} - {BACKGROUND_LABEL}
    shown = sorted(sorted(labels, key=lambda x: (-frequency[x], x))[:_MAX_MATRIX_CLASSES])
    names = [classes[label - 1] for label in shown]
    if len(labels) > len(shown):
        names.append(f"{len(labels) - len(shown):,} other classes")
    indices = {BACKGROUND_LABEL: len(names)} | {label: index for index, label in enumerate(shown)}
    matrix = np.zeros((len(names) + 1,) * 2, int)
    for (true, predicted), count in counts.items():
        matrix[indices.get(true, len(shown)), indices.get(predicted, len(shown))] += count
    return {
        "names": names,
        "class_count": len(shown),
        "matrix": matrix.tolist(),
        "confused_pairs": confused_pairs.most_common(_MAX_CONFUSED_PAIRS),
    }
