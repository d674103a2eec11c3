"""YOLO text labels of Ultralytics and Darknet: boxes and polygons, normalized to [0, 1]."""

import collections
import dataclasses
import functools
from pathlib import Path

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.image_index import normalize_name, normalize_stem
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers import yolo_rows
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.parsing import read_head, read_text
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.readers.split_lists import NO_LABEL_FILE, apply_split_lists
from ctx_tf.data.conversion.readers.yolo_config import (
    YoloConfig,
    find_nearest_config,
    read_configs,
    resolve_config_path,
)
from ctx_tf.data.conversion.readers.yolo_rows import Row
from ctx_tf.data.conversion.samples import ClassTable, Instance, Labels, Sample
from ctx_tf.data.conversion.splits import infer_split, is_split_name

_MAX_LABEL_BYTES = 2**26


@dataclasses.dataclass(frozen=True, slots=True)
class _Candidate:
    """A text file, classified by its first row."""

    path: Path
    is_blank: bool = False
    error: str = ""  # why the row is not a YOLO row
    is_pixel_box: bool = False  # the row is a class and four numbers that are not normalized


@register_reader(
    "yolo",
    display_name="YOLO",
    suffixes=[".txt", ".yaml", ".yml", ".data", ".names", ".labels"],
    priority=30,
)
def read_yolo(context: ReaderContext) -> Labels:
    source, log = context.source, context.log
    rows = _read_label_directories(_find_label_directories(context), context)
    if not rows:
        return Labels()
    configs = read_configs(context, set(rows))
    get_config = functools.cache(lambda directory: find_nearest_config(directory, configs, log))
    images = context.find_sidecar_images(dict.fromkeys(rows, ""))

    rows_by_config: dict[YoloConfig | None, dict[Path, list[Row]]] = collections.defaultdict(dict)
    for path in images:
        rows_by_config[get_config(path.parent)][path] = rows[path]
    instances: dict[Path, list[Instance]] = {}
    for config, dataset_rows in rows_by_config.items():
        instances |= _create_instances(dataset_rows, config, log)
    samples = []
    for path, image in images.items():
        split = source.split(image.parent) or source.split(path.parent)
        samples.append(Sample(path, image, instances[path], split, image.stem, normalized=True))

    used_configs = list(filter(None, rows_by_config))
    tables = [config.names for config in used_configs] or [_create_numeric_table(samples)]
    samples += _create_background_samples(samples, context)
    return Labels(_apply_splits(samples, used_configs, context), [(None, t) for t in tables])


def _find_label_directories(context: ReaderContext) -> dict[Path, list[Path]]:
    """Returns the label files by directory.

    Captions, OCR text and other formats are also named after their images, so at least half of
    the non-blank files of a directory must start with a YOLO row. A directory that fails this
    test is still read, and reported, if it stands in for the labels of its images.
    """
    directories = collections.defaultdict(list)
    for path in context.source.list_files(".txt"):
        is_sidecar = context.index.has_image(path.stem) and not is_split_name(path.stem)
        # An unreadable file is a problem only if it is named after an image.
        with (context.log if is_sidecar else ConversionLog(context.log.root)).reading(path):
            candidate = _classify_file(path)
            if is_sidecar or not (candidate.is_blank or candidate.error):
                directories[path.parent].append(candidate)

    def is_yolo(candidates: list[_Candidate]) -> bool:
        validity = [not c.error for c in candidates if not c.is_blank]
        return any(validity) and 2 * sum(validity) >= len(validity)

    def get_image_key(path: Path) -> tuple[str | None, str]:
        return context.source.split(path.parent), normalize_stem(path.stem)

    def get_location(directory: Path) -> tuple[str, ...]:
        """Is equal for train/labels and val/labels, and for all directories under labels."""
        names = [normalize_name(n) for n in context.source.parts(directory) if not infer_split([n])]
        return tuple(names[: names.index("labels") + 1] if "labels" in names else names)

    selected = {directory for directory, candidates in directories.items() if is_yolo(candidates)}
    if not selected and context.is_format_forced:
        selected = set(directories)
    labelled = {get_image_key(c.path) for directory in selected for c in directories[directory]}
    locations = set(map(get_location, selected))
    for directory, candidates in directories.items():
        is_blank = all(candidate.is_blank for candidate in candidates)
        if (is_blank or get_location(directory) in locations) and (
            directory not in selected
            and any(get_image_key(candidate.path) not in labelled for candidate in candidates)
        ):
            selected.add(directory)
    pixel_files = [c for candidates in directories.values() for c in candidates if c.is_pixel_box]
    if pixel_files and not locations:
        count_text = f" (as in {len(pixel_files) - 1:,} other files)" if pixel_files[1:] else ""
        context.log.problem(pixel_files[0].path, pixel_files[0].error + count_text)
    return {
        d: [c.path for c in candidates] for d, candidates in directories.items() if d in selected
    }


def _classify_file(path: Path) -> _Candidate:
    for line_number, line in enumerate(read_head(path).splitlines(), start=1):
        row = None
        try:
            # The head may end inside a long polygon, so only the first fields are parsed.
            if row := yolo_rows.parse_row(line[:200].rstrip("+-.eE"), line_number):
                yolo_rows.check_normalized(row.values[:4])
                return _Candidate(path)
        except InvalidInputError as error:
            is_pixel_box = row is not None and len(row.values) == 4
            return _Candidate(path, error=f"line {line_number}: {error}", is_pixel_box=is_pixel_box)
    return _Candidate(path, is_blank=True)


