"""The class list of a dataset, from the source's class tables and the names on its objects."""

import collections
import dataclasses
import itertools

from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.samples import ClassTable, Labels

_BACKGROUND_NAMES = frozenset({"background", "ignore"})
_MAX_SYMBOL_LENGTH = 2


@dataclasses.dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    labels: dict[str, int]  # each spelling in the source -> its 1-based label


def collect_classes(source_labels: Labels, log: ConversionLog) -> Classes:
    """Matches classes by name, because splits may give them different ids.

    Classes keep the order of the train table. Names that no table declares follow, sorted.
    """
    object_counts = collections.Counter(
        instance.name for sample in source_labels.samples for instance in sample.instances
    )
    tables = _sort_tables(source_labels, first_split="train")
    declared_names = dict.fromkeys(
        name
        for table in tables
        for name in table.values()
        if object_counts[name] or name.strip("_").lower() not in _BACKGROUND_NAMES
    )
    for name in {name for table in tables for name in _find_repeated(list(table.values()))}:
        log.repair(log.root, "classes of one name joined", name)
    by_frequency = sorted(object_counts, key=lambda name: (-object_counts[name], name))
    canonical_names = _merge_letter_cases([*declared_names, *by_frequency], tables, log)
    names = [name for name in declared_names if canonical_names[name] == name]
    names += sorted(set(canonical_names.values()) - set(names))
    label_by_name = {name: label for label, name in enumerate(names, start=1)}
    labels = {name: label_by_name[canonical] for name, canonical in canonical_names.items()}
    return Classes(tuple(names), _assign_category_ids(source_labels, labels, len(names)), labels)


def _sort_tables(source_labels: Labels, first_split: str) -> list[ClassTable]:
    return [table for _, table in sorted(source_labels.tables, key=lambda e: e[0] != first_split)]


def _find_repeated(names: list[str]) -> set[str]:
    return {name for name, count in collections.Counter(names).items() if count > 1}


def _merge_letter_cases(
    names: list[str], tables: list[ClassTable], log: ConversionLog
) -> dict[str, str]:
    """Maps each name to the first of `names` that differs from it only in letter case.

    Case is significant if one table declares both spellings, and in symbols such as "a" and "A".
    """
    case_sensitive_names = set()
    for table in tables:
        case_sensitive_names |= _find_repeated([name.casefold() for name in set(table.values())])
    first_spellings: dict[str, str] = {}
    canonical_names = {}
    for name in dict.fromkeys(names):
        keeps_case = len(name) <= _MAX_SYMBOL_LENGTH or name.casefold() in case_sensitive_names
        canonical = first_spellings.setdefault(name if keeps_case else name.casefold(), name)
        canonical_names[name] = canonical
        if canonical != name:
            log.repair(log.root, "class names joined", f"{name} is read as {canonical}")
    return canonical_names


def _assign_category_ids(
    source_labels: Labels, labels: dict[str, int], class_count: int
) -> tuple[int | str, ...]:
    """If tables disagree, val's ids are used, because results files are evaluated against val."""
    ids: dict[int, int | str] = {}
    used_ids: set[int | str] = set()
    for table in _sort_tables(source_labels, first_split="val"):
        for category_id, name in table.items():
            if name in labels and labels[name] not in ids and category_id not in used_ids:
                ids[labels[name]] = category_id
                used_ids.add(category_id)
    new_ids = itertools.count(1 + max((i for i in used_ids if isinstance(i, int)), default=0))
    return tuple(ids[i] if i in ids else next(new_ids) for i in range(1, class_count + 1))
