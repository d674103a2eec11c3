"""Resolution of the entries of multi-image annotation files to samples."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ctx_tf.data.conversion.image_index import IMAGE_NOT_FOUND, ImageReference
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.split_lists import apply_split_lists
from ctx_tf.data.conversion.samples import Instance, Sample

NOT_AN_OBJECT = "shape that is not an object"


@dataclasses.dataclass(slots=True)
class ImageEntry:
    """The objects of one image, before its stated path is resolved to a file."""

    annotation: Path
    stated_path: str
    instances: list[Instance] = dataclasses.field(default_factory=list)
    split: str | None = None  # as the entry states it; file and directory names apply otherwise
    stated_size: tuple[float, float] | None = None  # width, height
    normalized: bool = False
    is_sidecar: bool = False  # The annotation file describes only this image.
    is_partial: bool = False  # The file may list more objects under another spelling of the path.


def resolve_entries(entries: Sequence[ImageEntry], context: ReaderContext) -> list[Sample]:
    """Returns one sample for each image and split, with split lists applied.

    Several files may describe one image, as a project file and its export do. They must agree,
    except that an entry with no objects or no split yields to one that has them.
    """
    source, log = context.source, context.log
    references = [ImageReference(e.annotation, e.stated_path, e.is_sidecar) for e in entries]
    images = context.index.resolve_references(references, log)
    by_image: dict[Path, dict[str | None, Sample]] = collections.defaultdict(dict)
    conflicts: dict[tuple[Path, Path], Path] = {}
    for entry, image in zip(entries, images, strict=True):
        path = entry.annotation
        if image is None:
            log.omit(path, IMAGE_NOT_FOUND, entry.stated_path)
            continue
        split = entry.split or source.split(path.parent if entry.is_sidecar else path)
        split = split or source.split(image.parent)
        sample = Sample(
            path, image, entry.instances, split, image.stem, entry.stated_size, entry.normalized
        )
        previous = by_image[image].setdefault(split, sample)
        if not previous.instances:
            by_image[image][split] = sample
        elif previous is not sample and previous.annotation == path and entry.is_partial:
            previous.instances += sample.instances
        elif previous is not sample and sample.instances and _differ_in_objects(previous, sample):
            if previous.annotation == path:
                log.omit(path, "second entry of one image", entry.stated_path)
            else:
                conflicts.setdefault((path, previous.annotation), image)
    for (path, other_path), image in conflicts.items():
        conflict = f"it and {log.name(other_path)} give {log.name(image)} different objects"
        log.problem(path, f"{conflict}. Remove one of the files, or merge them.")
    samples = [
        sample
        for by_split in by_image.values()
        for split, sample in by_split.items()
        if split or len(by_split) == 1
    ]
    return apply_split_lists(samples, context)


def _differ_in_objects(first: Sample, second: Sample) -> bool:
    first_objects, second_objects = (
        sorted((i.name, [round(value, 3) for value in i.box]) for i in sample.instances)
        for sample in (first, second)
    )
    return first_objects != second_objects
