"""The recall of the first stage's proposals."""

import numpy as np

from ctx_tf.evaluation.scored_split import ScoredSplit, get_ignore_mask
from ctx_tf.structures.boxes import pairwise_iou

_PROPOSAL_COUNTS = (10, 20, 50, 100, 300, 1000)
_IOU_THRESHOLDS = np.arange(50, 100, 5) / 100


def compute_proposal_recall(split: ScoredSplit) -> dict[str, dict[str, float]]:
    """Returns the recall of the top n proposals of each image, by n and then by IoU threshold."""
    max_count = max(map(len, split.proposals), default=0)
    if not max_count:
        return {}
    counts = [*(count for count in _PROPOSAL_COUNTS if count < max_count), max_count]
    best_ious = []  # [counts, objects] for each image
    for record, proposals in zip(split.ground_truth, split.proposals, strict=True):
        iou = pairwise_iou(record.boxes[~get_ignore_mask(record)], proposals)
        best_ious.append(np.stack([iou[:, :count].max(axis=1, initial=0) for count in counts]))
    return {
        str(count): {f"{iou:g}": float((row >= iou).mean()) for iou in _IOU_THRESHOLDS}
        for count, row in zip(counts, np.concatenate(best_ious, axis=1), strict=True)
        if len(row)
    }
