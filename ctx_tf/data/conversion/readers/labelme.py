"""LabelMe JSON: one file for each image, which may be embedded in it."""

import base64
import collections
import functools
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ctx_tf.data.conversion.errors import InvalidInputError, raise_as_invalid_input
from ctx_tf.data.conversion.image_index import IMAGE_NOT_FOUND, ImageReference, get_file_name
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.context import ReaderContext, SidecarFile
from ctx_tf.data.conversion.readers.parsing import (
    get_field,
    get_optional_field,
    parse_class_name,
    parse_flag,
    parse_points,
    parse_stated_size,
    read_json,
)
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.readers.scores import find_score
from ctx_tf.data.conversion.readers.shapes import (
    create_ellipse_polygon,
    merge_instances,
    paste_mask_patch,
)
from ctx_tf.data.conversion.readers.split_lists import apply_split_lists
from ctx_tf.data.conversion.samples import Instance, Labels, Sample, compute_enclosing_box

_KEY_SETS = ({"shapes[]"}, {"shapes", "imagePath"}, {"imageData", "imageHeight"})
_IGNORED_LABELS = ("__ignore__", "_background_")
_REGION_TYPES = ("rectangle", "polygon", "circle", "mask", "oriented_rectangle", "rotation")
_ZERO_AREA_TYPES = ("point", "points", "line", "linestrip")

type Size = tuple[float, float] | None


@register_reader("labelme", display_name="LabelMe", suffixes=[".json"], priority=70)
def read_labelme(context: ReaderContext) -> Labels:
    source, log = context.source, context.log
    files: list[SidecarFile[tuple[Sample, str]]] = []
    for path, document in context.iterate_json_files(*_KEY_SETS, is_sidecar=True):
        has_image_key = "imagePath" in document or "imageData" in document
        if "shapes" not in document or not (has_image_key or context.index.has_image(path.stem)):
            continue
        with log.reading(path):
            stated_path = str(document.get("imagePath") or "")
            size = parse_stated_size(document.get("imageWidth"), document.get("imageHeight"))
            shapes = get_optional_field(document, "shapes", list)
            virtual_path = path.with_name(
                path.stem + (Path(get_file_name(stated_path)).suffix or ".jpg")
            )
            instances = _parse_shapes(path, shapes, size, log)
            sample = Sample(
                path, virtual_path, instances, source.split(path.parent), path.stem, size
            )
            # LabelMe displays the embedded image even if the image file exists.
            if get_optional_field(document, "imageData", str):
                sample.embedded = functools.partial(_read_embedded_image, path)
            scores = list(map(find_score, shapes))
            files.append(SidecarFile(path, (sample, stated_path), scores))

    entries = list(context.drop_detection_directories(files).values())
    references = [ImageReference(s.annotation, stated, is_sidecar=True) for s, stated in entries]
    images = context.index.resolve_references(references, log)
    samples = []
    for (sample, _), image in zip(entries, images, strict=True):
        if image:
            sample.image = image
            sample.split = sample.split or source.split(image.parent)
        if image or sample.embedded:
            samples.append(sample)
        else:
            log.omit(sample.annotation, IMAGE_NOT_FOUND)
    return Labels(apply_split_lists(samples, context))


def _read_embedded_image(path: Path) -> bytes:
    encoded = get_field(read_json(path), "imageData", str)
    with raise_as_invalid_input(ValueError):
        return base64.b64decode(encoded)


def _parse_shapes(path: Path, shapes: list[Any], size: Size, log: ConversionLog) -> list[Instance]:
    """Polygons and masks that share a label and a `group_id` are the parts of one object."""
    groups = collections.defaultdict(list)
    for number, shape in enumerate(shapes, start=1):
        with log.reading(path, f"shape {number}"):
            class_name = parse_class_name(get_field(shape, "label"))
            part = _parse_shape(shape, class_name, size)
            if part is None or class_name in _IGNORED_LABELS:
                detail = f"shape {number}, a {shape.get('shape_type')} labelled {class_name}"
                log.omit(path, "shape that is not an object", detail)
                continue
            is_grouped = shape.get("group_id") is not None and (part.polygons or part.rle)
            groups[(class_name, str(shape["group_id"])) if is_grouped else number].append(part)
    return [merge_instances(parts) for parts in groups.values()]


def _parse_shape(shape: dict[str, Any], class_name: str, size: Size) -> Instance | None:
    """Returns None for a point or a line."""
    shape_type = get_optional_field(shape, "shape_type", str).strip().lower() or "polygon"
    if shape_type in _ZERO_AREA_TYPES:
        return None
    if shape_type not in _REGION_TYPES:
        known_types = ", ".join(_REGION_TYPES + _ZERO_AREA_TYPES)
        raise InvalidInputError(f"shape_type must be one of {known_types}; got {shape_type}")
    if len(points := parse_points(get_field(shape, "points"))) < 2:
        return None
    if shape_type == "circle":  # The points are its center and a point on its circumference.
        radius = float(np.linalg.norm(points[1] - points[0]))
        points = create_ellipse_polygon(points[0].tolist(), (radius, radius))
    instance = Instance(class_name, compute_enclosing_box((points,)))
    flags = get_optional_field(shape, "flags", dict)
    instance.difficult = parse_flag(shape.get("difficult") or flags.get("difficult"))
    if shape_type == "mask":  # The points are the first and the last pixel of the patch.
        xmin, ymin, xmax, ymax = map(int, instance.box)
        instance.box = (xmin, ymin, xmax + 1, ymax + 1)
        patch = _decode_patch(get_field(shape, "mask", str))
        instance.rle = paste_mask_patch(patch, (xmin, ymin), size)
    elif shape_type != "rectangle" and len(points) >= 3:
        instance.polygons = (points,)
    return instance


def _decode_patch(encoded: str) -> Image.Image:
    with raise_as_invalid_input(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]).convert("L")
