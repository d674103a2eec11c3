"""Pascal VOC XML: a VOCdevkit, a LabelImg or roLabelImg directory, and exports."""

import collections
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.image_index import normalize_name
from ctx_tf.data.conversion.readers.context import ReaderContext, SidecarFile
from ctx_tf.data.conversion.readers.parsing import (
    get_child_number,
    parse_class_name,
    parse_flag,
    parse_number,
    parse_optional_number,
    parse_stated_size,
)
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.readers.scores import find_score
from ctx_tf.data.conversion.readers.split_lists import apply_split_lists
from ctx_tf.data.conversion.samples import (
    Box,
    Instance,
    Labels,
    Sample,
    compute_enclosing_box,
    convert_center_to_corners,
    enclose_rotated_box,
)
from ctx_tf.structures.mask_codec import array_to_rle

_COORDINATE_TAG = re.compile(r"[xy]\d*")
_VOID_VALUE = 255  # the boundary between objects in VOC's masks


@register_reader("voc", display_name="Pascal VOC", suffixes=[".xml"], priority=50)
def read_voc(context: ReaderContext) -> Labels:
    source, log = context.source, context.log
    files = []
    for path, root in context.iterate_xml_files("annotation", is_sidecar=True):
        elements = root.findall("object") or root.findall("*/object")
        instances = []
        for number, element in enumerate(elements, start=1):
            with log.reading(path, f"object {number}"):
                if not parse_flag(element.findtext("deleted")):
                    instances.append(_parse_object(element))
        size = parse_stated_size(root.findtext("size/width"), root.findtext("size/height"))
        stated_path = root.findtext("filename") or root.findtext("path") or ""
        scores = [find_score({child.tag: child.text for child in element}) for element in elements]
        files.append(SidecarFile(path, (stated_path, instances, size), scores))

    contents = context.drop_detection_directories(files)
    images = context.find_sidecar_images({path: content[0] for path, content in contents.items()})
    samples = []
    for path, image in images.items():
        _, instances, size = contents[path]
        split = source.split(path.parent) or source.split(image.parent)
        samples.append(Sample(path, image, instances, split, image.stem, size))
    _attach_masks(samples, context)
    return Labels(apply_split_lists(samples, context))


def _parse_object(element: ElementTree.Element) -> Instance:
    """Reads the box of the object itself, and not those of its `part` elements."""
    class_name = parse_class_name(element.findtext("name"))
    is_difficult = parse_flag(element.findtext("difficult"))
    # Roboflow adds polygon/x1, y1, x2 and so on; LabelMe's XML has only polygon/pt/x and y.
    coordinates = [
        parse_number(child.text)
        for child in element.findall("polygon//")
        if _COORDINATE_TAG.fullmatch(child.tag)
    ]
    if len(coordinates) % 2:
        raise InvalidInputError("its polygon is not a list of x, y pairs")
    polygons = (np.reshape(coordinates, (-1, 2)),) if len(coordinates) >= 6 else ()
    if element.find("robndbox/angle") is not None or (
        element.find("robndbox") is not None and element.find("bndbox") is None
    ):
        box = _parse_rotated_box(element)
    elif polygons and element.find("bndbox") is None:
        box = compute_enclosing_box(polygons)
        polygons = () if element.findtext("type") == "bounding_box" else polygons
    else:
        box = enclose_rotated_box(_parse_box(element), 0 if polygons else _get_rotation(element))
    return Instance(class_name, box, polygons, difficult=is_difficult)


def _parse_box(element: ElementTree.Element) -> Box:
    """VOC's corners are inclusive and 1-based, so the lower coordinate of each axis loses 1."""
    xmin, ymin, xmax, ymax = (
        get_child_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")
    )
    return xmin - (xmin <= xmax), ymin - (ymin <= ymax), xmax - (xmin > xmax), ymax - (ymin > ymax)


def _parse_rotated_box(element: ElementTree.Element) -> Box:
    """roLabelImg states the center, the size and a clockwise angle in radians."""
    x, y, width, height, angle = (
        get_child_number(element, f"robndbox/{tag}") for tag in ("cx", "cy", "w", "h", "angle")
    )
    return enclose_rotated_box(convert_center_to_corners(x, y, width, height), math.degrees(angle))


def _get_rotation(element: ElementTree.Element) -> float:
    """Returns CVAT's `rotation` attribute: degrees, clockwise about the center of the box."""
    for attribute in element.findall("attributes/attribute"):
        if attribute.findtext("name", "").strip() == "rotation":
            return parse_optional_number(attribute.findtext("value")) or 0
    return 0


def _attach_masks(samples: list[Sample], context: ReaderContext) -> None:
    """In SegmentationObject, the pixels of the n-th object of the XML file have the value n."""
    mask_paths: dict[str, dict[Path, Path]] = collections.defaultdict(dict)
    for image_path in context.source.images:
        for directory in image_path.parents[:3]:
            if normalize_name(directory.name) == "segmentationobject":
                mask_paths[normalize_name(image_path.stem)][directory.parent] = image_path
    for sample in samples:
        by_root = mask_paths.get(normalize_name(sample.annotation.stem), {})
        if not (path := next(filter(None, map(by_root.get, sample.annotation.parents)), None)):
            continue
        try:
            with Image.open(path, formats=["PNG"]) as image:
                instance_ids = _decode_instance_ids(image)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            context.log.omit(path, "corrupt mask file (boxes kept)", str(error))
            continue
        for instance_id, instance in enumerate(sample.instances[: _VOID_VALUE - 1], start=1):
            mask = instance_ids == instance_id
            if _is_mask_in_box(mask, instance.box, sample.stated_size):
                instance.rle = array_to_rle(mask)
            else:
                cause = "mask that is not on its box (box kept)"
                context.log.omit(path, cause, f"object {instance_id}")


def _decode_instance_ids(image: Image.Image) -> np.ndarray:
    """Returns [height, width]. An RGB file has VOC's palette, which interleaves an id's bits."""
    if image.mode not in ("RGB", "RGBA"):
        return np.asarray(image if image.mode == "P" else image.convert("L"))
    colors = np.asarray(image)
    instance_ids = np.zeros(colors.shape[:2], np.uint8)
    for bit in range(8):
        instance_ids |= (colors[..., bit % 3] >> (7 - bit // 3) & 1) << bit
    return instance_ids


def _is_mask_in_box(mask: np.ndarray, box: Box, stated_size: tuple[float, float] | None) -> bool:
    """Requires half of the mask. Removing an object from the XML shifts the ids of later ones."""
    scale = np.divide(mask.shape[::-1], stated_size or mask.shape[::-1])
    corners = np.sort(np.reshape(box, (2, 2)) * scale, axis=0)
    (xmin, ymin), (xmax, ymax) = corners.clip(0).round().astype(int)
    return bool(2 * np.count_nonzero(mask[ymin:ymax, xmin:xmax]) >= np.count_nonzero(mask))
