"""COCO JSON: the official layout, a single file, and Roboflow, CVAT and Label Studio exports."""

import collections
import dataclasses
from pathlib import Path
from typing import Any

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.image_index import IMAGE_NOT_FOUND, ImageReference, get_file_name
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.coco_annotations import (
    CocoObject,
    create_instances,
    pack_polygons,
    parse_annotation,
)
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.parsing import (
    get_field,
    get_optional_field,
    parse_class_name,
    parse_id,
    parse_stated_size,
)
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.readers.scores import find_score
from ctx_tf.data.conversion.readers.split_lists import apply_split_lists
from ctx_tf.data.conversion.samples import ClassTable, Labels, Sample

# The three top-level arrays come in any order, and each may be longer than the sampled bytes.
_KEY_SETS = (
    {"images[]", "annotations[]"},
    {"images[]", "categories[]"},
    {"images[]", "file_name"},
    {"images[]", "coco_url"},
    {"annotations[]", "category_id"},
    {"annotations[]", "segmentation"},
    {"categories[]", "image_id"},
    {"categories[]", "file_name"},
)
# The official download annotates the same images for other tasks.
_OTHER_TASK_PREFIXES = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")


@register_reader("coco", display_name="COCO", suffixes=[".json"], priority=90)
def read_coco(context: ReaderContext) -> Labels:
    log = context.log
    json_paths = context.source.list_files(".json")
    has_instances_file = any(path.name.startswith("instances_") for path in json_paths)
    labels = Labels()
    samples: dict[tuple[Path, str | None], Sample] = {}
    for path, document in context.iterate_json_files(*_KEY_SETS, object_hook=pack_polygons):
        if not _is_coco_document(document):
            continue
        if has_instances_file and path.name.startswith(_OTHER_TASK_PREFIXES):
            log.omit(path, "COCO file of another task")
            continue
        with log.reading(path):
            file_labels = _read_document(path, document, context)
            labels.tables += file_labels.tables
            for sample in file_labels.samples:
                first = samples.setdefault((sample.image, sample.split), sample)
                if first is not sample:
                    _merge_duplicate(first, sample, log)
    labels.samples = list(samples.values())
    _clear_universal_crowd_flag(labels.samples, log)
    if not any(sample.split for sample in labels.samples):
        labels.samples = apply_split_lists(labels.samples, context)
    return labels


def _is_coco_document(document: dict[str, Any]) -> bool:
    """Excludes summaries and other schemas that share COCO's top-level keys."""

    def has_entry_with(array_key: str, entry_keys: set[str]) -> bool:
        entries = document.get(array_key)
        return isinstance(entries, list) and any(
            isinstance(entry, dict) and not entry_keys.isdisjoint(entry) for entry in entries
        )

    if "images" not in document or not {"annotations", "categories"} & document.keys():
        return False
    return has_entry_with("images", {"file_name", "coco_url"}) or has_entry_with(
        "annotations", {"image_id"}
    )


def _read_document(path: Path, document: dict[str, Any], context: ReaderContext) -> Labels:
    source, log = context.source, context.log
    split = source.split(path)
    annotations = get_optional_field(document, "annotations", list)
    if split == "test" and not annotations:
        log.omit(path, "test split with no labels")
        return Labels()
    if context.skip_detections(path, map(find_score, annotations)):
        return Labels()
    table = _parse_categories(get_optional_field(document, "categories", list), annotations)
    class_names = {_normalize_id(category_id): name for category_id, name in table.items()}
    images = _index_images(path, get_field(document, "images", list), log)
    sizes = {
        key: parse_stated_size(image.get("width"), image.get("height"))
        for key, image in images.items()
    }

    objects: list[CocoObject] = []
    image_keys = []
    file_box_mode = document.get("bbox_mode")
    for number, annotation in enumerate(annotations, start=1):
        with log.reading(path, f"annotation {number}"):
            if (key := _normalize_id(get_field(annotation, "image_id"))) not in images:
                log.omit(path, "object of an image that is not listed", f"image_id {key}")
                continue
            category_id = _normalize_id(get_field(annotation, "category_id"))
            if category_id not in class_names:
                raise InvalidInputError(f"category_id {category_id} is not among the categories")
            annotation.setdefault("bbox_mode", images[key].get("bbox_mode", file_box_mode))
            objects.append(parse_annotation(annotation, class_names[category_id], sizes[key]))
            image_keys.append(key)
    instances = collections.defaultdict(list)
    for key, instance in zip(image_keys, create_instances(objects, path, log), strict=True):
        instances[key].append(instance)

    references = [ImageReference(path, _get_stated_path(image)) for image in images.values()]
    image_paths = context.index.resolve_references(references, log)
    samples = []
    for (key, image), image_path in zip(images.items(), image_paths, strict=True):
        if image_path is None:
            missing_path = path.parent / get_file_name(_get_stated_path(image))
            log.omit(missing_path, IMAGE_NOT_FOUND, path.name)
            continue
        image_split = split or source.split(image_path.parent)
        image_id = _parse_source_id(image["id"])
        samples.append(Sample(path, image_path, instances[key], image_split, image_id, sizes[key]))
    if images and not samples and split != "test":
        raise InvalidInputError(
            f"none of its {len(images):,} images, such as {references[0].stated_path}, is in the "
            "directory. Add them, or remove this file."
        )
    return Labels(samples, [(split, table)])


