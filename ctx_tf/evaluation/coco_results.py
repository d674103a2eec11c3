"""Detections in the COCO results format."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctx_tf.evaluation.scored_split import ScoredSplit
from ctx_tf.structures.boxes import to_xywh
from ctx_tf.structures.detections import Detections
from ctx_tf.structures.masks import masks_to_rles
from ctx_tf.utils.files import write_atomically


def build_result_entries(
    detections: Detections,
    height: int,
    width: int,
    classes: Sequence[str],
    category_ids: Sequence[int | str],
) -> list[dict[str, Any]]:
    """Returns one JSON entry per detection, unrounded so that it reproduces the metrics."""
    entries = [
        {
            "category_name": classes[label - 1],
            "category_id": category_ids[label - 1],
            "bbox": box,
            "score": score,
        }
        for label, box, score in zip(
            detections.labels.tolist(),
            to_xywh(detections.boxes).tolist(),
            detections.scores.tolist(),
            strict=True,
        )
    ]
    if detections.masks is not None:
        for entry, rle in zip(entries, masks_to_rles(detections, height, width), strict=True):
            entry["segmentation"] = rle
    return entries


def write_coco_results(path: Path, split: ScoredSplit, category_ids: Sequence[int | str]) -> None:
    """Writes the detections with the source's own ids, one image at a time."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.write("[")
        separator = "\n"
        for record, detections in zip(split.ground_truth, split.detections, strict=True):
            size = record.height, record.width
            for entry in build_result_entries(detections, *size, split.classes, category_ids):
                file.write(separator + json.dumps({"image_id": record.image_id, **entry}))
                separator = ",\n"
        file.write("\n]\n")
