"""The detections of one image, as NumPy arrays.

Boxes are ymin, xmin, ymax, xmax in pixels of the upright image. Labels start at 1.
"""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Detections:
    """Detections in order of descending score."""

    boxes: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]
    masks: np.ndarray | None = None  # [N, m, m], probabilities within each box


@dataclasses.dataclass(frozen=True)
class ContextTrace:
    """The effect of second-stage refinement on one image."""

    before: Detections
    after: Detections
    region_box: np.ndarray  # [4], the top-scoring region before refinement
    neighbor_boxes: np.ndarray  # [M, 4], that region included
    neighbor_weights: np.ndarray  # [M], summing to 1
