"""VGG Image Annotator (VIA) 1 and 2: project files, and annotations exported as JSON or CSV."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.readers.class_field import (
    DEFAULT_CLASS,
    NO_CLASS_NAMES,
    create_ambiguous_class_error,
    find_class_field,
)
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.csv_table import CSV_SUFFIXES, find_table, parse_json_cell
from ctx_tf.data.conversion.readers.image_entries import NOT_AN_OBJECT, ImageEntry, resolve_entries
from ctx_tf.data.conversion.readers.parsing import (
    check_type,
    get_field,
    get_optional_field,
    parse_class_name,
    parse_flag,
    parse_number,
    parse_points,
)
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.readers.shapes import create_ellipse_polygon
from ctx_tf.data.conversion.samples import Instance, Labels, compute_enclosing_box, rotate_points

_KEY_SETS = [{"filename", "regions", "file_attributes"}, {"filename", "shape_attributes"}]
_CSV_COLUMNS = ("filename", "regionshapeattributes", "regionattributes")
_FLAG_VALUES = frozenset({"", "true", "false", "yes", "no"})
_MAX_CLOSING_GAP = 0.1  # between the ends of a closed polyline, as a fraction of its diagonal


@dataclasses.dataclass(frozen=True, slots=True)
class _Region:
    path: Path
    location: str
    instance: Instance  # Its class is set after all regions have been read.
    attributes: dict[str, list[str]]  # A checkbox may have several values.


@register_reader("via", display_name="VIA", suffixes=[".json", *CSV_SUFFIXES], priority=46)
def read_via(context: ReaderContext) -> Labels:
    entries: list[ImageEntry] = []
    regions: list[_Region] = []
    definitions: dict[str, Any] = {}
    for path, images in _iterate_files(context, definitions):
        for image_number, image in enumerate(images, start=1):
            with context.log.reading(path, f"image {image_number}"):
                name = get_field(image, "filename", str)
                image_regions = _parse_regions(path, name, image.get("regions") or [], context)
                entries.append(ImageEntry(path, name, [r.instance for r in image_regions]))
                regions += image_regions
    if regions:
        with context.log.reading(regions[0].path):
            _assign_classes(regions, definitions, context)
    return Labels(resolve_entries(entries, context))


def _iterate_files(
    context: ReaderContext, definitions: dict[str, Any]
) -> Iterator[tuple[Path, list[Any]]]:
    """Yields each file's image entries. Adds a project's region attributes to `definitions`."""
    for top_level_type in (dict, list):
        for path, document in context.iterate_json_files(*_KEY_SETS, top_level_type=top_level_type):
            images = document if isinstance(document, list) else []
            with context.log.reading(path):
                if isinstance(document, dict):
                    attributes = get_optional_field(document, "_via_attributes", dict)
                    definitions |= get_optional_field(attributes, "region", dict)
                    metadata = get_optional_field(document, "_via_img_metadata", dict) or document
                    images = [metadata] if "regions" in metadata else list(metadata.values())
            if any(isinstance(image, dict) and "regions" in image for image in images):
                yield path, images
    for path in context.source.list_files(*CSV_SUFFIXES):
        images = []
        with context.log.reading(path):
            images = _read_csv(path, context)
        yield path, images


def _read_csv(path: Path, context: ReaderContext) -> list[dict[str, Any]]:
    """Returns the entries of the JSON export. An image with no region has the shape `{}`."""
    if not (table := find_table(path, lambda names: set(names).issuperset(_CSV_COLUMNS))):
        return []
    columns = [table.names.index(name) for name in _CSV_COLUMNS]
    regions: dict[str, list[Any]] = {}
    for line_number, cells in table.iterate_rows():
        name, *texts = (cells[column] for column in columns)
        with context.log.reading(path, f"line {line_number}"):
            shape, attributes = (parse_json_cell(text or "{}") for text in texts)
            region = {"shape_attributes": shape, "region_attributes": attributes}
            regions.setdefault(name, []).extend([region] if shape else [])
    return [{"filename": name, "regions": items} for name, items in regions.items()]


def _parse_regions(path: Path, name: str, items: Any, context: ReaderContext) -> list[_Region]:
    """`items` is an object in version 1 and an array in version 2."""
    items = list(items.values()) if isinstance(items, dict) else check_type(items, list, "regions")
    regions = []
    for region_number, item in enumerate(items, start=1):
        location = f"{name}, region {region_number}"
        with context.log.reading(path, location):
            if item is None:  # a deleted region
                continue
            shape = get_field(item, "shape_attributes", dict)
            if instance := _parse_shape(shape):
                attributes = get_optional_field(item, "region_attributes", dict)
                values = {key: _list_values(value) for key, value in attributes.items()}
                regions.append(_Region(path, location, instance, values))
            else:
                context.log.omit(path, NOT_AN_OBJECT, f"{location}, a {shape['name']}")
    return regions


def _list_values(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [option for option, is_checked in value.items() if parse_flag(is_checked)]
    text = "" if value is None else str(value).strip()
    return [text] if text else []


def _parse_shape(shape: dict[str, Any]) -> Instance | None:
    """Returns None for a point or an open polyline."""

    def get_numbers(*keys: str) -> list[float]:
        return [parse_number(get_field(shape, key)) for key in keys]

    match kind := get_field(shape, "name", str).strip().lower():
        case "rect":
            x, y, width, height = get_numbers("x", "y", "width", "height")
            return Instance(DEFAULT_CLASS, (x, y, x + width, y + height))
        case "circle":
            points = create_ellipse_polygon(get_numbers("cx", "cy"), get_numbers("r", "r"))
        case "ellipse":
            center, radians = get_numbers("cx", "cy"), parse_number(shape.get("theta") or 0)
            points = create_ellipse_polygon(center, get_numbers("rx", "ry"))
            points = rotate_points(points, math.degrees(radians), center)
        case "polygon" | "polyline":
            xs, ys = (get_field(shape, key, list) for key in ("all_points_x", "all_points_y"))
            if len(xs) != len(ys):
                raise InvalidInputError(f"it has {len(xs)} x values and {len(ys)} y values")
            points = parse_points([[x, y] for x, y in zip(xs, ys, strict=True)])
            if len(points) < 3 or (kind == "polyline" and not _is_closed(points)):
                return None
        case "point":
            return None
        case _:
            raise InvalidInputError(f"{kind!r} is not a shape of VIA")
    return Instance(DEFAULT_CLASS, compute_enclosing_box((points,)), (points,))


def _is_closed(points: np.ndarray) -> bool:
    diagonal = math.hypot(*np.ptp(points, axis=0))
    return math.dist(points[0], points[-1]) <= _MAX_CLOSING_GAP * diagonal


def _assign_classes(
    regions: list[_Region], definitions: dict[str, Any], context: ReaderContext
) -> None:
    if (attribute := _choose_class_attribute(regions, definitions)) is None:
        context.log.repair(regions[0].path, NO_CLASS_NAMES)
        return
    if attribute.lower() not in ("class", "label"):
        context.log.repair(regions[0].path, "classes read from a region attribute", attribute)
    options = get_optional_field(definitions.get(attribute) or {}, "options", dict)
    for region in regions:
        with context.log.reading(region.path, region.location):
            if len(values := region.attributes.get(attribute, [])) != 1:
                raise InvalidInputError(
                    f"its class attribute {attribute!r} has the values {values}. "
                    "Give it exactly one in VIA."
                )
            # An option has an id and a description, which is the name if the id is a number.
            description = options.get(values[0]) if values[0].isdecimal() else None
            region.instance.name = parse_class_name(description or values[0])


def _choose_class_attribute(regions: list[_Region], definitions: dict[str, Any]) -> str | None:
    """Returns the attribute with the name of a class field, or else the only candidate."""
    names = list(dict.fromkeys(name for region in regions for name in region.attributes))
    fields = {name: ["+".join(r.attributes.get(name, [])) for r in regions] for name in names}
    candidates = [
        name for name in names if not _FLAG_VALUES.issuperset(map(str.lower, fields[name]))
    ]
    choices = [
        name
        for name in candidates
        if get_optional_field(definitions.get(name) or {}, "type", str) in ("dropdown", "radio")
    ]
    # VIA's default project has the free text `name` beside the dropdown `type`.
    if "type" in choices:
        fields.pop("name", None)
    if attribute := find_class_field(fields):
        return attribute
    candidates = choices or candidates
    # Flags that differ between regions may be one attribute for each class.
    if not candidates and len({repr(region.attributes) for region in regions}) > 1:
        candidates = names if len(names) > 1 else []
    if len(candidates) > 1:
        raise create_ambiguous_class_error(candidates)
    return candidates[0] if candidates else None
