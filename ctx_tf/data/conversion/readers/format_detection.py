"""Detection of the formats in a source, and merging of their labels."""

import collections
import dataclasses
import functools
import os
from pathlib import Path

from ctx_tf.data.conversion.image_index import ImageIndex
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers import class_naming
from ctx_tf.data.conversion.readers.class_field import DEFAULT_CLASS, NO_CLASS_NAMES
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.mask_files import find_mask_files
from ctx_tf.data.conversion.readers.parsing import read_head
from ctx_tf.data.conversion.readers.registry import (
    Reader,
    get_reader,
    list_readers,
)
from ctx_tf.data.conversion.samples import Box, Labels
from ctx_tf.data.conversion.source import Source
from ctx_tf.utils.errors import UserError

_MAX_LISTED_SUFFIXES = 4


@dataclasses.dataclass(frozen=True, eq=False)
class _ReaderResult:
    reader: Reader
    labels: Labels
    log: ConversionLog

    @functools.cached_property
    def labelled_images(self) -> set[Path]:
        """The images with at least one object."""
        return {sample.image for sample in self.labels.samples if sample.instances}

    @functools.cached_property
    def has_classes(self) -> bool:
        """False if there is no object, or if the files state the class of none."""
        names = class_naming.list_class_names(self.labels)
        if any(entry.cause == NO_CLASS_NAMES for entry in self.log.repairs):
            names.discard(DEFAULT_CLASS)
        return bool(names)


def read_labels(
    source: Source, log: ConversionLog, format_name: str | None = None
) -> tuple[str, Labels]:
    """Returns the display names of the formats that were read, and their labels.

    With `format_name`, only that reader runs. Otherwise the format that labels the most images is
    the primary one, and the others add only the images that it lacks: users keep exports beside
    the original, and change formats during a project.
    """
    readers = [get_reader(format_name.strip().lower())] if format_name else list_readers()
    for path in source.skipped_prelabels:
        log.omit(path, "pre-labels of predict; once corrected, give them as their own --data")
    mask_files = find_mask_files(source)
    context = ReaderContext(
        source,
        ImageIndex(source, mask_files),
        log,
        is_format_forced=bool(format_name),
        mask_files=mask_files,
    )
    results = _run_readers(readers, context)
    if scored_paths := _select_scored_labels(results, context):
        context = dataclasses.replace(
            context, accepted_scored_paths=scored_paths, skipped_scored_paths=set()
        )
        results = _run_readers(readers, context)
    for path in context.skipped_scored_paths:
        log.omit(path, "scored detections, which are not ground truth")

    if not any(result.labelled_images for result in results):
        for result in results:
            log.extend(result.log)
        log.raise_problems()
        raise UserError(_describe_missing_labels(results, context))
    used_results, labels = _merge_results(results, context)
    _check_pixel_units(labels, log)
    if labels.tables and class_naming.has_only_class_numbers(labels):
        log.repair(log.root, "classes named by their numbers; a classes.txt can name YOLO's")
    read_images = {sample.image for sample in labels.samples}
    for image in context.index.images:
        if image not in read_images:
            log.omit(image, "image with no annotation")
    return " and ".join(result.reader.display_name for result in used_results), labels


def _run_readers(readers: list[Reader], context: ReaderContext) -> list[_ReaderResult]:
    results = [_run_reader(reader, context) for reader in readers if not reader.is_fallback]
    if not any(result.labelled_images for result in results):
        results += [_run_reader(reader, context) for reader in readers if reader.is_fallback]
    return results


def _run_reader(reader: Reader, context: ReaderContext) -> _ReaderResult:
    log = ConversionLog(context.source.root)
    try:
        return _ReaderResult(reader, reader.read(dataclasses.replace(context, log=log)), log)
    except UserError:
        raise
    except Exception as error:
        error.add_note(
            f"This is a bug in the {reader.display_name} reader, not an error in the dataset. "
            "If the dataset has another format, --format runs only the reader of that format."
        )
        raise


def _select_scored_labels(results: list[_ReaderResult], context: ReaderContext) -> set[Path]:
    """Returns the skipped detections that serve as labels, because there are no others.

    That is all of them, or those of the train split if only val and test have ground truth.
    """
    splits = {s.split for result in results for s in result.labels.samples if s.instances}
    if not splits and not any(result.log.problems for result in results):
        return set(context.skipped_scored_paths)
    if splits and splits <= {"val", "test"}:
        return {p for p in context.skipped_scored_paths if context.source.split(p) == "train"}
    return set()


