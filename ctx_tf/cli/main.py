"""The `ctx-tf` command."""

import io
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import ctx_tf
from ctx_tf.api.arguments import parse_path, translate_os_errors
from ctx_tf.api.prediction import refers_to_export
from ctx_tf.cli.flags import parse_flags
from ctx_tf.cli.native_log import redirect_native_log
from ctx_tf.cli.startup import configure_malloc, preload_tensorflow
from ctx_tf.runtime.workers import is_chief
from ctx_tf.utils.errors import Interrupted, UserError
from ctx_tf.utils.optional_packages import translate_missing_packages
from ctx_tf.utils.output_files import SAVED_MODEL_FILE

_SIGNAL_EXIT_STATUS_BASE = 128


def _run_train_and_eval(**flags: Any) -> None:
    if "data" in flags:
        ctx_tf.train_and_evaluate(**flags)
    else:
        from ctx_tf.cli.demo import run_demo

        run_demo(**flags)


def _run_export(**flags: Any) -> None:
    from ctx_tf.utils.console import logger

    if is_chief():
        logger.info(f"Wrote {ctx_tf.export(**flags)}.")


def _run_predict(**flags: Any) -> None:
    if failures := ctx_tf.predict(**flags).failures:
        raise UserError(f"{len(failures):,} of the inputs could not be read; the rest are done.")


_MODE_FUNCTIONS: dict[str, Callable[..., object]] = {
    "convert": ctx_tf.convert,
    "train_and_eval": _run_train_and_eval,
    "train": ctx_tf.train,
    "eval": ctx_tf.evaluate,
    "compare": lambda model_dir, **flags: ctx_tf.compare(model_dir, **flags),
    "export": _run_export,
    "predict": _run_predict,
    "serve": ctx_tf.serve,
}


def _needs_tensorflow(mode: str, flags: dict[str, Any]) -> bool:
    """Conversion and the exports of other formats run without it."""
    if mode not in ("eval", "predict", "serve"):
        return mode != "convert"
    from ctx_tf.serving.export import layout

    with translate_os_errors():
        path = parse_path(flags["model_dir"])
        version = layout.find_version(path) if refers_to_export(path) else None
        return version is None or (version / SAVED_MODEL_FILE).is_file()


@translate_missing_packages()
def _run_mode(mode: str, flags: dict[str, Any]) -> None:
    from ctx_tf.utils.console import log_to_console  # `--help` does not wait for rich.

    keeps_log = mode.startswith("train") and "model_dir" in flags and is_chief()
    log_directory = parse_path(flags["model_dir"]) if keeps_log else None
    with redirect_native_log(log_directory), log_to_console():
        if _needs_tensorflow(mode, flags):
            configure_malloc()
            preload_tensorflow()
        _MODE_FUNCTIONS[mode](**flags)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Class names may be in any script.
    try:
        _run_mode(*parse_flags(arguments))
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        sys.exit(_SIGNAL_EXIT_STATUS_BASE + interruption.signal_number)
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(_SIGNAL_EXIT_STATUS_BASE + signal.SIGINT)
