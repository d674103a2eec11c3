"""The Model Garden's optimizers, with a backbone learning rate and an exact weight average."""

from typing import Any

import tensorflow as tf
import tf_keras
from official.core import config_definitions
from official.modeling import optimization, performance
from official.modeling.optimization import optimizer_factory

from ctx_tf.configs import schema
from ctx_tf.modeling.parameter_groups import ParameterGroup, get_parameter_group
from ctx_tf.optimization.muon import Muon
from ctx_tf.runtime.private_apis import create_optimizer_slots

type Optimizer = tf_keras.optimizers.legacy.Optimizer


class _BackboneLearningRate(tf_keras.optimizers.legacy.Optimizer):
    """A mixin that multiplies the learning rate of `BACKBONE` variables by `backbone_factor`."""

    backbone_factor = 1.0

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable, apply_state: dict) -> Any:
        if get_parameter_group(var) is ParameterGroup.BACKBONE:
            key = var.device, var.dtype.base_dtype
            coefficients = {
                name: value * self.backbone_factor if name in ("lr", "lr_t") else value
                for name, value in apply_state[key].items()
            }
            apply_state = {key: coefficients}
        return super()._resource_apply_dense(grad, var, apply_state)


class WeightAverage(optimization.ExponentialMovingAverage):
    """The Model Garden's EMA. It has no public access to its optimizer or its averages."""

    @property
    def inner_optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def learning_rate(self) -> Any:
        return self._optimizer.learning_rate

    def swap_weights(self) -> None:
        # The base class's swap adds and subtracts, which rounds the weights at every validation.
        for average, weight in zip(self._average_weights, self._model_weights, strict=True):
            previous = tf.identity(average)
            average.assign(weight)
            weight.assign(previous)


def build_optimizer(
    config: schema.Optimization, runtime: config_definitions.RuntimeConfig | None
) -> Optimizer:
    optimizer_class = optimizer_factory.LEGACY_OPTIMIZERS_CLS[config.optimizer.type]
    arguments = {
        key: value for key, value in config.optimizer.get().as_dict().items() if value is not None
    }
    if config.optimizer.type == "adamw" and config.muon_rate_factor:
        optimizer_class, arguments["rate_factor"] = Muon, config.muon_rate_factor
        if runtime is not None and runtime.mixed_precision_dtype == "bfloat16":
            arguments["compute_dtype"] = "bfloat16"
    learning_rate = optimization.OptimizerFactory(config).build_learning_rate()
    optimizer_class = type(optimizer_class.__name__, (_BackboneLearningRate, optimizer_class), {})
    optimizer = optimizer_class(learning_rate=learning_rate, **arguments)
    optimizer.backbone_factor = config.backbone_learning_rate_factor
    if runtime is not None:
        use_float16 = runtime.mixed_precision_dtype == "float16"
        optimizer = performance.configure_optimizer(optimizer, use_float16, runtime.loss_scale)
    return optimizer if config.ema is None else WeightAverage(optimizer, **config.ema.as_dict())


def _unwrap_optimizer(optimizer: Optimizer) -> list[Optimizer]:
    """`optimizer` and those that it wraps, outermost first."""
    inner = getattr(optimizer, "inner_optimizer", None)
    return [optimizer] + ([] if inner is None else _unwrap_optimizer(inner))


def find_loss_scaler(optimizer: Optimizer) -> tf_keras.mixed_precision.LossScaleOptimizer | None:
    scaler_class = tf_keras.mixed_precision.LossScaleOptimizer
    return next((x for x in _unwrap_optimizer(optimizer) if isinstance(x, scaler_class)), None)


def create_state(optimizer: Optimizer, variables: list[tf.Variable]) -> None:
    """Creates the slots, which would otherwise make the first step trace twice."""
    create_optimizer_slots(_unwrap_optimizer(optimizer)[-1], variables)
