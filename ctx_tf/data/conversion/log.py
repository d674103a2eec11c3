"""Collects a conversion's repairs, its omissions, and the problems that stop it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.utils.errors import UserError

_MAX_PROBLEMS_SHOWN = 200


@dataclasses.dataclass(frozen=True, order=True)
class LogEntry:
    cause: str  # One of a few fixed phrases, so that entries can be counted by it.
    file: str
    detail: str = ""

    def to_json(self) -> dict[str, str]:
        return {"cause": self.cause, "file": self.file, "detail": self.detail}


@dataclasses.dataclass
class ConversionLog:
    root: Path
    repairs: list[LogEntry] = dataclasses.field(default_factory=list)
    omissions: list[LogEntry] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)

    def repair(self, path: Path, cause: str, detail: str = "") -> None:
        self.repairs.append(LogEntry(cause, self.name(path), escape_surrogates(detail)))

    def omit(self, path: Path, cause: str, detail: str = "") -> None:
        self.omissions.append(LogEntry(cause, self.name(path), escape_surrogates(detail)))

    def problem(self, path: Path, cause: str) -> None:
        self.problems.append(f"{self.name(path)}: {' '.join(cause.split())[:400]}")

    def extend(self, other: ConversionLog) -> None:
        self.repairs += other.repairs
        self.omissions += other.omissions
        self.problems += other.problems

    @contextlib.contextmanager
    def reading(self, path: Path, location: str = "") -> Iterator[None]:
        """Records invalid input in `path` as a problem, so that the other files are still read."""
        prefix = f"{location}: " if location else ""
        try:
            yield
        except (InvalidInputError, OSError) as error:
            self.problem(path, f"{prefix}{error}")

    def raise_problems(self) -> None:
        problems = sorted(set(self.problems))
        if len(problems) == 1:
            raise UserError(f"Cannot convert {self.root}: {problems[0]}")
        if problems:
            lines = problems[:_MAX_PROBLEMS_SHOWN]
            if len(problems) > len(lines):
                lines.append(f"and {len(problems) - len(lines)} more")
            heading = f"Cannot convert {self.root}, which has {len(problems)} problems:"
            raise UserError("\n  ".join([heading, *lines]))

    def name(self, path: Path) -> str:
        """Returns `path` relative to the source directory."""
        return escape_surrogates(path.relative_to(self.root).as_posix())


def escape_surrogates(text: str) -> str:
    """File names from other systems may hold bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()
