"""Every metric of an evaluation, as JSON values."""

from typing import Any

from ctx_tf.evaluation import coco
from ctx_tf.evaluation.curves import sweep_thresholds
from ctx_tf.evaluation.matching import ClassifiedMatches, classify_matches, match_split
from ctx_tf.evaluation.proposal_recall import compute_proposal_recall
from ctx_tf.evaluation.scored_split import ScoredSplit
from ctx_tf.evaluation.voc import compute_voc_ap

_VOC_IOU_THRESHOLDS = (0.5, 0.7, 0.8)


def compute_box_ap(split: ScoredSplit) -> dict[str, float]:
    """Returns only AP, AP50 and AP75 of the boxes, equal to those of `compute_metrics`."""
    return coco.summarize_ap(coco.match_boxes(split, ap_only=True))


def compute_metrics(split: ScoredSplit) -> dict[str, Any]:
    """Returns the metrics of metrics.json, which docs/scoring.md describes."""
    box_metrics = coco.compute_box_metrics(split)
    per_class = box_metrics.pop("per_class")
    mask_metrics = coco.compute_mask_metrics(split)
    matches = match_split(split)
    object_counts = split.count_objects()
    return {
        **box_metrics,
        "max_detections": int(split.max_detections),
        "pictures": len(split.ground_truth),
        "objects": int(object_counts.sum()),
        "best_f1": _find_best_f1(classify_matches(matches), int(object_counts.sum())),
        "per_class": per_class,
        **({"mask": mask_metrics} if mask_metrics else {}),
        "voc": {
            str(iou): compute_voc_ap(classify_matches(matches, iou), split.classes, object_counts)
            for iou in _VOC_IOU_THRESHOLDS
        },
        "proposal_recall": compute_proposal_recall(split),
    }


def _find_best_f1(classified: ClassifiedMatches, object_count: int) -> dict[str, float] | None:
    if not classified.is_true_positive.any():
        return None
    sweep = sweep_thresholds(classified, object_count)
    index = sweep.f1.argmax()
    # Every threshold down to the next lower score has this F1. The middle suits new images best.
    kept, dropped = [*sweep.threshold[index : index + 2].tolist(), 0.0][:2]
    return {
        "threshold": (kept + dropped) / 2,
        "precision": float(sweep.precision[index]),
        "recall": float(sweep.recall[index]),
        "f1": float(sweep.f1[index]),
    }
