"""Converts a directory of labelled images into TFRecords, atomically."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from ctx_tf.data.conversion.archive import extract_archives
from ctx_tf.data.conversion.automatic_split import PreviousSplit, select_val_samples
from ctx_tf.data.conversion.classes import collect_classes
from ctx_tf.data.conversion.contact_sheet import ContactSheet
from ctx_tf.data.conversion.coordinate_frames import infer_frames
from ctx_tf.data.conversion.log import ConversionLog, escape_surrogates
from ctx_tf.data.conversion.output import check_replaceable, replace_dataset
from ctx_tf.data.conversion.readers.format_detection import read_labels
from ctx_tf.data.conversion.readers.registry import get_annotation_suffixes
from ctx_tf.data.conversion.sample_images import (
    compute_thumbnails,
    inspect_samples,
    resolve_pixel_format,
)
from ctx_tf.data.conversion.samples import Sample
from ctx_tf.data.conversion.source import Source
from ctx_tf.data.conversion.source_digests import SourceSnapshot, is_source_unchanged
from ctx_tf.data.conversion.split_assignment import Splits, assign_splits
from ctx_tf.data.conversion.summary import log_summary
from ctx_tf.data.conversion.writer import SplitWriter
from ctx_tf.data.dataset import (
    ALL_SPLITS,
    CONTACT_SHEET,
    FORMAT_VERSION,
    MANIFEST,
    Dataset,
    is_converted_dataset,
    read_manifest,
)
from ctx_tf.images.decoding import ignore_size_warning
from ctx_tf.images.pixel_format import PixelFormat
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import write_json
from ctx_tf.utils.stored_formats import report_corruption


def convert_dataset(
    data: Path,
    output: Path,
    format_name: str | None = None,
    pixel_format: PixelFormat | None = None,
) -> Dataset:
    """Converts a directory or a zip archive.

    Args:
        data: The source.
        output: A new or empty directory, or an earlier conversion. If that conversion split the
            same source automatically, its images stay in their splits.
        format_name: The annotation format. None detects it.
        pixel_format: How 16-bit and transparent images are stored. None infers it.
    """
    return _convert_source(Source(data), output, format_name, pixel_format, previous=output)


def prepare_dataset(data: Path, cache: Path, pixel_format: PixelFormat | None = None) -> Dataset:
    """Returns an up-to-date conversion of `data`. Concurrent processes convert once.

    Args:
        data: A source, or a conversion whose source has not changed.
        cache: The directory for the conversion, if one is needed.
        pixel_format: That of the model that will read the dataset. None infers it from the images.
    """
    format_name, previous = None, cache
    if is_converted_dataset(data):
        dataset = Dataset.load(data)
        source, format_name = _find_unchanged_source(data)
        if pixel_format is None or dataset.matches_pixel_format(pixel_format):
            return dataset
        if source is None:
            raise UserError(
                f"{data} was converted with the pixel format {dataset.pixel_format.to_json()}, but "
                f"the model needs {pixel_format.to_json()}. Pass the original images as --data."
            )
        previous = data
    else:
        source = Source(data)
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache.with_name(f".{cache.name}.lock")):
            cached = _load_if_current(cache, source, pixel_format)
            return cached or _convert_source(source, cache, format_name, pixel_format, previous)
    except OSError as error:
        raise UserError(f"Cannot convert {data} into {cache}: {error}") from error


def _convert_source(
    source: Source,
    output: Path,
    format_name: str | None,
    pixel_format: PixelFormat | None,
    previous: Path,
) -> Dataset:
    """`previous` may hold an earlier conversion, whose automatic split is then kept."""
    target = output.resolve()
    if target == source.path:
        raise UserError(f"{output} is the source itself. Choose another output directory.")
    try:
        check_replaceable(target)
        snapshot = SourceSnapshot(source, get_annotation_suffixes())
        with ignore_size_warning(), extract_archives(source, target) as files:
            log = ConversionLog(files.root)
            previous_split = previous if _is_conversion_of(previous, source) else None
            detected_format, writer, splits = _plan_conversion(
                files, log, format_name, pixel_format, previous_split
            )
            images = writer.images
            source_json = {
                "path": escape_surrogates(str(source.path)),
                "relative_path": escape_surrogates(os.path.relpath(source.path, target)),
                "format": detected_format,
                "requested_format": format_name,
                "is_archive": bool(source.archives),
                **snapshot.to_json(
                    {sample.annotation for sample in images},
                    {x.image: info.digest for x, info in images.items() if not x.embedded},
                ),
            }
            with replace_dataset(target) as stage:
                _write_dataset(stage, writer, splits, source_json)
    except OSError as error:
        raise UserError(f"Cannot convert {source.path} into {output}: {error}") from error
    dataset = Dataset.load(output)
    log_summary(dataset, log)
    logger.info(f"Wrote {output}. Check the boxes in {output / CONTACT_SHEET}.")
    return dataset


def _plan_conversion(
    source: Source,
    log: ConversionLog,
    format_name: str | None,
    requested_pixel_format: PixelFormat | None,
    previous: Path | None,
) -> tuple[str, SplitWriter, Splits]:
    """Reads and validates everything, so that all problems are known before anything is written."""
    detected_format, labels = read_labels(source, log, format_name)
    logger.info(f"Format: {detected_format}. Images: {len({x.image for x in labels.samples}):,}.")
    images = inspect_samples(labels.samples, log)
    frames = infer_frames(images, log)
    for split in ("train", "val"):
        members = [sample for sample in labels.samples if sample.split == split]
        if members and not log.problems and not any(sample in images for sample in members):
            log.problem(members[0].image, f"corrupt, as is every image of {split}")
    log.raise_problems()
    pixel_format = resolve_pixel_format(images, requested_pixel_format, log)

    def select_val(samples: Sequence[Sample]) -> Collection[Sample]:
        names = {sample: log.name(sample.image) for sample in samples}
        thumbnails = compute_thumbnails(samples, images, pixel_format)
        return select_val_samples(names, images, thumbnails, PreviousSplit(previous))

    splits = assign_splits({x: info.digest for x, info in images.items()}, select_val, log)
    if not any(sample.instances for samples in splits.values() for sample in samples):
        first = min(log.omissions, default=None)
        example = f" ({first.file}: {first.cause})" if first else ""
        raise UserError(f"{source.root} holds no usable image with an object{example}.")
    writer = SplitWriter(collect_classes(labels, log), images, frames, pixel_format, log)
    return detected_format, writer, splits


def _write_dataset(
    directory: Path, writer: SplitWriter, splits: Splits, source_json: Mapping[str, Any]
) -> None:
    classes, log, images = writer.classes, writer.log, writer.images.values()
    contact_sheet = ContactSheet(classes.names, list(splits))
    infos, digests = {}, {}
    for name, samples in splits.items():
        infos[name], digests[name] = writer.write(directory, name, samples, contact_sheet)
    if not any(info.objects for info in infos.values()):
        raise UserError(f"No box in {log.root} covers any part of its image.")
    contact_sheet.save(directory / CONTACT_SHEET)
    manifest = {
        "format_version": FORMAT_VERSION,
        "classes": classes.names,
        "category_ids": classes.category_ids,
        "splits": {name: info.to_json() for name, info in infos.items()},
        "fingerprint": hashlib.sha256(json.dumps([classes.names, digests]).encode()).hexdigest(),
        "pixel_format": writer.pixel_format.to_json(),
        "has_16_bit_images": any(info.bit_depth for info in images),
        "has_transparent_images": any(info.alpha_losses for info in images),
        "source": source_json,
        "repairs": [entry.to_json() for entry in sorted(log.repairs)],
        "omissions": [entry.to_json() for entry in sorted(log.omissions)],
    }
    write_json(directory / MANIFEST, manifest)


def _read_source_json(conversion: Path) -> dict[str, Any]:
    return read_manifest(conversion).get("source", {})


def _is_conversion_of(conversion: Path, source: Source) -> bool:
    """Compares only the last component of the paths, since sources are moved and copied."""
    try:
        stored_path = _read_source_json(conversion).get("path", "")
    except UserError:
        return False
    return Path(stored_path).name == escape_surrogates(source.path.name)


def _find_unchanged_source(conversion: Path) -> tuple[Source | None, str | None]:
    """Returns a conversion's source, or None if its images are gone, and the requested format.

    A source that was copied along with the conversion takes priority over the original.
    """
    with report_corruption(conversion / MANIFEST, "Convert again."):
        stored = _read_source_json(conversion)
        if "path" not in stored:
            return None, None
        original = Path(stored["path"])
        copy = Path(os.path.normpath(conversion.resolve() / stored.get("relative_path", original)))
        path = next((x for x in (copy, original) if x.name == original.name and x.exists()), None)
        source = Source(path) if path else None
        if source is None or not (source.has_unpacked_images() or _is_archived(source, stored)):
            return None, None
        if not is_source_unchanged(source, stored):
            raise UserError(
                f"{source.path} has changed since it was converted into {conversion}. "
                "Run --mode=convert on it again, or pass the source itself as --data."
            )
        return source, stored.get("requested_format")


def _is_archived(source: Source, stored: Mapping[str, Any]) -> bool:
    """A backup that remains after the images were deleted is not the source."""
    return bool(source.archives and stored.get("is_archive"))


def _load_if_current(
    cache: Path, source: Source, pixel_format: PixelFormat | None
) -> Dataset | None:
    """Returns the conversion in `cache` if it is complete, up to date and in `pixel_format`."""
    try:
        dataset = Dataset.load(cache)
        dataset.list_files(ALL_SPLITS)
        if pixel_format and not dataset.matches_pixel_format(pixel_format):
            return None
        with report_corruption(cache / MANIFEST):
            return dataset if is_source_unchanged(source, _read_source_json(cache)) else None
    except UserError:
        return None
