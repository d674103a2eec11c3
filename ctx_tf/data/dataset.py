"""A converted dataset: a directory of TFRecord shards, described by its dataset.json."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ctx_tf.images.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.stored_formats import read_versioned_json, report_corruption

FORMAT_VERSION = 1
MANIFEST = "dataset.json"
CONTACT_SHEET = "contact_sheet.jpg"
SHARD_NAME = re.compile(r"(train|val|test)-\d{5}-of-\d{5}\.tfrecord")
ALL_SPLITS = "all"  # The split name that selects every image.
# The cause of the repair that records an automatic split. Stored datasets are recognized by it.
AUTOMATIC_VAL_CAUSE = "no val split, so one was drawn"

_ADVICE = "Convert again."


@dataclasses.dataclass(frozen=True)
class SplitInfo:
    pictures: int  # The number of images.
    objects: int
    max_objects: int  # In one image.
    masks: int  # The number of objects that have one.
    shards: int = 1
    class_objects: tuple[int, ...] = ()  # The number of objects of each class.

    def count_shard_records(self) -> list[int]:
        return divide_among_shards(self.pictures, self.shards)

    def to_json(self) -> dict[str, Any]:
        return {
            "pictures": self.pictures,
            "objects": self.objects,
            "max_objects": self.max_objects,
            "masks": self.masks,
            "shards": self.shards,
            "class_objects": list(self.class_objects),
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> SplitInfo:
        return cls(
            pictures=document["pictures"],
            objects=document["objects"],
            max_objects=document["max_objects"],
            masks=document["masks"],
            shards=document["shards"],
            class_objects=tuple(document["class_objects"]),
        )


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Label i is `classes[i - 1]`, which the source calls `category_ids[i - 1]`."""

    path: Path
    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    splits: dict[str, SplitInfo]
    fingerprint: str  # A digest of the classes and the records.
    pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT  # How the images became 8-bit RGB.
    has_own_splits: bool = True  # False if the source named no split, or only train.
    has_automatic_val: bool = False  # True if the conversion took val out of train.
    # Whether the source had images that `pixel_format.bit_depth` and `.alpha` apply to.
    has_16_bit_images: bool = False
    has_transparent_images: bool = False

    @classmethod
    def load(cls, path: Path) -> Dataset:
        manifest = read_manifest(path)
        with report_corruption(path / MANIFEST, _ADVICE):
            splits = {name: SplitInfo.from_json(x) for name, x in manifest["splits"].items()}
            repairs = manifest.get("repairs", [])
            has_automatic_val = any(entry["cause"] == AUTOMATIC_VAL_CAUSE for entry in repairs)
            # What a manifest lacks follows from its repairs, which name each image's Pillow mode.
            modes = {entry["detail"].rpartition(", ")[2] for entry in repairs}
            return cls(
                path=path,
                classes=tuple(manifest["classes"]),
                category_ids=tuple(manifest["category_ids"]),
                splits=splits,
                fingerprint=manifest["fingerprint"],
                pixel_format=PixelFormat.from_json(manifest.get("pixel_format")),
                has_own_splits="test" in splits or ("val" in splits and not has_automatic_val),
                has_automatic_val=has_automatic_val,
                has_16_bit_images=manifest.get(
                    "has_16_bit_images", bool(modes & {"I;16", "I;16B"})
                ),
                has_transparent_images=manifest.get(
                    "has_transparent_images", bool(modes & {"LA", "RGBA"})
                ),
            )

    def resolve_split(self, split: str) -> list[str]:
        """Returns the stored splits that `split` selects: itself, or every one for "all"."""
        if split == ALL_SPLITS:
            return list(self.splits)
        if split not in self.splits:
            raise UserError(f"{self.path} has no {split} split, only {', '.join(self.splits)}.")
        return [split]

    def get_split_info(self, split: str) -> SplitInfo:
        infos = [self.splits[name] for name in self.resolve_split(split)]
        class_counts = itertools.zip_longest(*(info.class_objects for info in infos), fillvalue=0)
        return SplitInfo(
            pictures=sum(info.pictures for info in infos),
            objects=sum(info.objects for info in infos),
            max_objects=max(info.max_objects for info in infos),
            masks=sum(info.masks for info in infos),
            shards=sum(info.shards for info in infos),
            class_objects=tuple(map(sum, class_counts)),
        )

    def list_files(self, split: str) -> list[Path]:
        """Returns the split's shards, and checks that they exist."""
        paths = [
            path
            for name in self.resolve_split(split)
            for path in get_shard_paths(self.path, name, self.splits[name].shards)
        ]
        for path in paths:
            if not path.is_file():
                raise UserError(f"{path} is missing. {_ADVICE}")
        return paths

    def matches_pixel_format(self, pixel_format: PixelFormat) -> bool:
        """Whether a conversion with `pixel_format` would store the same pixels."""
        return (
            not self.has_16_bit_images or self.pixel_format.bit_depth == pixel_format.bit_depth
        ) and (not self.has_transparent_images or self.pixel_format.alpha == pixel_format.alpha)


def merge_pixel_formats(datasets: Sequence[Dataset]) -> PixelFormat:
    """Returns the pixel format for a model that is trained on all of `datasets`."""
    depths = [x.pixel_format.bit_depth for x in datasets if x.has_16_bit_images]
    backgrounds = {x.pixel_format.alpha for x in datasets if x.has_transparent_images} - {"drop"}
    alpha = "gray" if len(backgrounds) > 1 else next(iter(backgrounds), "drop")
    return PixelFormat(max(depths, default=16), alpha)


def divide_among_shards(record_count: int, shard_count: int) -> list[int]:
    """Returns the records of each shard. Stored datasets depend on this division."""
    size, remainder = divmod(record_count, shard_count)
    return [size + (index < remainder) for index in range(shard_count)]


def get_shard_paths(directory: Path, split: str, count: int) -> list[Path]:
    return [directory / f"{split}-{index:05d}-of-{count:05d}.tfrecord" for index in range(count)]


def is_dataset_file(name: str) -> bool:
    """Whether a conversion writes a file of this name."""
    return name in (MANIFEST, CONTACT_SHEET) or bool(SHARD_NAME.fullmatch(name))


def is_converted_dataset(directory: Path) -> bool:
    """Whether `directory` is meant as a conversion. Users name COCO files dataset.json too."""
    if not (directory / MANIFEST).is_file():
        return False
    with (directory / MANIFEST).open("rb") as file:
        prefix = file.read(256)
    return b'"format_version"' in prefix or any(
        SHARD_NAME.fullmatch(path.name) for path in directory.iterdir()
    )


def read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / MANIFEST
    if not path.is_file():
        raise UserError(f"{directory} is not a converted dataset: it has no {MANIFEST}.")
    return read_versioned_json(path, FORMAT_VERSION, _ADVICE)
