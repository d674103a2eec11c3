"""Small descriptors of object crops and whole images, whose mirrored forms need no pixels."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from ctx_tf.data.records import Record
from ctx_tf.images import decoding
from ctx_tf.utils.errors import UserError

VERTICAL, HORIZONTAL = 0, 1  # The axis that a flip reverses.

_CROP_SIDE, _CELL_COUNT = 32, 6
_CROP_MARGIN = 0.1  # Of a box's side, so that the crop includes the object's outline.
_MIN_OBJECT_SIDE = 4
_MAX_CROPS, _MAX_CROPS_PER_IMAGE_AND_CLASS = 1500, 3
_MIN_CLASS_QUOTA, _MAX_CLASS_QUOTA = 12, 200
# Decoding stops at this many stored pixels, once it has `_MIN_IMAGES`.
_MAX_PIXELS, _MIN_IMAGES = 2**28, 16
# A flip reverses the sign of the channels that hold a sine. See `describe_gradients`.
_FLIP_SIGNS = np.array([1, 1, -1, 1, -1], np.float32)


class Appearance(NamedTuple):
    gradients: np.ndarray  # [K, 6, 6, 5], from `describe_gradients`
    colors: np.ndarray  # [K, 4, 4, 3], the mean of each cell

    @classmethod
    def from_crops(cls, crops: np.ndarray) -> Appearance:
        """`crops` is uint8 [K, 32, 32, 3]."""
        cells = crops.reshape(len(crops), 4, _CROP_SIDE // 4, 4, _CROP_SIDE // 4, 3)
        return cls(describe_gradients(crops), cells.mean(axis=(2, 4)))

    def flip(self, axis: int) -> Appearance:
        """Returns the appearance that the crops have after a flip of `axis`."""
        gradients, colors = (np.flip(x, axis + 1) for x in self)
        return Appearance(gradients * _FLIP_SIGNS, colors)


@dataclasses.dataclass(frozen=True)
class Descriptors:
    """K objects from N images."""

    images: Appearance  # of N crops
    objects: Appearance  # of K crops
    boxes: np.ndarray  # [K, 4]: ymin, xmin, ymax, xmax as fractions of the image
    labels: np.ndarray  # [K]
    image_indices: np.ndarray  # [K], into N


def describe_records(records: Iterable[Record], class_count: int) -> Descriptors | None:
    """Describes a bounded number of objects of each class. Returns None if there are none."""
    quota = min(max(_MAX_CROPS // class_count, _MIN_CLASS_QUOTA), _MAX_CLASS_QUOTA)
    class_counts: collections.Counter[int] = collections.Counter()
    thumbnails: list[np.ndarray] = []
    crops, boxes, labels, image_indices = [], [], [], []
    generator, pixel_count = np.random.default_rng(0), 0
    for record in records:
        if not (indices := _select_objects(record, class_counts, quota, generator)):
            continue
        fractions = record.boxes[indices] / np.tile([record.height, record.width], 2)
        thumbnail, *object_crops = _crop_image(record, np.vstack([[0, 0, 1, 1], fractions]))
        crops += object_crops
        boxes += list(fractions)
        labels += list(record.labels[indices])
        image_indices += [len(thumbnails)] * len(indices)
        thumbnails.append(thumbnail)
        pixel_count += record.height * record.width
        if len(crops) >= _MAX_CROPS or (
            pixel_count >= _MAX_PIXELS and len(thumbnails) >= _MIN_IMAGES
        ):
            break
    if not crops:
        return None
    return Descriptors(
        images=Appearance.from_crops(np.stack(thumbnails)),
        objects=Appearance.from_crops(np.stack(crops)),
        boxes=np.array(boxes),
        labels=np.array(labels),
        image_indices=np.array(image_indices),
    )


def describe_gradients(crops: np.ndarray) -> np.ndarray:
    """Maps uint8 [K, 32, 32, 3] to float32 [K, 6, 6, 5], of unit length.

    A cell holds the first Fourier coefficients of its histogram of gradient orientations: the
    magnitude, and its products with the cosine and sine of twice and four times the angle. They
    are the same for a dark object on a light background and for the reverse.
    """
    dy, dx = np.gradient(crops.astype(np.float32), axis=(1, 2))
    doubled = ((dx + 1j * dy) ** 2).sum(axis=-1)
    energy = np.abs(doubled)
    unit = doubled / np.maximum(energy, 1e-6)
    harmonics = [np.ones_like(energy), unit.real, unit.imag, (unit**2).real, (unit**2).imag]
    maps = np.stack(harmonics, axis=1) * np.sqrt(energy)[:, None]
    # Overlapping triangular windows make the descriptor tolerate small shifts.
    positions = (np.arange(_CROP_SIDE) + 0.5) * _CELL_COUNT / _CROP_SIDE - 0.5
    windows = np.maximum(1 - np.abs(positions - np.arange(_CELL_COUNT)[:, None]), 0)
    windows = (windows / windows.sum(axis=1, keepdims=True)).astype(np.float32)
    cells = np.moveaxis(windows @ maps @ windows.T, 1, -1)
    cells[..., 0] -= cells[..., 0].mean(axis=(1, 2), keepdims=True)
    return cells / np.maximum(np.sqrt((cells**2).sum(axis=(1, 2, 3), keepdims=True)), 1e-6)


def _select_objects(
    record: Record,
    class_counts: collections.Counter[int],
    quota: int,
    generator: np.random.Generator,
) -> list[int]:
    """Returns the indices of a few objects of each class below `quota`, and counts them."""
    sides = (record.boxes[:, 2:] - record.boxes[:, :2]).min(axis=1)
    candidates = generator.permutation(np.flatnonzero((sides >= _MIN_OBJECT_SIDE) & ~record.crowd))
    indices: list[int] = []
    for label in np.unique(record.labels[candidates]).tolist():
        count = min(quota - class_counts[label], _MAX_CROPS_PER_IMAGE_AND_CLASS)
        selected = candidates[record.labels[candidates] == label][:count].tolist()
        class_counts[label] += len(selected)
        indices += selected
    return indices


def _crop_image(record: Record, boxes: np.ndarray) -> list[np.ndarray]:
    """Returns uint8 [32, 32, 3] around each of `boxes` [K, 4], which are fractions of the image."""
    sides = boxes[:, 2:] - boxes[:, :2]
    margins = _CROP_MARGIN * np.hstack([-sides, sides])
    try:
        with decoding.translate_decoder_errors():
            image = decoding.open_image(record.encoded)
            # A JPEG is decoded at the lowest scale that still fills the smallest crop.
            height, width = (math.ceil(_CROP_SIDE / side) for side in sides.min(axis=0))
            image.draft("RGB", (width, height))
            rgb = decoding.convert_to_upright_rgb(image)
    except decoding.CorruptImageError as error:
        raise UserError(
            f"The stored image {record.file_name} is corrupt: {error}. Convert again."
        ) from error
    corners = np.clip(boxes + margins, 0, 1)[:, [1, 0, 3, 2]] * np.tile(rgb.size, 2)
    size, method = (_CROP_SIDE, _CROP_SIDE), Image.Resampling.BILINEAR
    return [np.asarray(rgb.resize(size, method, tuple(box), reducing_gap=3)) for box in corners]
