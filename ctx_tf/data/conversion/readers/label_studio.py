"""Label Studio's JSON, JSON-MIN and CSV exports, and the files of its target storage."""

import collections
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.csv_table import (
    CSV_SUFFIXES,
    find_table,
    has_image_suffix,
    parse_json_cell,
)
from ctx_tf.data.conversion.readers.image_entries import NOT_AN_OBJECT, ImageEntry, resolve_entries
from ctx_tf.data.conversion.readers.label_studio_regions import (
    GEOMETRY_KEYS,
    UNSUPPORTED_KEYS,
    parse_region,
)
from ctx_tf.data.conversion.readers.parsing import (
    check_type,
    get_optional_field,
    parse_class_name,
)
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.samples import Labels

type Task = dict[str, Any]  # as in the JSON export

_ANNOTATION_KEYS = ("annotations", "completions")  # The second is from before version 1.0.
_REGION_KEYS = frozenset({"x", "points", "rle", *UNSUPPORTED_KEYS})
_LIST_KEY_SETS = [
    *({"data", key} for key in (*_ANNOTATION_KEYS, "predictions")),
    {"original_width"},
    {"rectanglelabels"},
    {"polygonlabels"},
]
_DICT_KEY_SETS = [{"data", "result", key} for key in ("from_name", "was_cancelled")]


@register_reader(
    "label-studio", display_name="Label Studio", suffixes=[".json", *CSV_SUFFIXES], priority=78
)
def read_label_studio(context: ReaderContext) -> Labels:
    tasks: dict[tuple[Path, str], tuple[Path, Task]] = {}
    for path, items in _iterate_files(context):
        is_minimal = any(isinstance(item, dict) and _list_minimal_results(item) for item in items)
        if not is_minimal and not any(map(_is_task, items)):
            continue
        for item_number, item in enumerate(items, start=1):
            with context.log.reading(path, f"entry {item_number}"):
                task = _convert_to_task(check_type(item, dict, "a task"), is_minimal)
                # JSON-MIN and target storage have one entry for each annotation of a task.
                scope = path.parent if "task" in item else path
                key = scope, repr((task["id"], _list_image_fields(task)))
                if (first := tasks.setdefault(key, (path, task))[1]) is not task:
                    first["annotations"] += task["annotations"]
    has_class_names = any(
        _list_class_values(annotation["result"])
        for _, task in tasks.values()
        for annotation in task["annotations"]
    )
    entries = []
    for task_number, (path, task) in enumerate(tasks.values(), start=1):
        location = f"task {task_number if task['id'] is None else task['id']}"
        with context.log.reading(path, location):
            entries += _parse_task(path, location, task, has_class_names, context)
    return Labels(resolve_entries(entries, context))


def _iterate_files(context: ReaderContext) -> Iterator[tuple[Path, list[Any]]]:
    yield from context.iterate_json_files(*_LIST_KEY_SETS, top_level_type=list)
    for path, document in context.iterate_json_files(*_DICT_KEY_SETS):
        yield path, [document]
    for path in context.source.list_files(*CSV_SUFFIXES):
        items = []
        with context.log.reading(path):
            if table := find_table(path, lambda names: {"annotationid", "annotator"} <= set(names)):
                items = [_parse_csv_row(table.header, cells) for _, cells in table.iterate_rows()]
        yield path, items


def _parse_csv_row(header: list[str], cells: list[str]) -> dict[str, Any]:
    """A row is a JSON-MIN entry whose arrays are JSON text."""
    return {
        name.lower(): parse_json_cell(cell) if cell.startswith("[{") else cell
        for name, cell in zip(header, cells, strict=True)
    }


