"""Messages, tables and progress bars.

The library writes to the `ctx_tf` logger only. The command line calls `log_to_console`, which
prints those records and turns the progress bars on.
"""

import contextlib
import logging
from collections.abc import Iterator

from rich import progress
from rich.console import Console
from rich.table import Table

from ctx_tf.utils.text import escape_control_characters

_MAX_TABLE_WIDTH = 200

logger = logging.getLogger("ctx_tf")


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_control_characters(record.getMessage()), None
    return True


logger.addFilter(_escape_record)


class _ConsoleHandler(logging.Handler):
    """Prints through the console that draws the progress bars, so that the two do not overlap."""

    def __init__(self) -> None:
        super().__init__()
        self.console = Console(markup=False, highlight=False, emoji=False)

    def emit(self, record: logging.LogRecord) -> None:
        self.console.print(record.getMessage(), soft_wrap=True)


def _find_console() -> Console | None:
    return next((x.console for x in logger.handlers if isinstance(x, _ConsoleHandler)), None)


@contextlib.contextmanager
def log_to_console() -> Iterator[None]:
    """Prints the library's records to stdout within the block."""
    handler, level, propagate = _ConsoleHandler(), logger.level, logger.propagate
    handlers = logger.handlers
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


def shows_progress_bars() -> bool:
    return (console := _find_console()) is not None and console.is_terminal


def log_table(table: Table) -> None:
    console = Console(width=_MAX_TABLE_WIDTH, color_system=None, markup=False, emoji=False)
    with console.capture() as capture:
        console.print(table)
    logger.info("\n".join(line.rstrip() for line in capture.get().splitlines()))


def create_progress_bar() -> progress.Progress:
    """Returns a context manager that shows a count and the time left, under `log_to_console`."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=_find_console() or Console(quiet=True),
        refresh_per_second=2,
        speed_estimate_period=300,
        redirect_stdout=False,
        redirect_stderr=False,
    )