def _merge_results(
    results: list[_ReaderResult], context: ReaderContext
) -> tuple[list[_ReaderResult], Labels]:
    """Returns the results that contribute images, the primary one first, and their labels."""
    log = context.log
    numbered = [r for r in results if class_naming.has_only_class_numbers(r.labels)]
    named = [r for r in results if r.labelled_images and r not in numbered]
    superseded = [result for result in results if _is_superseded(result, results)]
    # The sort is stable, so a tie goes to class names and then to the reader's priority.
    primary, *others = sorted(
        results, key=lambda r: (r in superseded, -len(r.labelled_images), r in numbered)
    )
    labels = Labels(list(primary.labels.samples))
    used = [primary]
    unused: list[_ReaderResult] = []
    for other in others:
        annotated = {s.image for s in labels.samples if s.instances or s.annotation != s.image}
        new_images = set() if other in superseded else other.labelled_images - annotated
        (used if new_images else unused).append(other)
        labels.samples = [s for s in labels.samples if s.image not in new_images]
        labels.samples += [s for s in other.labels.samples if s.image in new_images]

    for result in used:
        if named and result in numbered:
            _name_classes(result, max(named, key=lambda r: len(r.labelled_images)), used, log)
        labels.tables += result.labels.tables
        log.extend(result.log)
    # An invalid file of another format matters only if it may be the dataset's ground truth.
    is_mostly_unlabelled = 2 * len(labels.samples) < len(context.index.images)
    for result in unused:
        if result.labelled_images:
            names = result.reader.display_name, primary.reader.display_name
            cause = "{} labels of images that {} labels too".format(*names)
            detail = f"{len(result.labelled_images)} images"
            log.omit(result.labels.samples[0].annotation, cause, detail)
        if is_mostly_unlabelled and not result.labelled_images:
            log.problems += result.log.problems
        else:
            for problem in result.log.problems:
                log.omit(log.root, "unreadable file of another format", problem)
    return used, labels


def _is_superseded(result: _ReaderResult, results: list[_ReaderResult]) -> bool:
    """Whether `result` has no classes, and a format with classes labels half of its images."""
    return not result.has_classes and any(
        other.has_classes
        and 2 * len(result.labelled_images & other.labelled_images) >= len(result.labelled_images)
        for other in results
    )


def _name_classes(
    numbered: _ReaderResult, named: _ReaderResult, used: list[_ReaderResult], log: ConversionLog
) -> None:
    """Replaces class numbers with names. Logs a problem if the dataset would mix the two."""
    names = class_naming.match_class_names(numbered.labels, named.labels)
    unnamed = class_naming.list_class_names(numbered.labels) - names.keys()
    if unnamed and named in used:
        if unnamed <= class_naming.list_class_names(named.labels):
            return  # The names are numbers too.
        log.problem(
            numbered.labels.samples[0].annotation,
            f"the {numbered.reader.display_name} labels have class numbers but no names, and "
            f"class {min(unnamed)} matches no class of the {named.reader.display_name} labels. Add "
            "the names (classes.txt for YOLO), or choose one format with --format.",
        )
    elif names:
        class_naming.rename_classes(numbered.labels, names)
        log.repair(log.root, f"class names taken from the {named.reader.display_name} labels")


def _check_pixel_units(labels: Labels, log: ConversionLog) -> None:
    """Checks each file separately, because splits may come from different exporters."""
    boxes_by_file: dict[Path, list[Box]] = collections.defaultdict(list)
    for sample in labels.samples:
        if not sample.normalized:
            boxes_by_file[sample.annotation] += [instance.box for instance in sample.instances]
    for path, boxes in boxes_by_file.items():
        if all(max(box) <= 1.05 for box in boxes) and any(v % 1 for box in boxes for v in box):
            cause = "every box lies within one pixel. This format needs pixels, not fractions."
            log.problem(path, cause)


def _describe_missing_labels(results: list[_ReaderResult], context: ReaderContext) -> str:
    source, log = context.source, context.log
    if log.omissions:
        first = log.omissions[0]
        return f"{source.root} holds no image with an object ({first.file}: {first.cause})."
    if any(result.labels.samples for result in results):
        return f"The annotations in {source.root} hold no object."
    expected = results[0].reader.display_name if context.is_format_forced else "a supported format"
    format_names = ", ".join(reader.name for reader in list_readers())
    advice = "Give the directory that holds both the images and their labels"
    if archives := source.list_files(".zip"):
        advice = f"Extract {log.name(archives[0])} if it holds the labels"
    return (
        f"Found no annotations in {expected} in {source.root}, which has "
        f"{_describe_files(context)}. The supported formats are {format_names}. {advice}, or "
        "choose a format with --format."
    )


def _describe_files(context: ReaderContext) -> str:
    """Counts the files by suffix, and quotes the start of a file of the most frequent one."""
    images = set(context.source.images)
    by_suffix = collections.defaultdict(list)
    for path in context.source.files:
        if path not in images:
            by_suffix[path.suffix.lower() or "suffix-less"].append(path)
    groups = sorted(by_suffix.items(), key=lambda item: -len(item[1]))[:_MAX_LISTED_SUFFIXES]
    counts = [f"{len(paths):,} {suffix} file{'s' * (len(paths) > 1)}" for suffix, paths in groups]
    description = ", ".join([f"{len(images):,} images", *counts])
    if not groups:
        return f"{description} and no other file"
    example = groups[0][1][0]
    start = " ".join(read_head(example).split())[:60] if os.access(example, os.R_OK) else ""
    quote = f' starts with "{start}"' if start and start.isprintable() else ", for example"
    return f"{description} ({context.log.name(example)}{quote})"