def _index_images(
    path: Path, entries: list[Any], log: ConversionLog
) -> dict[int | str, dict[str, Any]]:
    images: dict[int | str, dict[str, Any]] = {}
    for number, image in enumerate(entries, start=1):
        with log.reading(path, f"image {number}"):
            image_id, stated_path = get_field(image, "id"), _get_stated_path(image)
            first_path = _get_stated_path(images.setdefault(_normalize_id(image_id), image))
            if stated_path != first_path:
                raise InvalidInputError(
                    f"{first_path} and {stated_path} share the id {image_id}, so their objects "
                    "are indistinguishable"
                )
    return images


def _get_stated_path(image: dict[str, Any]) -> str:
    return str(image.get("file_name") or image.get("coco_url") or get_field(image, "file_name"))


def _parse_source_id(value: Any) -> int | str:
    """Returns an id in the type that the source uses, for results files."""
    is_integer = isinstance(value, int | float) and value.is_integer()
    return int(value) if is_integer else str(value)


def _normalize_id(value: Any) -> int | str:
    """Returns a lookup key under which 7, 7.0 and "7" are equal."""
    source_id = _parse_source_id(value)
    return parse_id(source_id) if isinstance(source_id, str) else source_id


def _parse_categories(categories: list[Any], annotations: list[Any]) -> ClassTable:
    """Without `categories`, each class is named by its id."""
    used_ids = {
        _normalize_id(annotation["category_id"])
        for annotation in annotations
        if isinstance(annotation, dict) and "category_id" in annotation
    }
    table: ClassTable = {} if categories else {key: parse_class_name(key) for key in used_ids}
    category_ids = [_parse_source_id(get_field(category, "id")) for category in categories]
    supercategories = {str(category.get("supercategory")) for category in categories}
    for category_id, category in zip(category_ids, categories, strict=True):
        name = parse_class_name(category.get("name", category_id))
        # Roboflow lists the project as category 0, the supercategory of the real classes.
        is_project = category.get("supercategory") == "none" and (
            category.get("name") in supercategories
        )
        if is_project and _normalize_id(category_id) not in used_ids:
            continue
        if table.setdefault(category_id, name) != name:
            raise InvalidInputError(
                f"category id {category_id} is both {table[category_id]} and {name}"
            )
    if all(isinstance(_normalize_id(category_id), int) for category_id in table):
        return dict(sorted(table.items(), key=lambda entry: int(entry[0])))
    return table if categories else dict(sorted(table.items(), key=lambda entry: entry[1]))


def _merge_duplicate(first: Sample, duplicate: Sample, log: ConversionLog) -> None:
    """Merges into `first` a second entry for its image and split, or logs their conflict."""
    first_objects, new_objects = (
        sorted((instance.name, instance.box) for instance in sample.instances)
        for sample in (first, duplicate)
    )
    is_same_file = first.annotation == duplicate.annotation
    if first_objects == new_objects or not first_objects or not new_objects:
        first.instances = first.instances or duplicate.instances
    elif is_same_file and len(new_objects) == 1 and first.stated_size == duplicate.stated_size:
        # Scripts that convert a table of boxes list the image once for each row.
        first.instances += [] if new_objects[0] in first_objects else duplicate.instances
    elif is_same_file:
        cause = f"{log.name(duplicate.image)} is listed twice, with other objects. Remove one."
        log.problem(duplicate.annotation, cause)
    else:
        cause = f"{log.name(first.annotation)} labels the same images differently. Remove one."
        log.problem(duplicate.annotation, cause)
    log.repair(duplicate.image, "image listed twice, kept once", duplicate.annotation.name)


def _clear_universal_crowd_flag(samples: list[Sample], log: ConversionLog) -> None:
    """If every object of the dataset is an RLE crowd, `iscrowd` only marks the mask encoding."""
    instances = [instance for sample in samples for instance in sample.instances]
    if instances and all(instance.crowd and instance.rle for instance in instances):
        for sample in samples:
            sample.instances = [dataclasses.replace(i, crowd=False) for i in sample.instances]
        log.repair(log.root, "iscrowd ignored, since every object is a mask that has it")
