"""Calibrates a random classifier to detect a realistic number of objects.

The cost of NMS, refinement and masks depends on that number. Without calibration, either no region
or every region passes the score threshold.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

_LOGIT_STD = 3.0


def compute_calibration(
    image_logits: Sequence[np.ndarray], threshold: float, region_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `scale` and `shift`, both [K + 1], for each image's class logits [R, K + 1].

    With `scale * logits + shift`, a mean of `region_count` regions per image score above
    `threshold`, or all regions if there are fewer.
    """
    logits = np.concatenate(image_logits).astype(np.float64)
    scale = _LOGIT_STD / logits.std(axis=0)
    scale[0] = 0  # Where a random background logit is low, many classes would pass at once.
    shift = -scale * logits.mean(axis=0)
    weights = np.exp(scale * logits + shift)
    # The factor on each region's background weight that puts its best class at the threshold.
    factors = (weights[:, 1:].max(axis=1) / threshold - weights[:, 1:].sum(axis=1)) / weights[:, 0]
    shift[0] += np.log(np.sort(factors)[-region_count * len(image_logits) :][0])
    return scale.astype(np.float32), shift.astype(np.float32)


def calibrate_dense_layer(
    layer: Any, image_logits: Sequence[np.ndarray], threshold: float, region_count: int
) -> None:
    """Calibrates the Keras layer that computed `image_logits`."""
    scale, shift = compute_calibration(image_logits, threshold, region_count)
    kernel, bias = layer.get_weights()
    layer.set_weights([scale * kernel, scale * bias + shift])
