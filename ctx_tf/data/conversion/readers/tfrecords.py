"""TFRecords of the Model Garden or the Object Detection API, with their label maps."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from PIL import Image

from ctx_tf.data import tfrecord
from ctx_tf.data.conversion.errors import InvalidInputError, raise_as_invalid_input
from ctx_tf.data.conversion.image_index import get_file_name
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.parsing import (
    parse_class_name,
    parse_id,
    parse_number,
    read_head,
    read_text,
)
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.samples import ClassTable, Instance, Labels, Sample
from ctx_tf.structures.mask_codec import png_to_rle

_LabelMap = tfrecord.create_message_type(
    "LabelMap",
    """
    message_type {
      name: "Item"
      field { name: "name" number: 1 type: TYPE_STRING }
      field { name: "id" number: 2 type: TYPE_INT32 }
      field { name: "display_name" number: 3 type: TYPE_STRING }
    }
    message_type {
      name: "LabelMap" field { name: "item" number: 1 label: LABEL_REPEATED type_name: "Item" }
    }
    """,
)
_LABEL_MAP_ITEM = re.compile(r"^\s*item\s*:?\s*[{<]", re.MULTILINE)
_OBJECT_FEATURE_TYPES = {
    "class/label": int | float,
    "class/text": bytes,
    "area": int | float,
    "is_crowd": int | float,
    "group_of": int | float,
    "difficult": int | float,
    "mask": bytes,
}

type Features = Mapping[str, Sequence[Any]]


# Records are usually generated from the annotations beside them, so they are a fallback.
@register_reader("tfrecord", display_name="TFRecord", suffixes=[".pbtxt"], is_fallback=True)
def read_tfrecords(context: ReaderContext) -> Labels:
    source, log = context.source, context.log
    labels = Labels()
    label_maps = _read_label_maps(context) if source.records else {}
    for path in source.records:
        split = source.split(path)
        sibling_maps = [items for file, items in label_maps.items() if file.parent == path.parent]
        table: ClassTable = {}
        with log.reading(path):
            display_names = {}
            for item in (item for items in sibling_maps or label_maps.values() for item in items):
                name = parse_class_name(item.display_name or item.name or item.id)
                display_names[item.name] = name
                if table.setdefault(item.id, name) != name:
                    raise InvalidInputError(
                        f"its label maps name class {item.id} both {table[item.id]} and {name}"
                    )
            for number, (offset, data) in enumerate(_iterate_records(path), start=1):
                with log.reading(path, f"record {number}"):
                    features = _decode_features(data)
                    name = get_file_name(_get_text(features, "image/filename")) or str(number)
                    sample = Sample(
                        annotation=path,
                        image=path / str(number) / name,
                        instances=_parse_objects(features, table, display_names),
                        split=split,
                        image_id=_parse_image_id(features, default=Path(name).stem),
                        normalized=True,
                        ignores_exif=True,  # as TensorFlow's decoders do
                        embedded=functools.partial(_read_embedded_image, path, offset),
                    )
                    labels.samples.append(sample)
        labels.tables.append((split, dict(sorted(table.items()))))
    return labels


def _read_label_maps(context: ReaderContext) -> dict[Path, Sequence[Any]]:
    label_maps = {}
    for path in context.source.list_files(".pbtxt", ".txt"):
        if path.suffix.lower() == ".txt" and "map" not in path.stem.lower():
            continue
        with context.log.reading(path), raise_as_invalid_input(text_format.ParseError):
            if _LABEL_MAP_ITEM.search(read_head(path)):
                message = text_format.Parse(read_text(path), _LabelMap(), allow_unknown_field=True)
                label_maps[path] = message.item
    return label_maps


def _iterate_records(path: Path, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    with raise_as_invalid_input(ValueError):
        yield from tfrecord.read_records(path, offset)


def _decode_features(data: bytes) -> Features:
    with raise_as_invalid_input(ValueError):
        features = tfrecord.decode_example(data)
    if not isinstance(next(iter(features.get("image/encoded", ())), None), bytes):
        raise InvalidInputError("'image/encoded' is missing")
    return features


def _read_embedded_image(path: Path, offset: int) -> bytes:
    _, data = next(_iterate_records(path, offset))
    return _decode_features(data)["image/encoded"][0]


def _get_text(features: Features, key: str) -> str:
    value = next(iter(features.get(key, ())), b"")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _parse_image_id(features: Features, default: str) -> int | str:
    if original_id := _get_text(features, "image/original_id"):
        with raise_as_invalid_input(ValueError):
            return json.loads(original_id)
    return parse_id(_get_text(features, "image/source_id") or default)


def _get_object_column(features: Features, key: str, object_count: int) -> Sequence[Any]:
    """Returns `image/object/{key}`, or None for each object if the feature is absent."""
    if not (values := features.get(f"image/object/{key}")):
        return [None] * object_count
    if len(values) != object_count:
        raise InvalidInputError(
            f"{object_count} boxes, but {len(values)} values of image/object/{key}"
        )
    if not isinstance(values[0], _OBJECT_FEATURE_TYPES[key]):
        raise InvalidInputError(
            f"image/object/{key} cannot have the type {type(values[0]).__name__}"
        )
    return values


def _parse_objects(
    features: Features, table: ClassTable, display_names: Mapping[str, str]
) -> list[Instance]:
    """A record's class text overrides the label map. Adds the labels that `table` lacks to it."""
    sides = [features.get(f"image/object/bbox/{s}", ()) for s in ("xmin", "ymin", "xmax", "ymax")]
    if len(set(map(len, sides))) > 1:
        raise InvalidInputError("its image/object/bbox lists differ in length")
    columns = [_get_object_column(features, key, len(sides[0])) for key in _OBJECT_FEATURE_TYPES]
    instances = []
    for *corners, label, text, area, is_crowd, is_group, is_difficult, png in zip(
        *sides, *columns, strict=True
    ):
        xmin, ymin, xmax, ymax = map(parse_number, corners)
        if max(xmin, ymin, xmax, ymax) > 2:
            raise InvalidInputError("its boxes are not fractions of the image's size, from 0 to 1")
        with raise_as_invalid_input(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            class_text = text.decode() if text else ""
            rle = png_to_rle(png) if png else None
        if class_text:
            name = display_names.get(class_text) or parse_class_name(class_text)
        else:
            name = table.get(label) or parse_class_name(label)
        if label is not None:
            table.setdefault(label, name)
        box = (xmin, ymin, xmax, ymax)
        crowd = bool(is_crowd or is_group)
        instances.append(Instance(name, box, (), rle, area, crowd, bool(is_difficult)))
    return instances
