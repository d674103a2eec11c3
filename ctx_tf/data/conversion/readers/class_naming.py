"""Recovery of class names for a format that has only class numbers, from a format that has both."""

import collections

from ctx_tf.data.conversion.readers.parsing import read_image_size
from ctx_tf.data.conversion.samples import Box, Labels, Sample, compute_box_iou

_MIN_IOU = 0.7
_MAX_BOX_PAIRS = 2500  # in one image; denser images are skipped to bound the time


def has_only_class_numbers(labels: Labels) -> bool:
    entries = [entry for _, table in labels.tables for entry in table.items()]
    if entries:
        return all(name == str(category_id) for category_id, name in entries)
    names = list_class_names(labels)
    return bool(names) and all(name.isdecimal() for name in names)


def list_class_names(labels: Labels) -> set[str]:
    return {instance.name for sample in labels.samples for instance in sample.instances}


def match_class_names(numbered: Labels, named: Labels) -> dict[str, str]:
    """Maps the class numbers of `numbered`, as strings, to class names of `named`.

    Boxes that coincide on shared images vote. A number without votes is looked up in the class
    table of `named`, by id or by index, if the votes confirm exactly one of the results.
    """
    names = _vote_on_names(numbered, named)
    if len(set(names.values())) < len(names):
        return {}  # `named` has coarser classes
    numbers = list_class_names(numbered)
    tables = [table for _, table in named.tables if table]
    by_id = [{str(key): name for key, name in table.items()} for table in tables]
    by_index = [{str(index): name for index, name in enumerate(t.values())} for t in tables]
    if not tables and len(numbers) == len(class_names := list_class_names(named)) == 1:
        by_index = [{"0": class_names.pop()}]
    lookups = [
        lookup
        for lookup in by_id + by_index
        if numbers <= lookup.keys() and names.items() <= lookup.items()
    ]
    for number in numbers - names.keys():
        if len(candidates := {lookup[number] for lookup in lookups}) == 1:
            names[number] = candidates.pop()
    return names


def rename_classes(labels: Labels, names: dict[str, str]) -> None:
    # Copies of a sample in several splits share their instances.
    instances = {id(instance): instance for s in labels.samples for instance in s.instances}
    for instance in instances.values():
        instance.name = names.get(instance.name, instance.name)
    labels.tables = [
        (split, {category_id: names.get(name, name) for category_id, name in table.items()})
        for split, table in labels.tables
    ]


def _vote_on_names(numbered: Labels, named: Labels) -> dict[str, str]:
    named_samples = {sample.image: sample for sample in named.samples}
    votes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for sample in numbered.samples:
        other = named_samples.get(sample.image)
        if not other or len(sample.instances) * len(other.instances) > _MAX_BOX_PAIRS:
            continue
        size = other.stated_size or sample.stated_size
        if not size and sample.normalized != other.normalized:
            size = read_image_size(sample.image)
        named_boxes = list(zip(other.instances, _get_pixel_boxes(other, size), strict=True))
        for instance, box in zip(sample.instances, _get_pixel_boxes(sample, size), strict=True):
            ious = [(compute_box_iou(box, named_box), i.name) for i, named_box in named_boxes]
            if ious and max(ious)[0] >= _MIN_IOU:
                votes[instance.name][max(ious)[1]] += 1
    return {
        number: name
        for number, counter in votes.items()
        for name, vote_count in counter.items()
        if vote_count >= 0.8 * counter.total()
    }


def _get_pixel_boxes(sample: Sample, size: tuple[float, float] | None) -> list[Box]:
    width, height = size if size and sample.normalized else (1, 1)
    boxes = (instance.box for instance in sample.instances)
    return [(x0 * width, y0 * height, x1 * width, y1 * height) for x0, y0, x1, y1 in boxes]
