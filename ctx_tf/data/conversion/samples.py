"""The output of every reader: images with their objects, in the coordinates of the source."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ctx_tf.structures.mask_codec import Rle

type Box = tuple[float, float, float, float]  # xmin, ymin, xmax, ymax; pixel i spans i to i + 1
type ClassTable = dict[int | str, str]  # category id in the source -> class name


@dataclasses.dataclass(slots=True)
class Instance:
    name: str  # the class name
    box: Box
    polygons: tuple[np.ndarray, ...] = ()  # each [points, 2] as x, y, in the units of the box
    rle: Rle | None = None
    area: float | None = None
    crowd: bool = False
    difficult: bool = False


@dataclasses.dataclass(slots=True, eq=False)
class Sample:
    annotation: Path  # the annotation file; equal to `image` if there is none
    image: Path  # a virtual path if the image is embedded and has no file
    instances: list[Instance]
    split: str | None
    image_id: int | str
    stated_size: tuple[float, float] | None = None  # width, height
    normalized: bool = False  # coordinates are in [0, 1]
    ignores_exif: bool = False  # coordinates refer to the pixels before EXIF orientation
    embedded: Callable[[], bytes] | None = None  # reads an image stored in the annotation file


@dataclasses.dataclass
class Labels:
    """The result of one reader. Each class table is paired with its split, or with None."""

    samples: list[Sample] = dataclasses.field(default_factory=list)
    tables: list[tuple[str | None, ClassTable]] = dataclasses.field(default_factory=list)


def compute_enclosing_box(polygons: tuple[np.ndarray, ...]) -> Box:
    """Returns the smallest axis-aligned box around `polygons`, each [points, 2] as x, y."""
    points = np.concatenate(polygons)
    (xmin, ymin), (xmax, ymax) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    return xmin, ymin, xmax, ymax


def rotate_points(points: np.ndarray, degrees: float, pivot: Sequence[float]) -> np.ndarray:
    """Rotates `points`, [N, 2] as x, y in pixels, clockwise on screen about `pivot`."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (points - pivot) @ [[cos, sin], [-sin, cos]] + pivot


def enclose_rotated_box(box: Box, degrees: float, pivot: Sequence[float] | None = None) -> Box:
    """Returns the smallest axis-aligned box around `box` after `rotate_points`.

    `pivot` defaults to the center of `box`.
    """
    if not degrees:
        return box
    xmin, ymin, xmax, ymax = box
    corners = np.array([(xmin, ymin), (xmax, ymin), (xmax, ymax), (xmin, ymax)])
    center = ((xmin + xmax) / 2, (ymin + ymax) / 2)
    return compute_enclosing_box((rotate_points(corners, degrees, pivot or center),))


def convert_center_to_corners(x: float, y: float, width: float, height: float) -> Box:
    """Returns the box of size `width`, `height` that is centered on `x`, `y`."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def compute_box_iou(first: Box, second: Box) -> float:
    """Returns 0 if either box has no area or has its corners swapped."""
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    if width <= 0 or height <= 0:
        return 0
    area_sum = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return width * height / max(area_sum - width * height, math.ulp(0))
