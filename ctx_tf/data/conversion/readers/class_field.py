"""Selection of the column or attribute that holds the class, in formats that do not define it."""

import re
from collections.abc import Mapping, Sequence

from ctx_tf.data.conversion.errors import InvalidInputError

DEFAULT_CLASS = "object"
NO_CLASS_NAMES = f"no class names, so every object has the class {DEFAULT_CLASS!r}"

# Normalized field names, in descending order of specificity.
_NAME_TIERS = [
    re.compile(r"class(es|name|label)?|cls"),
    re.compile(r"(object)?(label|category|class)(s|name)?|categories"),
    re.compile(r"(object|obj)?(name|type)s?|objects?|species|tags?|annotationtag"),
    re.compile(r"(class|label|category|cls)(id|index|idx)|target"),
]
_NUMBER = re.compile(r"-?\d+([.,]\d*)?")
_UNIT = re.compile(r"\(.*?\)|\[.*?\]")


def normalize_field_name(name: str) -> str:
    """Returns the letters and digits in lower case, without a unit: "xmin" for "X_min (px)"."""
    return re.sub(r"[\W_]", "", _UNIT.sub("", name)).casefold()


def find_class_field(fields: Mapping[str, Sequence[str]]) -> str | None:
    """Returns the key of `fields` that has the name of a class field, or None.

    `fields` maps each name to its value for every object. Text is preferred to numbers. Raises
    `InvalidInputError` if two equally specific fields partition the objects differently.
    """
    ranks = {
        name: (not has_text(values), tier)
        for name, values in fields.items()
        for tier, pattern in reversed(list(enumerate(_NAME_TIERS)))
        if pattern.fullmatch(normalize_field_name(name)) and any(values)
    }
    if not ranks:
        return None
    best, *tied = (name for name, rank in ranks.items() if rank == min(ranks.values()))
    for name in tied:
        pairs = set(zip(fields[best], fields[name], strict=True))
        if not len(pairs) == len(set(fields[best])) == len(set(fields[name])):
            raise create_ambiguous_class_error([best, *tied])
    return best


def has_text(values: Sequence[str]) -> bool:
    """Returns whether any of `values` is neither empty nor a number."""
    return any(value and not _NUMBER.fullmatch(value) for value in values)


def create_ambiguous_class_error(names: Sequence[str]) -> InvalidInputError:
    candidates = " or ".join(map(repr, names))
    return InvalidInputError(
        f"the class could be in {candidates}. Give the name 'class' to the field that holds the "
        "class, or add a field of that name."
    )
