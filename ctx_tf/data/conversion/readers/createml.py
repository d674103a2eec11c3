"""Create ML JSON: an array of images, whose boxes are given by center and size in pixels."""

from typing import Any

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.image_entries import ImageEntry, resolve_entries
from ctx_tf.data.conversion.readers.parsing import (
    check_type,
    get_field,
    get_optional_field,
    parse_class_name,
    parse_number,
)
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.readers.scores import find_score
from ctx_tf.data.conversion.samples import Instance, Labels, convert_center_to_corners

# Apple's documentation and the labelling tools differ in these keys.
_IMAGE_KEYS = ("image", "imagefilename", "imageFilename", "imageFileName", "filename", "imageURL")
_OBJECT_KEYS = ("annotations", "annotation")
_KEY_SETS = [
    *({key, "coordinates"} for key in _OBJECT_KEYS),
    {"image", "annotations", "verified"},  # LabelImg's file for an image with no objects
]


@register_reader("createml", display_name="Create ML", suffixes=[".json"], priority=44)
def read_createml(context: ReaderContext) -> Labels:
    entries = []
    for path, document in context.iterate_json_files(*_KEY_SETS, top_level_type=list):
        if not any(map(_is_image_item, document)):
            continue
        is_sidecar = len(document) == 1 and context.index.has_image(path.stem)
        file_entries, scores = [], []
        for item_number, item in enumerate(document, start=1):
            with context.log.reading(path, f"image {item_number}"):
                entry = ImageEntry(path, _get_image_path(item), is_sidecar=is_sidecar)
                for key in _OBJECT_KEYS:
                    for annotation in get_optional_field(item, key, list):
                        entry.instances.append(_parse_annotation(annotation))
                        scores.append(find_score(annotation))
                file_entries.append(entry)
        if not context.skip_detections(path, scores):
            entries += file_entries
    return Labels(resolve_entries(entries, context))


def _is_image_item(item: Any) -> bool:
    return isinstance(item, dict) and all(
        any(key in item for key in keys) for keys in (_IMAGE_KEYS, _OBJECT_KEYS)
    )


def _get_image_path(item: Any) -> str:
    for key in _IMAGE_KEYS:
        if key in check_type(item, dict, "an image"):
            return get_field(item, key, str)
    raise InvalidInputError("'image' is missing")


def _parse_annotation(annotation: Any) -> Instance:
    coordinates = get_field(annotation, "coordinates", dict)
    values = (parse_number(get_field(coordinates, key)) for key in ("x", "y", "width", "height"))
    name = parse_class_name(get_field(annotation, "label"))
    return Instance(name, convert_center_to_corners(*values))