def _read_label_directories(
    directories: dict[Path, list[Path]], context: ReaderContext
) -> dict[Path, list[Row]]:
    """Returns the rows of each label file, except in directories of scored detections.

    A file that is named after no image may be a log of numbers, so it is not read.
    """
    has_image = context.index.has_image
    rows: dict[Path, list[Row]] = {}
    for directory, paths in directories.items():
        log = ConversionLog(context.log.root)
        directory_rows = {x: _read_rows(x, log) if has_image(x.stem) else [] for x in paths}
        scores = yolo_rows.get_scores([row for file in directory_rows.values() for row in file])
        if not context.skip_detections(directory, scores):
            rows |= directory_rows
            context.log.extend(log)
    return dict(sorted(rows.items()))


def _read_rows(path: Path, log: ConversionLog) -> list[Row]:
    """Stops at the first invalid line, so that a file of other text is one problem."""
    rows: list[Row] = []
    with log.reading(path):
        for line_number, line in enumerate(read_text(path, _MAX_LABEL_BYTES).splitlines(), start=1):
            try:
                rows += filter(None, [yolo_rows.parse_row(line, line_number)])
            except InvalidInputError as error:
                raise InvalidInputError(f"line {line_number}: {error}") from error
    return rows


def _create_instances(
    rows: dict[Path, list[Row]], config: YoloConfig | None, log: ConversionLog
) -> dict[Path, list[Instance]]:
    """`rows` are those of one dataset, which share a column layout."""
    if angle_entry := yolo_rows.find_angle(rows):
        path, row = angle_entry
        log.problem(
            path,
            f"line {row.line_number}: the sixth value, {row.values[4]:g}, is not a confidence. If "
            "it is an angle, its unit is unknown: write each box as its four corners (YOLO OBB). "
            "Otherwise remove the column.",
        )
    has_polygons = not (config and config.has_keypoints) and yolo_rows.detect_polygons(
        [row for file_rows in rows.values() for row in file_rows]
    )
    instances: dict[Path, list[Instance]] = {path: [] for path in rows}
    for path, file_rows in rows.items():
        for row in file_rows:
            with log.reading(path, f"line {row.line_number}"):
                name = config.get_class_name(row.class_id) if config else str(row.class_id)
                instances[path].append(yolo_rows.create_instance(name, row.values, has_polygons))
    return instances


def _create_numeric_table(samples: list[Sample]) -> ClassTable:
    class_ids = {int(instance.name) for sample in samples for instance in sample.instances}
    return {class_id: str(class_id) for class_id in sorted(class_ids)}


def _create_background_samples(samples: list[Sample], context: ReaderContext) -> list[Sample]:
    """By YOLO's convention, an image without a label file beside labelled images has no object."""
    splits = {sample.image.parent: sample.split for sample in samples}
    labelled = {(sample.image.parent, normalize_stem(sample.image.name)) for sample in samples}
    backgrounds = []
    for path in context.index.images:
        if path.parent in splits and (path.parent, normalize_stem(path.name)) not in labelled:
            context.log.repair(path, NO_LABEL_FILE)
            backgrounds.append(Sample(path, path, [], splits[path.parent], path.stem))
    return backgrounds


def _apply_splits(
    samples: list[Sample], configs: list[YoloConfig], context: ReaderContext
) -> list[Sample]:
    """A config states each split as directories or as lists, and overrides directory names."""
    source = context.source
    directories = {
        directory
        for parent in {sample.image.parent for sample in samples}
        for directory in (parent, *parent.parents)
        if directory.is_relative_to(source.root)
    }
    by_directory: dict[Path, list[str]] = collections.defaultdict(list)
    by_list: dict[Path, list[str]] = collections.defaultdict(list)
    for config in configs:
        for split, stated_path in _drop_placeholder_val(config, context.log):
            is_list = stated_path.lower().endswith(".txt")
            candidates = source.list_files(".txt") if is_list else sorted(directories)
            paths = resolve_config_path(stated_path, config.path, candidates, source)
            if not paths and split != "test":  # Roboflow states a test split even if it has none.
                context.log.repair(config.path, "split path not found, and ignored", stated_path)
            for path in paths:
                (by_list if is_list else by_directory)[path].append(split)
    assigned = []
    for sample in samples:
        splits = next(filter(None, map(by_directory.get, sample.image.parents)), None)
        copies = [dataclasses.replace(sample, split=split) for split in dict.fromkeys(splits or ())]
        assigned += copies or [sample]
    if by_directory and not by_list:
        return assigned
    return apply_split_lists(assigned, context, by_list)


def _drop_placeholder_val(config: YoloConfig, log: ConversionLog) -> list[tuple[str, str]]:
    """Ultralytics requires a val path, so the config of a dataset without val repeats train's."""
    train, val = ({path for s, path in config.splits if s == name} for name in ("train", "val"))
    if not val or val != train:
        return config.splits
    log.repair(config.path, "val repeats all of train, so the two were joined")
    return [(split, path) for split, path in config.splits if split != "val"]
