"""The names under which a model's output states the confidence of an object."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from ctx_tf.data.conversion.readers.class_field import normalize_field_name
from ctx_tf.data.conversion.readers.parsing import parse_optional_number

# Matches normalized field names.
SCORE_NAME = "(det(ection)?|pred(iction)?|conf(idence)?)?(score|conf(idence)?|prob(ability)?)s?"


def find_score(fields: Any) -> float | None:
    """Returns the confidence among an object's `fields`, or None if it has none."""
    keys = filter(_is_score_name, fields) if isinstance(fields, Mapping) else ()
    scores = (parse_optional_number(fields[key]) for key in keys)
    return next((score for score in scores if score is not None), None)


@functools.lru_cache(maxsize=1024)
def _is_score_name(name: str) -> bool:
    return bool(re.fullmatch(SCORE_NAME, normalize_field_name(name)))
