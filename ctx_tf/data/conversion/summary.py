"""Logs a conversion's counts, repairs and omissions."""

import collections

from rich import box
from rich.table import Table
from rich.text import Text

from ctx_tf.data.conversion.log import ConversionLog, LogEntry
from ctx_tf.data.dataset import MANIFEST, Dataset
from ctx_tf.utils.console import log_table, logger
from ctx_tf.utils.text import escape_control_characters

_MAX_FILES_SHOWN = 5


def log_summary(dataset: Dataset, log: ConversionLog) -> None:
    log_table(_build_count_table(dataset))
    _log_entries("Repaired", log.repairs)
    _log_entries("Left out", log.omissions)
    if log.repairs or log.omissions:
        logger.info(f"Each is listed in {dataset.path / MANIFEST}.")
    for name in ("train", "val"):
        if name not in dataset.splits:
            logger.info(f"There is no {name} split, which training needs.")


def _build_count_table(dataset: Dataset) -> Table:
    splits = dataset.splits.values()
    table = Table("class", box=box.SIMPLE_HEAD)
    for name in dataset.splits:
        table.add_column(name, justify="right")
    for index, name in enumerate(dataset.classes):
        counts = (f"{split.class_objects[index]:,}" for split in splits)
        table.add_row(Text(escape_control_characters(name)), *counts)
    table.add_section()
    table.add_row("all objects", *(f"{split.objects:,}" for split in splits))
    if any(split.masks for split in splits):
        table.add_row("with masks", *(f"{split.masks:,}" for split in splits))
    table.add_row("images", *(f"{split.pictures:,}" for split in splits))
    return table


def _log_entries(title: str, entries: list[LogEntry]) -> None:
    """Logs one line for each cause, with the number of entries and the first few files."""
    files_by_cause = collections.defaultdict(list)
    for entry in sorted(entries):
        files_by_cause[entry.cause].append(entry.detail if entry.file == "." else entry.file)
    for cause, files in files_by_cause.items():
        distinct = list(dict.fromkeys(filter(None, files)))
        shown = distinct[:_MAX_FILES_SHOWN] + ["..."] * (len(distinct) > _MAX_FILES_SHOWN)
        logger.info(
            f"{title} ({len(files):,}): {cause}" + (f": {', '.join(shown)}" if shown else "")
        )
