"""Muon (Jordan et al., 2024) for randomly initialized hidden kernels.

A few directions dominate the gradient of a layer with correlated inputs, such as a RoI's samples.
Muon equalizes the momentum's singular values, so the other directions are learned as quickly.
"""

from typing import Any

import tensorflow as tf
from official.modeling.optimization import legacy_adamw

from ctx_tf.modeling.parameter_groups import ParameterGroup, get_parameter_group

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# Fewer steps and blocks of columns cost a fraction of the exact form, and gain nearly as much.
_NEWTON_SCHULZ_STEPS = 3
_BLOCK_WIDTH = 128
_UPDATE_RMS = 0.2  # The root mean square of a typical Adam update, at a learning rate of 1.


def _is_hidden_kernel(variable: tf.Variable) -> bool:
    return get_parameter_group(variable) is ParameterGroup.HIDDEN_KERNEL


def orthogonalize(kernel: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Equalizes the singular values of a kernel [..., outputs], at a root mean square of 1."""
    outputs = kernel.shape[-1]
    width = outputs if outputs % _BLOCK_WIDTH else _BLOCK_WIDTH
    blocks = tf.reshape(tf.cast(kernel, dtype), [-1, outputs // width, width])
    blocks = tf.transpose(blocks, [1, 0, 2])
    gram = tf.cast(tf.matmul(blocks, blocks, transpose_a=True), tf.float32)
    blocks @= tf.cast(_compute_newton_schulz_factor(gram), dtype)
    orthogonalized = tf.cast(tf.reshape(tf.transpose(blocks, [1, 0, 2]), kernel.shape), tf.float32)
    mean_square = tf.nn.l2_loss(orthogonalized) * (2 / kernel.shape.num_elements())
    return orthogonalized * tf.math.rsqrt(mean_square + 1e-20)


def _compute_newton_schulz_factor(gram: tf.Tensor) -> tf.Tensor:
    """The matrices [N, W, W] that all the steps together multiply tall blocks [N, H, W] by.

    Each step's factor is a polynomial of the blocks' Gram matrices `gram` [N, W, W], so the steps
    need only those, and cost nothing that grows with H.
    """
    constant, linear, quadratic = _NEWTON_SCHULZ_COEFFICIENTS
    diagonal = constant * tf.eye(gram.shape[-1])
    bound = tf.norm(gram, axis=[1, 2], keepdims=True) + 1e-20  # No singular value may exceed 1.
    gram /= bound

    def compute_step_factor(gram: tf.Tensor) -> tf.Tensor:
        return diagonal + linear * gram + quadratic * (gram @ gram)

    product = factor = compute_step_factor(gram)
    for _ in range(_NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = compute_step_factor(gram)
        product @= factor
    return product * tf.math.rsqrt(bound)


class Muon(legacy_adamw.AdamWeightDecay):
    """AdamW, except that `HIDDEN_KERNEL` uses Muon, at `rate_factor` times the learning rate.

    The underscored methods are those that Keras' legacy optimizers define for subclasses, and
    `_do_use_weight_decay` applies the Model Garden's `exclude_from_weight_decay`.
    """

    def __init__(self, rate_factor: float, compute_dtype: str = "float32", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._rate_factor = rate_factor
        self._compute_dtype = tf.as_dtype(compute_dtype)

    def _create_slots(self, var_list: list[tf.Variable]) -> None:
        super()._create_slots([x for x in var_list if not _is_hidden_kernel(x)])
        for variable in filter(_is_hidden_kernel, var_list):
            self.add_slot(variable, "m")

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable, apply_state: dict) -> Any:
        if not _is_hidden_kernel(var):
            return super()._resource_apply_dense(grad, var, apply_state)
        state, slot = apply_state[var.device, var.dtype.base_dtype], self.get_slot(var, "m")
        learning_rate, beta = state["lr_t"] * self._rate_factor, state["beta_1_t"]
        momentum = beta * slot + grad
        direction = orthogonalize(grad + beta * momentum, self._compute_dtype)
        decay_factor = (
            1 - learning_rate * self.weight_decay_rate
            if self._do_use_weight_decay(var.name)
            else 1.0
        )
        return tf.group(
            slot.assign(momentum),
            var.assign(var * decay_factor - direction * (learning_rate * _UPDATE_RMS)),
        )
