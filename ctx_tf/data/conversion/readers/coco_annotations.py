"""The entries of a COCO file's `annotations`: box conventions, masks and CVAT's attributes."""

import collections
import contextlib
import dataclasses
import enum
import math
from pathlib import Path
from typing import Any

import numpy as np
from hotcoco import mask as coco_mask

from ctx_tf.data.conversion.errors import InvalidInputError, raise_as_invalid_input
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.label_maps import compute_rle_box
from ctx_tf.data.conversion.readers.parsing import (
    check_type,
    get_field,
    get_optional_field,
    parse_flag,
    parse_number,
    parse_optional_number,
)
from ctx_tf.data.conversion.samples import (
    Box,
    Instance,
    compute_box_iou,
    compute_enclosing_box,
    convert_center_to_corners,
    enclose_rotated_box,
)
from ctx_tf.structures.mask_codec import Rle, decode_run_lengths
from ctx_tf.utils import limits

_MAX_VOTES = 500
_MIN_MASK_IOU = 0.75
_MIN_BOXES_FOR_BOUNDS_TEST = 10


class _BoxFormat(enum.Enum):
    XYWH = "x, y, width, height"
    XYXY = "xmin, ymin, xmax, ymax"
    CXCYWH = "center x, center y, width, height"

    def convert_to_corners(self, bbox: Box) -> Box:
        if self is _BoxFormat.XYWH:
            return bbox[0], bbox[1], bbox[0] + bbox[2], bbox[1] + bbox[3]
        return bbox if self is _BoxFormat.XYXY else convert_center_to_corners(*bbox)


# detectron2's BoxMode, in the order of its values.
_BOX_MODES = {
    "XYXY_ABS": _BoxFormat.XYXY,
    "XYWH_ABS": _BoxFormat.XYWH,
    "XYXY_REL": _BoxFormat.XYXY,
    "XYWH_REL": _BoxFormat.XYWH,
    "XYWHA_ABS": _BoxFormat.CXCYWH,
}


@dataclasses.dataclass(slots=True)
class CocoObject:
    """One annotation whose `bbox` is not yet interpreted."""

    instance: Instance  # `create_instances` sets its box
    bbox: Box | None  # None if it is absent or all zeros
    stated_format: _BoxFormat | None
    rotation: float  # degrees, clockwise about the center
    image_size: tuple[float, float] | None
    is_cvat_mask: bool


def pack_polygons(entry: dict[str, Any]) -> dict[str, Any]:
    """A JSON object hook that stores polygons as arrays; as floats they dominate the memory."""
    polygons = entry.get("segmentation")
    if isinstance(polygons, list) and polygons and isinstance(polygons[0], list):
        with contextlib.suppress(OverflowError, TypeError, ValueError):  # `_parse_polygons` raises
            entry["segmentation"] = [np.array(polygon, float) for polygon in polygons]
    return entry


def parse_annotation(
    annotation: dict[str, Any], class_name: str, image_size: tuple[float, float] | None
) -> CocoObject:
    segmentation = annotation.get("segmentation") or []
    rle = _parse_rle(segmentation) if isinstance(segmentation, dict) else None
    polygons = () if isinstance(segmentation, dict) else _parse_polygons(segmentation)
    if "bbox" not in annotation and not polygons and not rle:
        raise InvalidInputError("it has neither a bbox nor a segmentation")
    values = [parse_number(value) for value in get_optional_field(annotation, "bbox", list)]

    attributes = annotation.get("attributes")
    attributes = attributes if isinstance(attributes, dict) else {}
    # CVAT stores a rectangle before its rotation, but a polygon or a mask after it.
    rotation = 0.0 if polygons or rle else parse_optional_number(attributes.get("rotation")) or 0.0
    box_mode = _parse_box_mode(annotation.get("bbox_mode"))
    if box_mode == "XYWHA_ABS" and len(values) == 5:
        rotation = -values.pop()
    if len(values) not in (0, 4):
        raise InvalidInputError(f"its bbox has {len(values)} numbers, not 4")
    if box_mode.endswith("_REL") and image_size:
        values = [value * image_size[index % 2] for index, value in enumerate(values)]

    # CVAT sets `iscrowd` on every RLE mask, and gives every shape the attribute `occluded`.
    is_crowd = parse_flag(annotation.get("iscrowd"))
    is_cvat_mask = bool(is_crowd and rle and "occluded" in attributes) and not any(
        parse_flag(attributes.get(key)) for key in ("iscrowd", "is_crowd", "crowd")
    )
    area = max(parse_number(annotation.get("area") or 0), 0)
    instance = Instance(
        class_name, (0, 0, 0, 0), polygons, rle, area, is_crowd and not is_cvat_mask
    )
    bbox = (values[0], values[1], values[2], values[3]) if any(values) else None
    return CocoObject(instance, bbox, _BOX_MODES.get(box_mode), rotation, image_size, is_cvat_mask)


