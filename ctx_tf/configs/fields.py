"""The metadata of a config field: its description, constraint, switches and scope."""

import copy
import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from official.modeling import hyperparams

from ctx_tf.configs.settings import format_setting, format_value, get_setting


class Scope(enum.Enum):
    """What may change a setting once a model directory stores it."""

    MODEL = "Nothing: the checkpoints depend on it."
    RUN = "Nothing: it is part of the run's history. `eval`, `export` and `predict` ignore it."
    INFERENCE = "`eval`, `export` and `predict`, for that command. The run keeps its own value."
    TRAINING = "A resumed run, for its remaining steps."
    MACHINE = "Any command."


class Constraint(NamedTuple):
    description: str  # Completes "The value must be ...".
    accepts: Callable[[Any], bool]


def one_of(*choices: Any) -> Constraint:
    return Constraint("one of " + ", ".join(map(str, choices)), choices.__contains__)


def at_least(minimum: int) -> Constraint:
    return Constraint(f"at least {minimum}", lambda value: minimum <= value < math.inf)


POSITIVE = Constraint("above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = at_least(0)
FRACTION = Constraint("in [0, 1]", lambda value: 0 <= value <= 1)
FRACTION_BELOW_ONE = Constraint("in [0, 1)", lambda value: 0 <= value < 1)


class Switch(NamedTuple):
    """A condition on the values of `keys`, without which a setting has no effect."""

    description: str
    keys: tuple[str, ...]
    predicate: Callable[..., bool]

    def is_on(self, config: hyperparams.Config) -> bool:
        return self.predicate(*(get_setting(config, key) for key in self.keys))

    def describe_state(self, config: hyperparams.Config) -> str:
        return " and ".join(format_setting(key, get_setting(config, key)) for key in self.keys)


def when(key: str, value: Any) -> Switch:
    return Switch(format_setting(key, value), (key,), lambda actual: actual == value)


def unless(key: str, value: Any) -> Switch:
    return Switch(f"{key}!={format_value(value)}", (key,), lambda actual: actual != value)


def when_listed(key: str, item: str) -> Switch:
    return Switch(f"{item} in {key}", (key,), lambda items: item in items)


def any_of(*switches: Switch) -> Switch:
    """Combines switches that have one key each."""
    return Switch(
        " or ".join(switch.description for switch in switches),
        tuple(switch.keys[0] for switch in switches),
        lambda *values: any(x.predicate(y) for x, y in zip(switches, values, strict=True)),
    )


@dataclasses.dataclass(frozen=True)
class FieldInfo:
    description: str = ""
    constraint: Constraint | None = None
    requires: Sequence[Switch] = ()
    scope: Scope | None = None  # None inherits the scope of the enclosing section.
    # For a section: the switches under which its keys without metadata have an effect too,
    # because the whole section is passed to a constructor.
    passthrough: Sequence[Switch] | None = None
    is_computed: bool = False  # Whether the resolver computes the default for each run.


def setting(
    default: Any,
    description: str,
    constraint: Constraint | None = None,
    *,
    requires: Sequence[Switch] = (),
    scope: Scope | None = None,
    is_computed: bool = False,
) -> Any:
    """Declares a dataclass field that ctx-tf reads."""
    info = FieldInfo(description, constraint, requires, scope, is_computed=is_computed)
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata={FieldInfo: info})


def section(
    factory: Callable[[], hyperparams.Config | None],
    description: str = "",
    *,
    requires: Sequence[Switch] = (),
    scope: Scope | None = None,
    passthrough: Sequence[Switch] | None = None,
) -> Any:
    """Declares a nested config. Its `requires` and `scope` apply to every key in it."""
    info = FieldInfo(description, None, requires, scope, passthrough)
    return dataclasses.field(default_factory=factory, metadata={FieldInfo: info})


def find_field_info(config: hyperparams.Config, name: str) -> FieldInfo | None:
    """Returns None for an inherited Model Garden field that the schema does not redeclare."""
    metadata = {field.name: field.metadata for field in dataclasses.fields(config)}
    if name not in metadata:  # The section of a registered backbone.
        return FieldInfo(passthrough=())
    return metadata[name].get(FieldInfo)
