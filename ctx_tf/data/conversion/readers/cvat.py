"""CVAT XML 1.1, "for images" and "for video", of a job, a task or a project."""

import collections
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.cvat_tracks import FrameFinder, convert_tracks_to_images
from ctx_tf.data.conversion.readers.image_entries import NOT_AN_OBJECT, ImageEntry, resolve_entries
from ctx_tf.data.conversion.readers.label_maps import compute_rle_box
from ctx_tf.data.conversion.readers.parsing import (
    get_field,
    parse_class_name,
    parse_flag,
    parse_number,
    parse_points,
    parse_stated_size,
)
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.readers.shapes import (
    create_ellipse_polygon,
    merge_instances,
    paste_mask_patch,
)
from ctx_tf.data.conversion.samples import (
    ClassTable,
    Instance,
    Labels,
    compute_enclosing_box,
    enclose_rotated_box,
    rotate_points,
)
from ctx_tf.data.conversion.splits import infer_split
from ctx_tf.utils import limits

type Size = tuple[float, float] | None  # width, height

_OBJECT_TAGS = ("box", "polygon", "ellipse", "mask")
_OBJECT_LABEL_TYPES = ("any", "rectangle", "bbox", "polygon", "ellipse", "mask")


@register_reader("cvat", display_name="CVAT XML", suffixes=[".xml"], priority=80)
def read_cvat(context: ReaderContext) -> Labels:
    entries, tables = [], []
    frame_finder = FrameFinder(context)
    for path, root in context.iterate_xml_files("annotations"):
        with context.log.reading(path):
            images = root.findall("image")
            if root.find("track") is not None:
                images += convert_tracks_to_images(path, root, frame_finder)
            for image_number, image in enumerate(images, start=1):
                with context.log.reading(path, f"image {image_number}"):
                    entries.append(_parse_image(path, image, context.log))
            if images:
                tables.append((context.source.split(path), _parse_class_table(root, images)))
    return Labels(resolve_entries(entries, context), tables)


def _parse_class_table(root: Element, images: list[Element]) -> ClassTable:
    """Numbers the labels from 1. Omits those of tags, lines, points and skeleton nodes."""
    shapes = [shape for image in images for shape in image]
    object_names = {shape.get("label") for shape in shapes if shape.tag in _OBJECT_TAGS}
    other_names = {shape.get("label") for shape in shapes} - object_names
    return {
        category_id: parse_class_name(label.findtext("name"))
        for category_id, label in enumerate(root.findall("meta/*/labels/label"), start=1)
        if label.findtext("name") not in other_names
        and not label.findtext("parent")
        and (label.findtext("type") or "any") in _OBJECT_LABEL_TYPES
    }


def _parse_image(path: Path, image: Element, log: ConversionLog) -> ImageEntry:
    name, subset = get_field(image.attrib, "name"), image.get("subset", "")
    size = parse_stated_size(image.get("width"), image.get("height"))
    groups = collections.defaultdict(list)
    for shape_number, shape in enumerate(image, start=1):
        location = f"{name}, shape {shape_number}"
        with log.reading(path, location):
            if shape.tag == "tag" or parse_flag(shape.get("outside")):
                continue
            if instance := _parse_shape(shape, size):
                group_id = shape.get("group_id", "0")
                key = shape_number if group_id in ("", "0") else (instance.name, group_id)
                groups[key].append(instance)
            else:
                log.omit(path, NOT_AN_OBJECT, f"{location}, a {shape.tag}")
    instances = [instance for parts in groups.values() for instance in _merge_group(parts)]
    # A project's export has a directory for each subset, and subsets may repeat file names.
    stated_path = f"{subset}/{name}" if subset else name
    return ImageEntry(path, stated_path, instances, infer_split([subset]), size)


def _merge_group(parts: list[Instance]) -> list[Instance]:
    """Outlines of one class and group form one object, with at most one box. Boxes stay apart."""
    box_count = sum(not (part.polygons or part.rle) for part in parts)
    return parts if box_count > 1 else [merge_instances(parts)]


def _parse_shape(shape: Element, size: Size) -> Instance | None:
    """Returns None for a shape that encloses no area."""
    if shape.tag not in _OBJECT_TAGS:
        return None
    name = parse_class_name(get_field(shape.attrib, "label"))
    degrees = parse_number(shape.get("rotation") or 0)  # clockwise, about the center
    if shape.tag == "box":
        xmin, ymin, xmax, ymax = _get_numbers(shape, ["xtl", "ytl", "xbr", "ybr"])
        instance = Instance(name, enclose_rotated_box((xmin, ymin, xmax, ymax), degrees))
    elif shape.tag == "mask":
        left, top = map(int, _get_numbers(shape, ["left", "top"]))
        if not (rle := paste_mask_patch(_decode_mask(shape), (left, top), size)):
            return None
        instance = Instance(name, compute_rle_box(rle), rle=rle)
    else:
        if shape.tag == "ellipse":
            center = _get_numbers(shape, ["cx", "cy"])
            polygon = create_ellipse_polygon(center, _get_numbers(shape, ["rx", "ry"]))
            polygon = rotate_points(polygon, degrees, center)
        else:
            pairs = get_field(shape.attrib, "points").split(";")
            polygon = parse_points([pair.split(",") for pair in pairs if pair.strip()])
        if len(polygon) < 3:
            return None
        instance = Instance(name, compute_enclosing_box((polygon,)), (polygon,))
    flags = {a.get("name", "").lower() for a in shape.findall("attribute") if parse_flag(a.text)}
    instance.difficult = "difficult" in flags
    instance.crowd = not flags.isdisjoint(("is_crowd", "iscrowd"))
    return instance


def _get_numbers(shape: Element, keys: Iterable[str]) -> list[float]:
    return [parse_number(get_field(shape.attrib, key)) for key in keys]


def _decode_mask(shape: Element) -> Image.Image:
    """`rle` alternates runs of 0 and 1, from 0, along the rows of a `width` x `height` patch."""
    runs = [int(parse_number(run)) for run in get_field(shape.attrib, "rle").split(",")]
    width, height = map(int, _get_numbers(shape, ["width", "height"]))
    pixel_count = sum(runs)
    if pixel_count == (width + 1) * (height + 1):  # The size is stated as right - left.
        width, height = width + 1, height + 1
    if min(*runs, width - 1, height - 1) < 0 or pixel_count != width * height:
        raise InvalidInputError(
            f"its rle has {pixel_count} pixels, but its size is {width}x{height}"
        )
    if pixel_count > limits.MAX_PIXELS:
        raise InvalidInputError(f"its mask has more pixels than the limit of {limits.MAX_PIXELS:,}")
    values = (np.arange(len(runs)) % 2).astype(np.uint8)
    return Image.fromarray(values.repeat(runs).reshape(height, width))
