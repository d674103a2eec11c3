"""Markdown tables, as the docs show the results of the tools."""

from collections.abc import Iterable, Sequence


def format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_table(header: Sequence[str], rows: Iterable[Iterable[str]] = ()) -> str:
    return "\n".join(map(format_row, [header, ["---"] * len(header), *rows]))
