"""The Model Garden's trainer, with cheaper tracing and optimization, and progress."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from official.core import base_trainer

from ctx_tf.evaluation.accumulator import DetectionAccumulator
from ctx_tf.runtime.private_apis import (
    disable_device_autotuning,
    limit_graph_optimization,
    release_custom_gradients,
    share_constants,
)


class Trainer(base_trainer.Trainer):
    def train(self, num_steps: tf.Tensor) -> Any:
        with _limit_optimization_on_cpu(simplify=False):
            return super().train(num_steps)

    @tf.autograph.experimental.do_not_convert
    def train_step(self, iterator: Any) -> None:
        with share_constants(), release_custom_gradients():
            super().train_step(iterator)

    @tf.autograph.experimental.do_not_convert
    def eval_step(self, iterator: Any) -> Any:
        with share_constants(), release_custom_gradients():
            return super().eval_step(iterator)

    def detect(
        self, num_steps: int = -1, on_progress: Callable[[int], None] = lambda image_count: None
    ) -> DetectionAccumulator:
        """Runs the evaluation loop, and returns the outputs for every image, on every worker."""
        self._on_progress = on_progress
        with _limit_optimization_on_cpu(simplify=True):
            return self.evaluate(tf.constant(num_steps))

    def detach_optimizer(self) -> None:
        """Ends training. `detect` then uses the model's weights, never their moving average."""
        self._optimizer = tf.Module()

    def eval_reduce(
        self, state: DetectionAccumulator | None = None, step_outputs: Any = None
    ) -> DetectionAccumulator:
        accumulator = super().eval_reduce(state, step_outputs)
        self._on_progress(len(accumulator))
        return accumulator

    def eval_end(self, aggregated_logs: DetectionAccumulator) -> DetectionAccumulator:
        super().eval_end()  # Swaps the moving average out again.
        return aggregated_logs


@contextlib.contextmanager
def _limit_optimization_on_cpu(simplify: bool) -> Iterator[None]:
    """A GPU keeps every pass, because the memory pass swaps tensors out when it is nearly full."""
    if tf.config.list_logical_devices("GPU"):
        yield
        return
    with limit_graph_optimization(simplify), disable_device_autotuning():
        yield
