"""Evaluation of an export. For an ONNX export, nothing here imports TensorFlow."""

import hashlib
import os
from pathlib import Path

import numpy as np

from ctx_tf.configs.names import INPUT_SIZE_KEY, MAX_DETECTIONS_KEY, TILE_SCALE_KEY
from ctx_tf.data.conversion.converter import prepare_dataset
from ctx_tf.data.dataset import Dataset
from ctx_tf.evaluation.accumulator import build_detections
from ctx_tf.evaluation.scored_split import ScoredSplit
from ctx_tf.runtime.workers import is_chief
from ctx_tf.serving.backends import Backend
from ctx_tf.serving.export.layout import find_version
from ctx_tf.serving.predictor import MAX_CONCURRENT_IMAGES
from ctx_tf.structures.class_mapping import build_label_map
from ctx_tf.training.evaluation_data import (
    EvaluationData,
    check_classes,
    select_default_split,
    select_split,
    use_temporary_conversion,
)
from ctx_tf.training.layout import EVALUATIONS_DIRECTORY
from ctx_tf.training.results import (
    RESULT_FILES,
    Evaluation,
    Metrics,
    ResultsDirectory,
    build_provenance,
    have_same_conditions,
    open_output_directory,
)
from ctx_tf.training.training_images import TrainingImages
from ctx_tf.utils.console import create_progress_bar, logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import DIGEST_LENGTH, hash_file
from ctx_tf.utils.parallel import map_in_threads

_CHECKPOINT_NAME = "export"


def evaluate_export(
    backend: Backend, path: Path, source: Path | None, split: str | None, output: Path | None
) -> Metrics:
    """Writes to `output`, or else beside the export at `path`, without replacing other results."""
    if source is None:
        raise UserError(f"{path} is an export, which names no dataset. Pass --data.")
    root = ResultsDirectory(path if path.is_dir() else path.parent)
    results = open_output_directory(output, root.path)
    if results is None and not os.access(root.path, os.W_OK):
        raise UserError(f"{root.path} is read-only. Pass --output.")
    metadata = backend.metadata
    if not metadata.training_digests:
        logger.warning(f"{path} does not record its training images, so none can be excluded.")
    training_images = TrainingImages.decode_digests(metadata.training_digests or "")
    with use_temporary_conversion() as conversion:
        dataset = prepare_dataset(source, conversion, metadata.pixel_format)
        if split is None:
            data = select_default_split(source, dataset, "val", training_images)
        else:
            data = select_split(source, dataset, split, training_images)
        check_classes(metadata.classes, data)
        provenance = _build_provenance(backend, data, _compute_export_digest(path))
        is_outdated = False
        if results is None:
            previous = root.read_metrics()
            is_outdated = previous is not None and _is_of_other_version(previous, provenance)
            is_replaceable = previous is None or have_same_conditions(previous, provenance)
            results = root if is_outdated or is_replaceable else root.get_subdirectory(provenance)
            results.check_writable()
        evaluation = Evaluation.compute(data, _detect_images(backend, data), provenance)
        if is_chief():
            if is_outdated:
                results.archive()
            results.write(evaluation, f"Export {path.resolve().name}", curves={}, traces={})
    return evaluation.metrics


def evaluate_backend(backend: Backend, dataset: Dataset, split: str) -> Metrics:
    """Returns the metrics on every image of `split`, and writes no file."""
    data = select_split(dataset.path, dataset, split, TrainingImages())
    provenance = _build_provenance(backend, data, None)
    return Evaluation.compute(data, _detect_images(backend, data), provenance).metrics


def _compute_export_digest(path: Path) -> str:
    """Identifies the version at `path` by its files, without the results that may be among them."""
    version = find_version(path)
    assert version is not None
    digest = hashlib.sha256()
    for file in sorted(version.rglob("*")):
        name = file.relative_to(version).parts[0]
        is_result = name in (*RESULT_FILES, EVALUATIONS_DIRECTORY) or name.startswith(".")
        if file.is_file() and not is_result:
            digest.update(hash_file(file).encode())
    return digest.hexdigest()[:DIGEST_LENGTH]


def _is_of_other_version(previous: Metrics, provenance: Metrics) -> bool:
    return (
        previous["checkpoint"] == _CHECKPOINT_NAME
        and previous.get("weights") != provenance["weights"]
    )


def _build_provenance(backend: Backend, data: EvaluationData, digest: str | None) -> Metrics:
    metadata = backend.metadata
    settings: Metrics = {
        INPUT_SIZE_KEY: metadata.input_size,
        MAX_DETECTIONS_KEY: metadata.max_detections,
        "task.serving_dtype": metadata.precision,
        "format": metadata.format,
    }
    if metadata.tile_scale:
        settings[TILE_SCALE_KEY] = metadata.tile_scale
    return build_provenance(data.describe(), settings, _CHECKPOINT_NAME, metadata.step, digest)


def _detect_images(backend: Backend, data: EvaluationData) -> ScoredSplit:
    """An export returns no proposals, so there is no proposal recall."""
    label_map = np.array(build_label_map(backend.metadata.classes, data.dataset.classes))
    outputs = map_in_threads(
        lambda record: backend.detect_encoded(record.encoded, record.file_name),
        data.read_images(),
        MAX_CONCURRENT_IMAGES,
        2 * MAX_CONCURRENT_IMAGES,
    )
    detections, max_detections = [], 0
    with create_progress_bar() as bar:
        title = f"Evaluating {data.split}"
        for row in bar.track(outputs, len(data.image_indices), description=title):
            unscaled = {**row, "scale": np.ones(2, np.float32)}
            detections.append(build_detections(unscaled, label_map))
            max_detections = len(row["detection_scores"])
    return ScoredSplit(
        ground_truth=data.read_ground_truth(masks=detections[0].masks is not None),
        detections=detections,
        proposals=[np.zeros((0, 4), np.float32)] * len(detections),
        classes=data.dataset.classes,
        max_detections=backend.metadata.max_detections or max_detections,
    )
