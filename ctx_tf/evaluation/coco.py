"""The COCO metrics of boxes and masks, matched and accumulated by hotcoco."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import hotcoco
import numpy as np

from ctx_tf.data.records import Record
from ctx_tf.evaluation.matching import MATCH_IOU, match_image
from ctx_tf.evaluation.scored_split import ScoredSplit, count_labels, get_ignore_mask
from ctx_tf.structures.boxes import to_xywh
from ctx_tf.structures.detections import Detections
from ctx_tf.structures.masks import masks_to_rles

type Entry = dict[str, Any]

_COCO_MAX_DETECTIONS = 100
_MASK_BATCH_SIZE = 64  # In images. It bounds the memory of the encoded masks.
_IOU_SLICES = {"AP": slice(None), "AP50": slice(0, 1), "AP75": slice(5, 6)}  # Of 0.5, 0.55, ...
_AREA_INDICES = {"s": 1, "m": 2, "l": 3}  # Index 0 is every area.


class _Image(NamedTuple):
    id: int
    record: Record
    detections: Detections


def match_boxes(split: ScoredSplit, *, ap_only: bool = False) -> hotcoco.COCOeval:
    """`ap_only` skips the area ranges and the lower detection limits, which AP does not need.

    Image ids count from 1 along `split.argsort_images()`.
    """
    params = _build_params(split, "bbox")
    if ap_only:
        params.max_dets = params.max_dets[-1:]
        params.area_rng = params.area_rng[:1]
        params.area_rng_lbl = params.area_rng_lbl[:1]
    images = _assign_image_ids(split)
    image_entries, annotations = _build_ground_truth(images, _build_box_annotations)
    ground_truth = hotcoco.COCO(
        {
            "images": image_entries,
            "annotations": annotations,
            "categories": _build_categories(split),
        }
    )
    rows = [
        np.column_stack([np.full(len(x.scores), image_id), to_xywh(x.boxes), x.scores, x.labels])
        for image_id, _, x in images
    ]
    results = ground_truth.load_res(np.vstack([np.zeros((0, 7)), *rows]))
    evaluator = hotcoco.COCOeval(ground_truth, results, "bbox")
    params.img_ids, params.cat_ids = evaluator.params.img_ids, evaluator.params.cat_ids
    evaluator.params = params
    evaluator.evaluate()
    return evaluator


def compute_box_metrics(split: ScoredSplit) -> dict[str, Any]:
    """Returns the twelve COCO metrics and `per_class`."""
    return _summarize_metrics(match_boxes(split), split.classes, split.count_objects())


def compute_mask_metrics(split: ScoredSplit) -> dict[str, Any] | None:
    """As `compute_box_metrics`, over the objects with masks. None if either side has no masks."""
    labels = [x.labels[_has_mask(x) & ~get_ignore_mask(x)] for x in split.ground_truth]
    object_counts = count_labels(labels, len(split.classes))
    if not object_counts.any() or any(x.masks is None for x in split.detections):
        return None
    # An image whose objects all lack masks could add false positives but no true positive.
    images = [
        image
        for image in _assign_image_ids(split)
        if not len(image.record.labels) or _has_mask(image.record).any()
    ]
    params = _build_params(split, "segm")
    evaluator = hotcoco.StreamingEval(_build_categories(split), "segm", params=params)
    for batch in itertools.batched(images, _MASK_BATCH_SIZE, strict=False):
        results = [entry for image in batch for entry in _build_mask_results(*image)]
        evaluator.update(*_build_ground_truth(batch, _build_mask_annotations), results)
    return _summarize_metrics(evaluator.finalize(), split.classes, object_counts)


def summarize_ap(evaluator: hotcoco.COCOeval) -> dict[str, float]:
    """Returns AP, AP50 and AP75."""
    return _average_over_classes(_accumulate_tables(evaluator)[0])


def _build_params(split: ScoredSplit, iou_type: str) -> hotcoco.Params:
    params = hotcoco.Params(iou_type)
    params.max_dets = [1, 10, max(split.max_detections, _COCO_MAX_DETECTIONS)]
    return params


def _build_categories(split: ScoredSplit) -> list[Entry]:
    return [{"id": label, "name": name} for label, name in enumerate(split.classes, 1)]


def _assign_image_ids(split: ScoredSplit) -> list[_Image]:
    return [
        _Image(image_id, split.ground_truth[index], split.detections[index])
        for image_id, index in enumerate(split.argsort_images(), 1)
    ]


def _build_ground_truth(
    images: Sequence[_Image], build_annotations: Callable[[int, Record], list[Entry]]
) -> tuple[list[Entry], list[Entry]]:
    """Returns COCO's `images` and `annotations`."""
    entries = [{"id": x.id, "height": x.record.height, "width": x.record.width} for x in images]
    annotations = (entry for image in images for entry in build_annotations(image.id, image.record))
    return entries, [{"id": index, **entry} for index, entry in enumerate(annotations, 1)]


