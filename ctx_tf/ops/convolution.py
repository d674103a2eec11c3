"""Convolution that uses Winograd's method in training steps, where that is faster.

Other graphs keep `Conv2D`, which export formats and their passes recognize.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import tensorflow as tf
import tf_keras

from ctx_tf.ops import winograd
from ctx_tf.runtime.private_apis import is_onednn_enabled

# With fewer channels, the transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS = 128
# Training transforms every kernel and its gradient in each step, which favors small tiles.
_TILE_SIZE = 4

_is_training = contextvars.ContextVar("is_training", default=False)


@contextlib.contextmanager
def use_training_convolutions() -> Iterator[None]:
    """Lets `convolve` use Winograd's method within the block, in this thread."""
    token = _is_training.set(True)
    try:
        yield
    finally:
        _is_training.reset(token)


def convolve(features: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Equals `conv2d(features, kernel, 1, "SAME")` for [B, H, W, C] and [h, w, C, D]."""
    if (
        _is_training.get()
        and features.dtype == tf.float32
        and kernel.shape[:2] == [3, 3]
        and min(kernel.shape[2:]) >= _MIN_WINOGRAD_CHANNELS
        and not is_onednn_enabled()
        and not tf.config.list_logical_devices("GPU")
    ):
        return winograd.convolve(features, kernel, _TILE_SIZE)
    return tf.nn.conv2d(features, kernel, 1, "SAME")


def install_convolve(model: tf.Module) -> None:
    """Makes each Keras convolution of `model` that equals `convolve` call it."""
    for layer in model.submodules:
        if (
            type(layer) is tf_keras.layers.Conv2D
            and layer.strides == layer.dilation_rate == (1, 1)
            and (layer.padding, layer.data_format, layer.groups) == ("same", "channels_last", 1)
        ):
            layer.convolution_op = convolve
