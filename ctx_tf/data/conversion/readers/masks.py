"""Mask images as the only labels: one value for each object, or one value for each class."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.image_index import IMAGE_NOT_FOUND
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.class_field import DEFAULT_CLASS, NO_CLASS_NAMES
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.label_maps import (
    EIGHT_NEIGHBORS,
    Window,
    clear_void,
    find_border_value,
    iterate_values,
    read_label_map,
)
from ctx_tf.data.conversion.readers.mask_files import MaskFile
from ctx_tf.data.conversion.readers.mask_statistics import (
    FORMAT_CHOICE,
    check_values_are_objects,
    compute_statistics,
)
from ctx_tf.data.conversion.readers.parsing import parse_class_name, read_lines
from ctx_tf.data.conversion.readers.registry import register_reader
from ctx_tf.data.conversion.readers.shapes import paste_mask_patch
from ctx_tf.data.conversion.readers.split_lists import apply_split_lists
from ctx_tf.data.conversion.samples import Instance, Labels, Sample

_PROBED_MASK_COUNT = 16


@register_reader("masks", display_name="instance masks", suffixes=[], is_fallback=True)
def read_instance_masks(context: ReaderContext) -> Labels:
    """Reads each value of a mask as one object. A semantic mask beside it gives the classes."""
    log = context.log
    masks = _find_paired_masks(context)
    class_maps = {mask.image: path for path, mask in masks.items() if mask.is_semantic}
    if not (instance_masks := {p: mask for p, mask in masks.items() if not mask.is_semantic}):
        if masks and not context.is_format_forced:
            log.problem(next(iter(masks)), f"its name marks it as a semantic mask. {FORMAT_CHOICE}")
            return Labels()
        instance_masks, class_maps = masks, {}
    class_names = _read_class_names(context) if class_maps else {}
    samples: dict[Path, Sample] = {}
    statistics = []
    for path, label_map in _iterate_label_maps(instance_masks, log):
        mask = masks[path]
        with log.reading(path):
            label_map = clear_void(label_map, must_touch_object=True)
            sample = _get_sample(samples, path, mask, label_map, context)
            regions = list(iterate_values(label_map))
            class_map = read_label_map(class_maps[mask.image]) if mask.image in class_maps else None
            if class_map is not None and class_map.shape != label_map.shape:
                raise InvalidInputError(f"its size differs from {log.name(class_maps[mask.image])}")
            for _, window, patch in regions:
                name = mask.class_name or DEFAULT_CLASS
                if class_map is not None:
                    values, counts = np.unique(class_map[window][patch], return_counts=True)
                    name = _get_class_name(int(values[counts.argmax()]), class_names)
                sample.instances.append(_create_instance(name, window, patch, label_map))
            if not (mask.is_single_object or mask.is_instance):
                statistics.append(compute_statistics(path, label_map, regions))
    if not context.is_format_forced:
        check_values_are_objects(statistics, log)
    return _create_labels(samples, context)


@register_reader(
    "semantic-masks", display_name="semantic masks", suffixes=[], priority=-1, is_fallback=True
)
def read_semantic_masks(context: ReaderContext) -> Labels:
    """Reads each connected region as one object. It runs only if `--format` selects it."""
    if not context.is_format_forced:
        return Labels()
    from scipy import ndimage  # Imported on use: every conversion imports this module.

    masks = _find_paired_masks(context)
    masks = {path: mask for path, mask in masks.items() if mask.is_semantic} or masks
    class_names = _read_class_names(context)
    samples: dict[Path, Sample] = {}
    for path, label_map in _iterate_label_maps(masks, context.log):
        with context.log.reading(path):
            label_map = clear_void(label_map, must_touch_object=False)
            sample = _get_sample(samples, path, masks[path], label_map, context)
            for value, (rows, columns), patch in iterate_values(label_map):
                name = masks[path].class_name or _get_class_name(value, class_names)
                components, _ = ndimage.label(patch, EIGHT_NEIGHBORS)
                for _, window, part in iterate_values(components, check_solid=False):
                    window = _shift_slice(window[0], rows), _shift_slice(window[1], columns)
                    sample.instances.append(_create_instance(name, window, part, label_map))
    instances = [instance for sample in samples.values() for instance in sample.instances]
    if {instance.name for instance in instances} in ({"1"}, {"255"}):  # binary masks
        for instance in instances:
            instance.name = DEFAULT_CLASS
    return _create_labels(samples, context)


def _find_paired_masks(context: ReaderContext) -> dict[Path, MaskFile]:
    """Logs a mask with no image, and two masks that would both give all objects of an image."""
    masks = {}
    first_paths: dict[MaskFile, Path] = {}
    for path, mask in context.mask_files.items():
        if mask.image is None:
            context.log.omit(path, IMAGE_NOT_FOUND)
        elif not mask.is_single_object and first_paths.setdefault(mask, path) != path:
            conflict = f"it and {context.log.name(first_paths[mask])} are both masks of"
            context.log.problem(path, f"{conflict} {context.log.name(mask.image)}. Remove one.")
        else:
            masks[path] = mask
    return masks


def _iterate_label_maps(
    masks: Mapping[Path, MaskFile], log: ConversionLog
) -> Iterator[tuple[Path, np.ndarray]]:
    """Yields label maps whose background is 0."""

    def iterate_decoded() -> Iterator[tuple[Path, np.ndarray]]:
        for path in masks:
            label_map = None
            with log.reading(path):
                label_map = read_label_map(path)
            if label_map is not None:
                yield path, label_map

    probed = itertools.islice(iterate_decoded(), _PROBED_MASK_COUNT)
    votes = collections.Counter(find_border_value(label_map) for _, label_map in probed)
    background = next((value for value, n in votes.items() if 2 * n > votes.total()), 0)
    if background:
        log.repair(log.root, "mask value on the borders read as background", str(background))
    for path, label_map in iterate_decoded():
        if background:  # The two values are swapped, since 0 is then an object.
            label_map = np.where(
                label_map == background, 0, np.where(label_map == 0, background, label_map)
            )
        yield path, label_map


def _get_sample(
    samples: dict[Path, Sample],
    path: Path,
    mask: MaskFile,
    label_map: np.ndarray,
    context: ReaderContext,
) -> Sample:
    """Returns the sample of the mask's image, which is added to `samples` on first use."""
    assert mask.image
    height, width = label_map.shape
    split = context.source.split(mask.image.parent) or context.source.split(path.parent)
    sample = Sample(path, mask.image, [], split, mask.image.stem, (width, height))
    sample = samples.setdefault(mask.image, sample)
    if sample.stated_size != (width, height):
        raise InvalidInputError(f"its size differs from {context.log.name(sample.annotation)}")
    return sample