def _build_box_annotations(image_id: int, record: Record) -> list[Entry]:
    columns = (record.labels, to_xywh(record.boxes), record.areas, get_ignore_mask(record))
    return [
        {"image_id": image_id, "category_id": label, "bbox": box, "area": area, "iscrowd": crowd}
        for label, box, area, crowd in zip(*(column.tolist() for column in columns), strict=True)
    ]


def _has_mask(record: Record) -> np.ndarray:
    return np.array([mask is not None for mask in record.masks], bool)


def _build_mask_annotations(image_id: int, record: Record) -> list[Entry]:
    """An object without a mask becomes a crowd that fills its box."""
    entries = _build_box_annotations(image_id, record)
    for entry, mask in zip(entries, record.masks, strict=True):
        entry["segmentation"] = mask or hotcoco.mask.fr_bbox(
            entry["bbox"], record.height, record.width
        )
        entry["iscrowd"] |= mask is None
    return entries


def _build_mask_results(image_id: int, record: Record, detections: Detections) -> list[Entry]:
    """The entries have no box, so that a detection's area is that of its mask."""
    # A detection of an object without a mask is ignored, even if it extends past the object's box.
    matches = match_image(record, detections)
    lacks_mask = np.isin(matches["object"], np.flatnonzero(~_has_mask(record)))
    ignore_mask = lacks_mask & (matches["iou"] >= MATCH_IOU)
    rles = masks_to_rles(detections, record.height, record.width)
    return [
        {"image_id": image_id, "category_id": label, "score": score, "segmentation": rle}
        for label, score, rle, is_ignored in zip(
            detections.labels.tolist(), detections.scores.tolist(), rles, ignore_mask, strict=True
        )
        if not is_ignored
    ]


def _accumulate_tables(evaluator: hotcoco.COCOeval) -> tuple[np.ndarray, np.ndarray]:
    """Returns AP [IoU, class, area] and recall [IoU, class, area, limit]; -1 without objects."""
    evaluator.accumulate()
    tables = evaluator.eval
    assert tables is not None
    return tables["precision"][..., -1].mean(axis=1), tables["recall"]


def _average_valid(values: np.ndarray) -> float | None:
    valid = values[values >= 0]
    return float(valid.mean()) if valid.size else None


def _average_over_classes(ap: np.ndarray) -> dict[str, float]:
    return {name: _average_valid(ap[ious, :, 0]) or 0.0 for name, ious in _IOU_SLICES.items()}


def _summarize_metrics(
    evaluator: hotcoco.COCOeval, classes: Sequence[str], object_counts: np.ndarray
) -> dict[str, Any]:
    ap, recall = _accumulate_tables(evaluator)
    areas, limits = _AREA_INDICES.items(), enumerate(("AR1", "AR10", "AR"))
    return {
        **_average_over_classes(ap),
        **{f"AP{suffix}": _average_valid(ap[..., area]) for suffix, area in areas},
        **{name: _average_valid(recall[..., 0, limit]) for limit, name in limits},
        **{f"AR{suffix}": _average_valid(recall[..., area, -1]) for suffix, area in areas},
        "per_class": {
            class_name: {
                "objects": int(object_counts[index]),
                **{name: _average_valid(ap[ious, index, 0]) for name, ious in _IOU_SLICES.items()},
                "AR": _average_valid(recall[:, index, 0, -1]),
            }
            for index, class_name in enumerate(classes)
        },
    }
