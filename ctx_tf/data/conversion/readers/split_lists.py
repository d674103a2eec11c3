"""Splits given as lists of images: VOC's ImageSets, and the train.txt of Darknet and CVAT."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ctx_tf.data.conversion.image_index import (
    IMAGE_NOT_FOUND,
    ImageIndex,
    ImageReference,
    get_file_name,
    normalize_name,
    normalize_stem,
)
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.parsing import read_head, read_lines
from ctx_tf.data.conversion.samples import Sample
from ctx_tf.data.conversion.splits import infer_split, is_split_name

NO_LABEL_FILE = "image with no label file read as having no objects"
_NUMBERED_STEM = re.compile(r"(\D+?)[_ -]?(\d{1,2})")  # test1, but not the year of test2017
_MAX_UNCONFIRMED_BYTES = 2**24  # A larger file is read only if most of its head names images.


@dataclasses.dataclass(frozen=True)
class SplitList:
    path: Path
    split: str  # "train", "val" or "test"
    image_paths: list[str]  # as the file states them


type SplitListReader = Callable[[ReaderContext], Iterable[SplitList]]

_SPLIT_LIST_READERS: list[SplitListReader] = []


def register_split_list_reader(read: SplitListReader) -> SplitListReader:
    """Registers another source of splits. It is used if no directory or text list names one."""
    _SPLIT_LIST_READERS.append(read)
    return read


def apply_split_lists(
    samples: list[Sample],
    context: ReaderContext,
    configured_lists: Mapping[Path, list[str]] | None = None,
) -> list[Sample]:
    """Returns `samples` with the splits that lists assign; a sample in two splits is copied.

    `configured_lists` maps the text lists that a config names to their splits, and replaces the
    search by file name. A listed image without an annotation file has no objects, unless no
    image of its list has an annotation file.
    """
    if not samples:
        return samples
    if configured_lists:
        split_lists = _read_text_lists(configured_lists, context)
    else:
        split_lists = _find_text_lists(samples, context)
    if not split_lists and not any(sample.split for sample in samples):
        split_lists = [entry for read in _SPLIT_LIST_READERS for entry in read(context)]

    by_image = {sample.image: sample for sample in samples}
    by_annotation = {
        (sample.annotation.parent.parent, normalize_name(sample.annotation.stem)): sample
        for sample in samples
    }
    assignments: dict[Path, dict[str, Sample]] = collections.defaultdict(dict)
    # VOC's trainval is the union of train and val, so it comes last and adds only other images.
    for split_list in sorted(split_lists, key=_is_trainval):
        listed_samples = _resolve_list(split_list, by_image, by_annotation, context)
        if all(sample.annotation == sample.image for sample in listed_samples):
            continue
        for sample in listed_samples:
            if sample.image not in by_image:
                by_image[sample.image] = sample
                context.log.repair(sample.image, NO_LABEL_FILE)
            if not (_is_trainval(split_list) and "val" in assignments[sample.image]):
                assignments[sample.image][split_list.split] = sample
    return [sample for sample in samples if sample.image not in assignments] + [
        dataclasses.replace(sample, split=split)
        for by_split in assignments.values()
        for split, sample in by_split.items()
    ]


def _is_trainval(split_list: SplitList) -> bool:
    return "trainval" in normalize_name(split_list.path.stem)


def _resolve_list(
    split_list: SplitList,
    by_image: Mapping[Path, Sample],
    by_annotation: Mapping[tuple[Path, str], Sample],
    context: ReaderContext,
) -> list[Sample]:
    """An entry names an image, or else an annotation file in a directory near the list."""
    path, stated_paths = split_list.path, split_list.image_paths
    references = [ImageReference(path, stated_path) for stated_path in stated_paths]
    images = context.index.resolve_references(references, context.log)
    samples = []
    for stated_path, image in zip(stated_paths, images, strict=True):
        if image:
            samples.append(by_image.get(image) or Sample(image, image, [], None, image.stem))
            continue
        stem = normalize_stem(get_file_name(stated_path))
        candidates = (by_annotation.get((parent, stem)) for parent in path.parents)
        if sample := next(filter(None, candidates), None):
            samples.append(sample)
        else:
            context.log.omit(path, IMAGE_NOT_FOUND, stated_path)
    return samples


def _read_text_lists(splits: Mapping[Path, list[str]], context: ReaderContext) -> list[SplitList]:
    split_lists = []
    for path, split_names in splits.items():
        with context.log.reading(path):
            image_paths = [_parse_entry(line, context.index) for line in read_lines(path)]
            split_lists += [SplitList(path, split, image_paths) for split in split_names]
    return split_lists


def _parse_entry(line: str, index: ImageIndex) -> str:
    """An image path may contain spaces, or be followed by more columns."""
    first_column = line.split()[0]
    return first_column if index.has_image(first_column) and not index.has_image(line) else line


def _find_text_lists(samples: list[Sample], context: ReaderContext) -> list[SplitList]:
    """Ignores the lists of VOC's other tasks, which are siblings of ImageSets/Main."""
    annotations = {sample.annotation for sample in samples}
    stems = {normalize_name(path.stem) for s in samples for path in (s.annotation, s.image)}

    def is_known_entry(line: str) -> bool:
        entry = _parse_entry(line, context.index)
        return context.index.has_image(entry) or normalize_stem(get_file_name(entry)) in stems

    def is_image_list(path: Path) -> bool:
        """Excludes a log such as train.txt. The head of a list may name only missing images."""
        lines = [line for line in read_head(path).splitlines() if line.strip()]
        known_count = sum(map(is_known_entry, lines))
        if 2 * known_count > len(lines):
            return True
        if path.stat().st_size > _MAX_UNCONFIRMED_BYTES:
            return False
        return known_count > 0 or all(len(line.split()) == 1 and line.isascii() for line in lines)

    paths = []
    for path in context.source.list_files(".txt"):
        with context.log.reading(path):
            if is_split_name(path.stem) and path not in annotations and is_image_list(path):
                paths.append(path)
    main_directories = {path.parent for path in paths if normalize_name(path.parent.name) == "main"}
    image_sets = {directory.parent for directory in main_directories}
    splits = {
        path: [split]
        for path in paths
        if (path.parent in main_directories or path.parent.parent not in image_sets)
        and (split := infer_split([path.stem]))
    }
    by_directory = collections.defaultdict(list)
    for split_list in _read_text_lists(splits, context):
        by_directory[split_list.path.parent].append(split_list)
    return [kept for group in by_directory.values() for kept in _drop_alternatives(group, context)]