def _create_instance(
    name: str, window: Window, patch: np.ndarray, label_map: np.ndarray
) -> Instance:
    rows, columns = window
    height, width = label_map.shape
    image = Image.fromarray(patch.view(np.uint8))
    rle = paste_mask_patch(image, (columns.start, rows.start), (width, height))
    box = columns.start, rows.start, columns.stop, rows.stop
    return Instance(name, box, rle=rle, area=int(np.count_nonzero(patch)))


def _shift_slice(inner: slice, outer: slice) -> slice:
    return slice(outer.start + inner.start, outer.start + inner.stop)


def _read_class_names(context: ReaderContext) -> dict[int, str]:
    """Maps colors and indices to names, from the `name:R,G,B::` rows of CVAT's labelmap.txt."""
    names: dict[int, str] = {}
    for path in context.source.list_files(".txt"):
        if path.name.lower() != "labelmap.txt":
            continue
        with context.log.reading(path):
            rows = [line.split(":") for line in read_lines(path) if not line.startswith("#")]
            for index, (name, *fields) in enumerate(rows):
                names.setdefault(index, parse_class_name(name))
                channels = [channel.strip() for channel in "".join(fields[:1]).split(",")]
                if len(channels) == 3 and all(c.isdecimal() and len(c) <= 3 for c in channels):
                    red, green, blue = map(int, channels)
                    names[red << 16 | green << 8 | blue] = parse_class_name(name)
    return names


def _get_class_name(value: int, class_names: Mapping[int, str]) -> str:
    return class_names.get(value) or (f"#{value:06x}" if value > 0xFFFF else str(value))


def _create_labels(samples: Mapping[Path, Sample], context: ReaderContext) -> Labels:
    names = {instance.name for sample in samples.values() for instance in sample.instances}
    if names == {DEFAULT_CLASS}:
        context.log.repair(context.source.root, NO_CLASS_NAMES)
    return Labels(apply_split_lists(list(samples.values()), context))
