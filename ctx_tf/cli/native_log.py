"""Sends TensorFlow's log to a file, so that the terminal shows only ctx-tf's own output."""

import contextlib
import faulthandler
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ctx_tf.training.layout import is_model_directory
from ctx_tf.utils.errors import DeviceError, UserError

LOG_NAME = "tensorflow.log"

_LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"
_LIBRARY_LOGGERS = ("tensorflow", "absl", "huggingface_hub")
_STDERR_DESCRIPTOR = 2


@contextlib.contextmanager
def redirect_native_log(model_directory: Path | None = None) -> Iterator[None]:
    """Collects the log in a temporary file. Python's own errors and crashes still show.

    The file is kept, and named, after a device error or an unexpected one. Its content is also
    appended to `tensorflow.log` in `model_directory`, if that exists by then. With
    TF_CPP_MIN_LOG_LEVEL=0 nothing is redirected.
    """
    if os.environ.get(_LEVEL_VARIABLE) == "0":
        yield
        return
    descriptor, name = tempfile.mkstemp(prefix="ctx-tf-", suffix=".log")
    path, keep_file = Path(name), False
    try:
        with (
            os.fdopen(descriptor, "a", buffering=1, encoding="utf-8") as file,
            _redirect_library_loggers(file),
            _redirect_stderr_descriptor(file),
        ):
            yield
    except Exception as error:
        keep_file = isinstance(error, DeviceError) or not isinstance(error, UserError | ImportError)
        if keep_file:
            print(f"TensorFlow's log is in {path}.", file=sys.stderr)
        raise
    finally:
        if model_directory is not None and is_model_directory(model_directory):
            with contextlib.suppress(OSError), (model_directory / LOG_NAME).open("ab") as log:
                log.write(path.read_bytes())  # A failure here must not hide the run's own error.
        if not keep_file:
            path.unlink()


@contextlib.contextmanager
def _redirect_library_loggers(file: IO[str]) -> Iterator[None]:
    def write_record(record: logging.LogRecord) -> bool:
        file.write(f"{record.levelname} {record.name}: {record.getMessage()}\n")
        return False

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _LIBRARY_LOGGERS):
            logger.addFilter(write_record)
            stack.callback(logger.removeFilter, write_record)
        yield


@contextlib.contextmanager
def _redirect_stderr_descriptor(file: IO[str]) -> Iterator[None]:
    """The C++ core writes to the descriptor itself, while `sys.stderr` keeps the terminal."""
    # When a worker is lost, the core aborts the others, and only its log says why.
    if os.environ.get("TF_CONFIG") or sys.stderr is not sys.__stderr__:
        os.environ.setdefault(_LEVEL_VARIABLE, "1")
        yield
        return
    with (
        os.fdopen(os.dup(_STDERR_DESCRIPTOR), "w", 1, errors="backslashreplace") as terminal,
        contextlib.redirect_stderr(terminal),
    ):
        os.dup2(file.fileno(), _STDERR_DESCRIPTOR)
        faulthandler.enable(terminal)
        try:
            yield
        finally:
            faulthandler.disable()
            os.dup2(terminal.fileno(), _STDERR_DESCRIPTOR)
