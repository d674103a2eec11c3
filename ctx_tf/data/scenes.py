"""The demo's data: seeded scenes of colored shapes, written as a COCO dataset with polygons."""

import colorsys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ctx_tf.utils.files import write_atomically, write_json

_SIZES = [(192, 128), (128, 192), (160, 160)]  # width, height
_MAX_OBJECTS = 5
_BOX_SIDE_RANGE = (28, 64)  # Pixels.


def _create_ring(point_count: int, inner_radius: float = 1.0) -> np.ndarray:
    """Returns [point_count, 2] around a circle, every second point at `inner_radius`."""
    angles = np.linspace(0, 2 * np.pi, point_count, endpoint=False)
    radii = np.where(np.arange(point_count) % 2, inner_radius, 1.0)
    return np.stack([np.sin(angles), -np.cos(angles)], axis=1) * radii[:, None]


# Each class has an outline and a hue.
_SHAPES = {
    "disc": (_create_ring(24), 0.0),
    "square": (np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]]), 0.6),
    "triangle": (_create_ring(3), 0.33),
    "star": (_create_ring(10, inner_radius=0.55), 0.14),
}


def write_scenes(directory: Path, counts: dict[str, int], seed: int = 0) -> None:
    """Writes `counts[split]` scenes for each split into `directory`, which must be new or empty."""
    categories = [{"id": label, "name": name} for label, name in enumerate(_SHAPES, start=1)]
    with write_atomically(directory) as stage:
        for split, count in counts.items():
            (stage / split).mkdir(parents=True)
            images: list[dict[str, Any]] = []
            annotations: list[dict[str, Any]] = []
            for image_id in range(1, count + 1):
                image, objects = _generate_scene(
                    np.random.default_rng([seed, image_id, *split.encode()])
                )
                name = f"{split}_{image_id:05d}.jpg"
                image.save(stage / split / name, quality=92)
                size = {"width": image.width, "height": image.height}
                images.append({"id": image_id, "file_name": name, **size})
                for entry in objects:
                    annotations.append({"id": len(annotations) + 1, "image_id": image_id, **entry})
            document = {"images": images, "annotations": annotations, "categories": categories}
            write_json(stage / "annotations" / f"instances_{split}.json", document)


def _generate_scene(random: np.random.Generator) -> tuple[Image.Image, list[dict[str, Any]]]:
    size = _SIZES[random.integers(len(_SIZES))]
    image = _generate_background(random, size)
    objects: list[dict[str, Any]] = []
    object_count = random.integers(1, _MAX_OBJECTS + 1)
    for _ in range(10 * object_count):
        sides = np.maximum(
            random.uniform(*_BOX_SIDE_RANGE) * random.uniform(0.8, 1, 2), _BOX_SIDE_RANGE[0]
        ).round()
        corner = random.uniform(0, size - sides).round()
        if any(_overlaps_box(corner, sides, entry["bbox"]) for entry in objects):
            continue
        label = int(random.integers(len(_SHAPES)))
        outline, hue = list(_SHAPES.values())[label]
        points = (corner + sides * (outline - outline.min(0)) / np.ptp(outline, axis=0)).round(1)
        hsv = (hue + random.uniform(-0.03, 0.03)) % 1, *random.uniform(0.75, 1, 2)
        color = tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(*hsv))
        # Pillow fills both edges of a polygon, so it is drawn through the pixels' centers.
        centers = corner + (points - corner) * (sides - 1) / sides
        ImageDraw.Draw(image).polygon(centers.round().ravel().tolist(), fill=color)
        x, y = points.T
        objects.append(
            {
                "category_id": label + 1,
                "bbox": [*corner.tolist(), *sides.tolist()],
                "segmentation": [points.ravel().tolist()],
                "area": round(float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2, 1),
                "iscrowd": 0,
            }
        )
        if len(objects) == object_count:
            break
    return image, objects


def _generate_background(random: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """Returns smooth, desaturated random colors with noise."""
    cell_count = random.integers(2, 7)
    colors = random.uniform(50, 190) + random.normal(0, 18, (cell_count, cell_count, 1))
    colors = colors + random.normal(0, 9, (cell_count, cell_count, 3))
    smooth = Image.fromarray(colors.clip(8, 247).astype(np.uint8)).resize(size)
    noise = random.integers(-6, 7, (size[1], size[0], 1))
    return Image.fromarray((np.asarray(smooth) + noise).clip(0, 255).astype(np.uint8))


def _overlaps_box(corner: np.ndarray, sides: np.ndarray, bbox: list[float]) -> bool:
    other_corner, other_sides = np.reshape(bbox, (2, 2))
    return bool(np.all((corner < other_corner + other_sides) & (other_corner < corner + sides)))