def _is_task(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    has_results = any(key in item for key in (*_ANNOTATION_KEYS, "predictions"))
    is_stored_annotation = "result" in item and isinstance(item.get("task"), dict)
    return is_stored_annotation or (has_results and isinstance(item.get("data"), dict))


def _list_minimal_results(item: dict[str, Any]) -> list[dict[str, Any]]:
    """In JSON-MIN, each control's name is a key whose value lists its regions."""
    return [
        {"from_name": control_name, "value": region}
        for control_name, regions in item.items()
        if isinstance(regions, list)
        for region in regions
        if isinstance(region, dict)
        and not _REGION_KEYS.isdisjoint(region)
        and not region.keys().isdisjoint(("original_width", "rectanglelabels", "polygonlabels"))
    ]


def _convert_to_task(item: dict[str, Any], is_minimal: bool) -> Task:
    """Returns `id`, `data` and `annotations`, each with a `result` list of regions only."""
    if is_minimal:
        results = _list_minimal_results(item)
        is_annotated = results or item.get("annotation_id")
        task, data, annotations = item, item, [item | {"result": results}] if is_annotated else []
    elif "task" in item and "result" in item:
        task = get_optional_field(item, "task", dict)
        data, annotations = get_optional_field(task, "data", dict), [item]
    else:
        task, data = item, get_optional_field(item, "data", dict)
        annotations = [a for key in _ANNOTATION_KEYS for a in get_optional_field(item, key, list)]
    for annotation in annotations:
        annotation["result"] = [
            result
            for result in get_optional_field(annotation, "result", list)
            if not _REGION_KEYS.isdisjoint(get_optional_field(result, "value", dict))
        ]
    return task | {"id": task.get("id"), "data": data, "annotations": annotations}


def _parse_task(
    path: Path, location: str, task: Task, has_class_names: bool, context: ReaderContext
) -> list[ImageEntry]:
    """A task with no submitted annotation is unlabelled, and not an image with no objects."""
    log = context.log
    annotations = [
        annotation
        for annotation in task["annotations"]
        if not (annotation.get("was_cancelled") or annotation.get("skipped"))
    ]
    if not annotations:
        cause = "only predictions" if task.get("predictions") else "no submitted annotation"
        log.omit(path, f"task with {cause}", location)
        return []
    if len(annotations) > 1:
        log.repair(path, "several annotations: the ground truth or the latest is read", location)
    results = max(reversed(annotations), key=_rank_annotation)["result"]
    stated_paths = _find_image_paths(task, results, context)
    entries = [ImageEntry(path, stated_path, normalized=True) for stated_path in stated_paths]
    for parts in _group_results(results):
        region = {key: value for part in parts for key, value in (part | part["value"]).items()}
        names = list(dict.fromkeys(map(parse_class_name, _list_class_values(parts))))
        if not has_class_names:
            names = [parse_class_name(region.get("from_name"))]
            log.repair(path, "region with no label named after its control", names[0])
        if not (instance := parse_region(region, "".join(names[:1]))):
            log.omit(path, NOT_AN_OBJECT, f"{location}, {', '.join(names)}")
            continue
        if len(names) != 1:
            raise InvalidInputError(
                f"a region has the labels {names}. Give it exactly one in Label Studio."
            )
        if (item_index := region.get("item_index") or 0) not in range(len(entries)):
            raise InvalidInputError(f"item_index {item_index!r} is not an image of the task")
        entries[int(item_index)].instances.append(instance)
    return entries


def _rank_annotation(annotation: dict[str, Any]) -> tuple[bool, str]:
    timestamp = annotation.get("updated_at") or annotation.get("created_at") or ""
    return bool(annotation.get("ground_truth")), str(timestamp)


def _group_results(results: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """A region has one result, with the same geometry, for each control that describes it."""
    regions = collections.defaultdict(list)
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for result in results:
        geometry = [result["value"].get(key) for key in GEOMETRY_KEYS]
        identity = repr((result.get("id"), result.get("item_index"), geometry))
        control_key = identity, str(result.get("from_name"))
        counts[control_key] += 1
        regions[identity, counts[control_key]].append(result)
    return list(regions.values())


def _list_class_values(results: list[dict[str, Any]]) -> list[Any]:
    """Returns the labels of `results`, or else their per-region choices or taxonomy leaves."""
    for suffix in ("labels", "choices", "taxonomy"):
        values = [
            value[-1] if isinstance(value, list) and value else value
            for result in results
            for key, field in result["value"].items()
            if key.endswith(suffix) and field
            for value in (field if isinstance(field, list) else [field])
        ]
        if values:
            return values
    return []


def _list_image_fields(task: Task) -> dict[str, list[str]]:
    """Maps each data field that states images to their paths."""
    fields = {}
    for key, value in task["data"].items():
        urls = value if isinstance(value, list) else [value]
        if urls and all(isinstance(url, str) for url in urls):
            paths = [_convert_url_to_path(url) for url in urls]
            if key == "image" or has_image_suffix(paths[0]):
                fields[key] = paths
    return fields


def _find_image_paths(
    task: Task, results: list[dict[str, Any]], context: ReaderContext
) -> list[str]:
    """Returns the paths in the data field that the regions refer to; usually there is one."""
    if not (fields := _list_image_fields(task)):
        raise InvalidInputError("its data has no image path")
    targets = {str(result["to_name"]) for result in results if "to_name" in result}
    if len(targets) > 1:
        raise InvalidInputError(f"its regions are on several images, {sorted(targets)}")
    keys = [key for key in fields if context.index.has_image(fields[key][0])] or list(fields)[:1]
    if named_key := next((key for key in [*targets, "image"] if key in keys), None):
        return fields[named_key]
    if len(keys) > 1:
        raise InvalidInputError(
            f"its image could be in any of the data fields {keys}. Name the right one 'image'."
        )
    return fields[keys[0]]


def _convert_url_to_path(url: str) -> str:
    """Local storage states `/data/local-files/?d=PATH`. Another query string is a signature."""
    _, is_local_file, path = url.partition("/?d=")
    if is_local_file:
        return urllib.parse.unquote(path)
    return url.partition("?")[0] if "://" in url else url