def _drop_alternatives(split_lists: list[SplitList], context: ReaderContext) -> list[SplitList]:
    """Drops the numbered lists of one directory that are alternative splits and not shards.

    test1.txt is an alternative if test.txt exists. Numbered lists are cross-validation folds if
    they put one image into two splits; the lowest number is then kept.
    """
    stems = [normalize_name(split_list.path.stem) for split_list in split_lists]
    kept: dict[Path, SplitList] = {}
    numbers: dict[Path, int] = {}
    for split_list, stem in zip(split_lists, stems, strict=True):
        match = _NUMBERED_STEM.fullmatch(stem)
        if not match or match[1] not in stems:
            kept[split_list.path] = split_list
            if match:
                numbers[split_list.path] = int(match[2])
    splits_by_image = collections.defaultdict(set)
    for split_list in kept.values():
        for image_path in () if _is_trainval(split_list) else split_list.image_paths:
            splits_by_image[image_path].add(split_list.split)
    if any(len(splits_by_image[image]) > 1 for path in numbers for image in kept[path].image_paths):
        first_number = min(numbers.values())
        kept = {p: kept[p] for p in kept if numbers.get(p, first_number) == first_number}
    for split_list in split_lists:
        if split_list.path not in kept:
            context.log.omit(split_list.path, "list of an alternative split")
    return list(kept.values())
