"""NumPy box geometry for evaluation, in float64 as in the reference evaluators."""

import numpy as np
from hotcoco import primitives


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Converts [N, 4] ymin, xmin, ymax, xmax to COCO's x, y, width, height."""
    xywh = boxes[:, [1, 0, 3, 2]].astype(np.float64)
    xywh[:, 2:] -= xywh[:, :2]
    return xywh


def pairwise_iou(
    boxes: np.ndarray, ground_truth: np.ndarray, crowd: np.ndarray | None = None
) -> np.ndarray:
    """Returns the IoU [N, M] of `boxes` [N, 4] with `ground_truth` [M, 4], both yxyx.

    Where `crowd` [M] is true, the intersection is divided by the box's area instead of the union.
    """
    if crowd is None:
        crowd = np.zeros(len(ground_truth), bool)
    iou = primitives.bbox_iou(to_xywh(boxes), to_xywh(ground_truth), crowd)
    return iou.reshape(len(boxes), len(ground_truth))