def create_instances(objects: list[CocoObject], path: Path, log: ConversionLog) -> list[Instance]:
    """Returns the instances of the file `path`, with their boxes as corners."""
    groups = collections.defaultdict(list)
    for coco_object in objects:
        if coco_object.bbox:
            groups[coco_object.stated_format].append(coco_object)
    formats = {stated: _infer_box_format(group, stated) for stated, group in groups.items()}
    for box_format in set(formats.values()) - {_BoxFormat.XYWH}:
        log.repair(path, "bbox read in another convention than COCO's", box_format.value)
    if mask_count := sum(coco_object.is_cvat_mask for coco_object in objects):
        log.repair(path, "iscrowd of CVAT's masks ignored", f"{mask_count} objects")

    for coco_object in objects:
        instance, bbox = coco_object.instance, coco_object.bbox
        if bbox is None:
            instance.box = _compute_mask_box(instance) or instance.box
            continue
        box_format = formats[coco_object.stated_format]
        box = box_format.convert_to_corners(bbox)
        instance.box = enclose_rotated_box(box, coco_object.rotation)
        if box_format is _BoxFormat.XYXY and _has_area(instance, bbox[2], bbox[3]):
            instance.area = None  # the exporter also took the corner for the size
    return [coco_object.instance for coco_object in objects]


