"""An evaluation's metrics with their provenance, and the files that hold them.

This module runs no detector, and imports neither TensorFlow nor the Model Garden.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ctx_tf.configs.names import MAX_DETECTIONS_KEY
from ctx_tf.data.dataset import Dataset
from ctx_tf.evaluation.coco_results import write_coco_results
from ctx_tf.evaluation.console_table import print_metrics
from ctx_tf.evaluation.metrics import compute_metrics
from ctx_tf.evaluation.scored_split import ScoredSplit, get_ignore_mask
from ctx_tf.structures.detections import ContextTrace
from ctx_tf.training.evaluation_data import EvaluationData
from ctx_tf.training.layout import EVALUATIONS_DIRECTORY, is_model_directory
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import write_json
from ctx_tf.utils.output_directory import OutputDirectory
from ctx_tf.utils.output_files import COCO_FILE, METRICS_FILE, get_manifest_name

type Metrics = dict[str, Any]

REPORT_FILE = "report.html"
RESULT_FILES = (METRICS_FILE, COCO_FILE, REPORT_FILE)

_MODE = "eval"
_REQUIRED_KEYS = {"AP", "per_class", "split", "checkpoint", "step"}
_MAX_METRICS_BYTES = 2**28


def build_provenance(
    data: Mapping[str, Any],
    settings: Mapping[str, Any],
    checkpoint: str,
    step: int | None,
    weights_digest: str | None,
) -> Metrics:
    """Returns the keys of metrics.json that say what was evaluated, as JSON reads them back."""
    provenance = {
        "split": data["split"],
        "checkpoint": checkpoint,
        "step": step,
        "precision": settings["task.serving_dtype"],
        "weights": weights_digest,
        "data": data,
        "settings": settings,
    }
    return json.loads(json.dumps(provenance))


def have_same_conditions(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two results are of the same images, labels and settings. Older ones record none."""
    return (
        "data" in first
        and "data" in second
        and first["data"]["digest"] == second["data"]["digest"]
        and first["settings"] == second["settings"]
    )


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The outputs of a detector on `data`, and the content of metrics.json."""

    data: EvaluationData
    scored_split: ScoredSplit
    metrics: Metrics

    @classmethod
    def compute(cls, data: EvaluationData, split: ScoredSplit, provenance: Metrics) -> Evaluation:
        split = _make_image_ids_unique(split, data)
        limit = {"detection_limit": _check_detection_limit(split)}
        return cls(data, split, compute_metrics(split) | limit | provenance)

    @property
    def dataset(self) -> Dataset:
        return self.data.dataset

    @property
    def image_indices(self) -> list[int]:
        """The position in `read_split` of each image of `scored_split`."""
        return self.data.image_indices

    @property
    def is_training_image(self) -> np.ndarray:
        return self.data.is_training_image[self.image_indices]


def _make_image_ids_unique(split: ScoredSplit, data: EvaluationData) -> ScoredSplit:
    """Where stored splits share an image id, every id becomes "<split>/<id>"."""
    records = split.ground_truth
    if len({record.image_id for record in records}) == len(records):
        return split
    names = data.dataset.resolve_split(data.split)
    split_names = np.repeat(names, [data.dataset.splits[name].pictures for name in names])
    ground_truth = [
        dataclasses.replace(x, image_id=f"{split_names[x.source_id]}/{x.image_id}") for x in records
    ]
    return dataclasses.replace(split, ground_truth=ground_truth)


def _check_detection_limit(split: ScoredSplit) -> dict[str, Any] | None:
    """Logs and describes the images that have more objects than the detector can return."""
    counts = [int((~get_ignore_mask(record)).sum()) for record in split.ground_truth]
    if not (image_count := sum(count > split.max_detections for count in counts)):
        return None
    override = f"{MAX_DETECTIONS_KEY}={max(counts)}"
    logger.warning(
        f"{image_count:,} of {len(counts):,} images have more objects (up to {max(counts):,}) than "
        f"the limit of {split.max_detections:,} detections, which caps recall. Raise it with "
        f"--params_override={override} when you evaluate, export or predict from the model "
        "directory."
    )
    return {
        "images_over_limit": image_count,
        "max_objects": max(counts),
        "params_override": override,
    }


class ResultsDirectory:
    """A directory with the files of at most one evaluation, beside any files of the user's."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read_metrics(self) -> Metrics | None:
        """Returns None unless the directory has a metrics.json of ctx-tf."""
        path = self.path / METRICS_FILE
        if not path.is_file() or path.stat().st_size > _MAX_METRICS_BYTES:
            return None
        try:
            metrics = json.loads(path.read_bytes())
        except RecursionError, ValueError:
            return None
        return metrics if isinstance(metrics, dict) and metrics.keys() >= _REQUIRED_KEYS else None

    def check_writable(self) -> None:
        self._open_output().check_replaceable(RESULT_FILES)

    def get_subdirectory(self, provenance: Mapping[str, Any]) -> ResultsDirectory:
        """Returns evaluations/<data>-<split>-step<step>-<digest>, distinct for each evaluation."""
        data = provenance.get("data", {})
        identity = [data.get("digest"), *map(provenance.get, ("settings", "weights", "checkpoint"))]
        parts = [
            Path(data.get("path", "")).name[:40],
            provenance["split"],
            f"step{provenance['step']}" if provenance["step"] else "",
            hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8],
        ]
        name = re.sub(r"[^\w-]", "_", "-".join(filter(None, parts)))
        return ResultsDirectory(self.path / EVALUATIONS_DIRECTORY / name)

    def archive(self) -> None:
        """Moves the results, if there are any, to their subdirectory."""
        output, metrics = self._open_output(), self.read_metrics()
        names = [name for name in RESULT_FILES if self._is_own_file(output, name)]
        if metrics is None or METRICS_FILE not in names:
            return
        target = self.get_subdirectory(metrics)
        with target._open_output().replace_files() as stage:
            for name in names:
                shutil.copyfile(self.path / name, stage / name)
        with output.replace_files():
            logger.info(f"Moved the earlier results to {target.path}.")

    def write(
        self,
        evaluation: Evaluation,
        model_name: str,
        curves: Mapping[str, Sequence[tuple[int, float]]],
        traces: Mapping[int, ContextTrace],
        plan: Sequence[tuple[str, str, str]] = (),
    ) -> None:
        """Replaces the results, all at once, and logs the metrics."""
        from ctx_tf.evaluation.report.writer import write_report  # Matplotlib is slow to import.

        metrics, split = evaluation.metrics, evaluation.scored_split
        at_step = f" at step {metrics['step']:,}" if metrics["step"] else ""
        print_metrics(metrics)
        with self._open_output().replace_files() as stage:
            write_json(stage / METRICS_FILE, metrics)
            write_coco_results(stage / COCO_FILE, split, evaluation.dataset.category_ids)
            write_report(
                stage / REPORT_FILE,
                title=f"{model_name}: {metrics['split']}{at_step}",
                split=split,
                metrics=metrics,
                load_images=lambda indices: _load_images(evaluation.data, indices),
                curves=curves,
                traces=traces,
                plan=plan,
            )
        logger.info(f"Wrote {self.path / METRICS_FILE} and {self.path / REPORT_FILE}.")

    def _is_own_file(self, output: OutputDirectory, name: str) -> bool:
        with contextlib.suppress(UserError):
            output.check_replaceable([name])
            return (self.path / name).is_file()
        return False

    def _open_output(self) -> OutputDirectory:
        """Results without a manifest (older, or copied without it) are recognized by content."""
        owned_names = []
        if not any(self.path.glob(get_manifest_name(_MODE))) and (metrics := self.read_metrics()):
            owned_names = [METRICS_FILE, COCO_FILE]
            report, title_end = self.path / REPORT_FILE, f" at step {metrics['step'] or 0:,}</h1>"
            if report.is_file() and title_end.encode() in report.read_bytes():
                owned_names.append(REPORT_FILE)
        return OutputDirectory(self.path, _MODE, owned_names)


def open_output_directory(output: Path | None, model_path: Path) -> ResultsDirectory | None:
    """Checks `--output`. Returns None if it is absent or is `model_path`, the default."""
    if output is None or output.resolve() == model_path.resolve():
        return None
    if is_model_directory(output) and any(output.glob("ckpt-*.index")):
        raise UserError(f"--output={output} is the directory of another model. Choose another.")
    results = ResultsDirectory(output)
    results.check_writable()
    return results


def _load_images(data: EvaluationData, indices: Sequence[int]) -> dict[int, Image.Image]:
    selected = set(indices)
    return {
        index: Image.open(io.BytesIO(record.encoded))
        for index, record in enumerate(data.read_images())
        if index in selected
    }
