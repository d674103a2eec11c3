"""The results of benchmark_baselines.py, as Markdown and JSON."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tools.markdown_tables import format_table

OURS = "ours"
MATCHED_SUFFIX = ", matched"


@dataclasses.dataclass
class Row:
    workload: str
    unit: str  # Higher is better if it ends in "/s", and otherwise lower is.
    values: dict[str, float]  # By column name.
    notes: dict[str, str] = dataclasses.field(default_factory=dict)

    def compute_ratios(self) -> dict[str, float]:
        """Returns, by baseline, how many times faster or smaller ctx-tf is."""
        ratios = {}
        for name, value in self.values.items():
            if not name.startswith(OURS):
                is_matched = name.endswith(MATCHED_SUFFIX) and OURS + MATCHED_SUFFIX in self.values
                ratio = self.values[OURS + MATCHED_SUFFIX if is_matched else OURS] / value
                ratios[name] = ratio if self.unit.endswith("/s") else 1 / ratio
        return ratios

    def format_cell(self, name: str) -> str:
        if name not in self.values:
            return ""
        value = self.values[name]
        text = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        text = "; ".join(filter(None, [f"{text} {self.unit}", self.notes.get(name)]))
        ratio = self.compute_ratios().get(name)
        return text if ratio is None else f"**{ratio:.2f}\N{MULTIPLICATION SIGN}** ({text})"

    def to_json(self) -> dict[str, Any]:
        return {
            "workload": self.workload,
            "unit": self.unit,
            "values": self.values,
            "notes": self.notes,
            "ratios": self.compute_ratios(),
        }


def format_rows(rows: Sequence[Row]) -> str:
    names = sorted(
        {name for row in rows for name in row.values},
        key=lambda name: (name.endswith(MATCHED_SUFFIX), name),
    )
    cells = [[row.workload, *map(row.format_cell, names)] for row in rows]
    return format_table(["Workload", *names], cells)