def _infer_box_format(objects: list[CocoObject], stated_format: _BoxFormat | None) -> _BoxFormat:
    """Uses, in this order, the masks, `bbox_mode`, the areas and the bounds of the images."""
    entries = [(o.bbox, o.instance, o.image_size) for o in objects if o.bbox]
    masked = [(bbox, i) for bbox, i, _ in entries if i.polygons or i.rle]
    mask_votes = collections.Counter(
        _match_mask_box(bbox, instance)
        for bbox, instance in masked[:: len(masked) // _MAX_VOTES + 1]
    )
    for box_format, vote_count in mask_votes.items():
        if box_format and 2 * vote_count > mask_votes.total():
            return box_format

    # Sizes that are all larger than their offsets are unusual, whereas corners always are.
    ordered_count = sum(bbox[2] >= bbox[0] and bbox[3] >= bbox[1] for bbox, _, _ in entries)
    if ordered_count < 0.9 * len(entries):
        return _BoxFormat.CXCYWH if stated_format is _BoxFormat.CXCYWH else _BoxFormat.XYWH
    if stated_format:
        return stated_format

    corner_area_count = sum(
        not _has_area(instance, xmax, ymax)
        and any(_has_area(instance, xmax - xmin + pad, ymax - ymin + pad) for pad in (0, 1))
        for (xmin, ymin, xmax, ymax), instance, _ in entries
    )
    if 2 * corner_area_count > len(entries):
        return _BoxFormat.XYXY

    sized = [(bbox, size) for bbox, _, size in entries if size]
    if len(sized) >= _MIN_BOXES_FOR_BOUNDS_TEST and all(_fits_image(*entry) for entry in sized):
        convert = _BoxFormat.XYWH.convert_to_corners
        if 4 * sum(not _fits_image(convert(bbox), size) for bbox, size in sized) >= len(sized):
            return _BoxFormat.XYXY
    return _BoxFormat.XYWH


def _match_mask_box(bbox: Box, instance: Instance) -> _BoxFormat | None:
    """Returns the format in which `bbox` best fits the mask, or None if it fits in none."""
    mask_box = _compute_mask_box(instance) or bbox
    ious = {f: compute_box_iou(f.convert_to_corners(bbox), mask_box) for f in _BoxFormat}
    best_format = max(ious, key=ious.__getitem__)
    return best_format if ious[best_format] >= _MIN_MASK_IOU else None


def _compute_mask_box(instance: Instance) -> Box | None:
    if instance.polygons:
        return compute_enclosing_box(instance.polygons)
    if instance.rle:
        return compute_rle_box(instance.rle)
    return None


def _has_area(instance: Instance, width: float, height: float) -> bool:
    return bool(instance.area and math.isclose(instance.area, width * height, rel_tol=0.01))


def _fits_image(box: Box, size: tuple[float, float]) -> bool:
    return box[2] <= 1.05 * size[0] and box[3] <= 1.05 * size[1]


def _parse_box_mode(value: Any) -> str:
    """Accepts 0, "XYXY_ABS", "BoxMode.XYXY_ABS" and "xyxy". Returns "" for no mode."""
    if value is None:
        return ""
    text = str(value).upper().removeprefix("BOXMODE.")
    for index, name in enumerate(_BOX_MODES):
        if text in (str(index), f"{index}.0", name, name.removesuffix("_ABS")):
            return name
    raise InvalidInputError(f"bbox_mode must be one of {', '.join(_BOX_MODES)}; got {value!r:.60}")


def _parse_polygons(segmentation: Any) -> tuple[np.ndarray, ...]:
    """Accepts a list of flat polygons, one flat polygon, or one polygon as x, y pairs."""
    check_type(segmentation, list, "'segmentation'")
    if segmentation and not isinstance(segmentation[0], list | np.ndarray):
        segmentation = [segmentation]
    try:
        polygons = [np.asarray(polygon, float).ravel() for polygon in segmentation]
    except (OverflowError, TypeError, ValueError) as error:
        raise InvalidInputError("its segmentation is not a list of x, y pairs") from error
    if polygons and all(polygon.size == 2 for polygon in polygons):
        polygons = [np.concatenate(polygons)]
    if any(polygon.size % 2 or not np.isfinite(polygon).all() for polygon in polygons):
        raise InvalidInputError("its segmentation is not a list of x, y pairs")
    return tuple(polygon.reshape(-1, 2) for polygon in polygons if polygon.size >= 6)


def _parse_rle(segmentation: dict[str, Any]) -> Rle | None:
    if not (counts := segmentation.get("counts")):
        return None
    size = [int(parse_number(side)) for side in get_field(segmentation, "size", list)]
    if len(size) != 2 or min(size) < 1 or math.prod(size) > limits.MAX_PIXELS:
        raise InvalidInputError(f"the size of its mask cannot be {size}")
    height, width = size
    with raise_as_invalid_input(OverflowError, TypeError, ValueError):
        if isinstance(counts, str):
            counts = decode_run_lengths(counts.encode())
        runs = np.asarray(counts, np.int64).ravel().tolist()
    if not runs or min(runs) < 0 or sum(runs) > height * width:
        raise InvalidInputError(f"the runs of its mask do not add up to {width}x{height}")
    if remainder := height * width - sum(runs):  # Some tools omit the last background run.
        runs = [*runs[:-1], runs[-1] + remainder] if len(runs) % 2 else [*runs, remainder]
    return coco_mask.frPyObjects({"size": size, "counts": runs}, height, width)
