"""Matching the classes of different datasets and models by name."""

import itertools
from collections.abc import Sequence


def build_label_map(source: Sequence[str], target: Sequence[str]) -> list[int]:
    """Returns, for each label of `source` from 0, the label of that name in `target`, or 0.

    Names are case-insensitive, except where case distinguishes two classes.
    """
    exact = {name: label for label, name in enumerate(target, 1)}
    names = set(source)
    folded = {name.casefold(): label for name, label in exact.items() if name not in names}
    return [0] + [exact.get(name) or folded.get(name.casefold(), 0) for name in source]


def find_unmatched_classes(source: Sequence[str], target: Sequence[str]) -> list[str]:
    """Returns the classes of `source` that `target` lacks."""
    labels = build_label_map(source, target)[1:]
    return [name for name, label in zip(source, labels, strict=True) if not label]


def merge_classes(class_lists: Sequence[Sequence[str]]) -> list[str]:
    """Returns every class once, in the order of first appearance."""
    merged: list[str] = []
    for classes in class_lists:
        merged += find_unmatched_classes(classes, merged)
    return merged


def merge_category_ids(
    classes: Sequence[str], tables: Sequence[tuple[Sequence[str], Sequence[int | str]]]
) -> list[int | str]:
    """Returns each class's id in the first of `tables` (class names and ids) that has it.

    If an earlier class has that id, the class gets an integer above those of all tables.
    """
    numbers = [int(x) for _, table in tables for x in map(str, table) if x.isdecimal()]
    unused_ids = itertools.count(max(numbers, default=0) + 1)
    ids: dict[int, int | str] = {}
    used: set[str] = set()
    for names, category_ids in tables:
        for label, category_id in zip(
            build_label_map(names, classes)[1:], category_ids, strict=True
        ):
            if label and label not in ids:
                ids[label] = next(unused_ids) if str(category_id) in used else category_id
                used.add(str(ids[label]))
    return [ids[label] for label in range(1, len(classes) + 1)]
