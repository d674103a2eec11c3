"""Inputs and weights that the tests and the recording tool both generate, so neither is stored."""

import math
from collections.abc import Mapping, Sequence

import numpy as np


def generate_images() -> np.ndarray:
    return np.random.RandomState(0).randn(2, 64, 96, 3).astype(np.float32)


def generate_roi_maps(channels: int) -> np.ndarray:
    return np.random.RandomState(1).rand(2, 7, 7, channels).astype(np.float32)


def generate_state_dict(shapes: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray]:
    """Weights under which every tensor matters and a deep network's output stays moderate."""
    random = np.random.RandomState(2)
    tensors = {}
    for name, shape in shapes.items():
        values = random.random_sample(tuple(shape))
        if len(shape) > 1:
            values = (2 * values - 1) * math.sqrt(6 / math.prod(shape[1:]))
        elif name.endswith(("bias", "running_mean")):
            values = (values - 0.5) / 5
        elif name.endswith("running_var"):
            values = values + 0.5
        else:
            values = values / 2 + 0.3
        tensors[name] = np.asarray(values, np.float32)
    return tensors


def select_channels(maps: np.ndarray) -> np.ndarray:
    """Four channels of [B, H, W, C], each of which depends on all channels of earlier layers."""
    return maps[..., :: maps.shape[-1] // 4]
