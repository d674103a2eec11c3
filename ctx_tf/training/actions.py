"""Orbit actions that run between loops of steps: checks, saving, validation and progress."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from official.core import base_trainer
from rich.progress import Progress

from ctx_tf.runtime.cluster import Cluster
from ctx_tf.training.model_directory import ModelDirectory
from ctx_tf.utils.console import logger, shows_progress_bars
from ctx_tf.utils.errors import Interrupted, UserError

type Logs = Mapping[str, Any]

_LOG_LINE_COUNT = 20


@contextlib.contextmanager
def catch_signals() -> Iterator[list[int]]:
    """Yields the signals received so far. A second Ctrl-C stops at once."""
    received: list[int] = []

    def record_signal(number: int, _: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous = {number: signal.signal(number, record_signal) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


class Supervisor:
    """An Orbit action. Every worker runs it, and only the chief writes."""

    def __init__(
        self,
        trainer: base_trainer.Trainer,
        directory: ModelDirectory,
        cluster: Cluster,
        signals: list[int],
        validate: Callable[[int], None] | None,
    ) -> None:
        self._trainer = trainer
        self._config = trainer.config.trainer
        self._directory = directory
        self._cluster = cluster
        self._signals = signals
        self._validate = validate
        self._step = int(trainer.global_step.numpy())
        self._saved_at = time.monotonic()

    def __call__(self, logs: Logs) -> None:
        previous, self._step = self._step, int(self._trainer.global_step.numpy())
        loss = float(logs["training_loss"])
        if not loss <= self._config.loss_upper_bound:
            raise self._create_divergence_error(f"the loss is {loss:g}")

        def has_crossed(interval: int) -> bool:
            return self._step // interval > previous // interval

        is_finished = self._step >= self._config.train_steps
        is_stopping = self._cluster.reduce_any(bool(self._signals))
        validate = self._validate if has_crossed(self._config.validation_interval) else None
        is_overdue = time.monotonic() - self._saved_at >= self._config.checkpoint_seconds
        is_due = is_overdue or has_crossed(self._config.checkpoint_interval)
        if is_finished or is_stopping or validate or is_due:
            self._save_checkpoint()
        if is_stopping:
            self._cluster.reduce_any(True)  # No worker leaves while the chief is saving.
            raise Interrupted(
                f"Stopped and saved at step {self._step:,}. Run the same command to resume.",
                self._signals[0] if self._signals else signal.SIGTERM,
            )
        if validate and not is_finished:
            validate(self._step)

    def _save_checkpoint(self) -> None:
        if not self._cluster.is_chief:
            return
        # The last update of a loop can make the weights non-finite after a finite loss.
        if not tf.math.is_finite(tf.linalg.global_norm(self._trainer.model.trainable_variables)):
            raise self._create_divergence_error("the weights are not finite")
        self._directory.results.archive()  # They would describe an older step than the model's.
        self._directory.checkpoints.save(
            self._trainer.checkpoint, self._step, self._config.max_to_keep
        )
        self._saved_at = time.monotonic()

    def _create_divergence_error(self, symptom: str) -> UserError:
        saved_steps = self._directory.checkpoints.list_steps()
        is_float16 = self._trainer.config.runtime.mixed_precision_dtype == "float16"
        return UserError(
            f"Training diverged by step {self._step:,}: {symptom}. The learning rate is probably "
            "too high; lower it with --learning_rate"
            + (", or use bfloat16, which overflows less than float16." if is_float16 else ".")
            + (f" The checkpoint of step {saved_steps[-1]:,} is intact." if saved_steps else "")
        )


class ProgressDisplay:
    """An Orbit action that updates a progress bar, or logs a few lines if there is no terminal."""

    def __init__(self, bar: Progress, trainer: base_trainer.Trainer) -> None:
        self._bar = bar
        self._global_step = trainer.global_step
        self._total = trainer.config.trainer.train_steps
        self._step = int(trainer.global_step.numpy())
        self._task = bar.add_task("Training", total=self._total, completed=self._step)

    def __call__(self, logs: Logs) -> None:
        previous, self._step = self._step, int(self._global_step.numpy())
        loss = f"loss {float(logs['training_loss']):.3f}"
        self._bar.update(self._task, completed=self._step, description=f"Training, {loss}")
        lines = [step * _LOG_LINE_COUNT // self._total for step in (previous, self._step)]
        if not shows_progress_bars() and lines[0] < lines[1]:
            seconds = self._bar.tasks[0].time_remaining
            remaining = f", {seconds / 60:.1f} min left" if seconds else ""
            logger.info(f"Step {self._step:,} of {self._total:,}: {loss}{remaining}")
