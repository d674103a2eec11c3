"""The training images that verify an export and calibrate its quantization."""

import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from ctx_tf.data.dataset import ALL_SPLITS, Dataset
from ctx_tf.data.records import read_split
from ctx_tf.images.loading import load_upright_rgb

_CROP_SIDE_IN_TILES = 1.75


def read_sample_images(
    dataset: Dataset, max_count: int, input_size: Sequence[int], tile_scale: float
) -> list[np.ndarray]:
    """Returns evenly spaced images, uint8 [h, w, 3], at a size that is quick to run.

    They are shrunk to at most twice the input size, or with tiling cropped around an object.
    """
    split = "train" if "train" in dataset.splits else ALL_SPLITS
    stride = max(dataset.get_split_info(split).pictures // max_count, 1)
    records = itertools.islice(
        read_split(dataset, split, masks=False), 0, stride * max_count, stride
    )
    images = []
    for record in records:
        image = load_upright_rgb(record.encoded, record.file_name)
        if tile_scale:
            corner = record.boxes[0, :2] if len(record.boxes) else (0, 0)
            images.append(crop_to_few_tiles(np.asarray(image), input_size, tile_scale, corner))
        else:
            image.thumbnail((2 * max(input_size),) * 2)
            images.append(np.asarray(image))
    return images


def crop_to_few_tiles(
    pixels: np.ndarray, input_size: Sequence[int], tile_scale: float, center: npt.ArrayLike = (0, 0)
) -> np.ndarray:
    """Returns about four tiles of `pixels` [h, w, 3] around `center` (y, x)."""
    side = round(_CROP_SIDE_IN_TILES * min(input_size[:2]) / tile_scale)
    max_start = np.maximum(np.subtract(pixels.shape[:2], side), 0)
    top, left = np.clip(np.subtract(center, side / 2), 0, max_start).astype(int)
    return pixels[top : top + side, left : left + side].copy()
