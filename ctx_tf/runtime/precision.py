"""The dtype that the network computes in. Boxes, losses and weights stay in float32."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf
import tf_keras

from ctx_tf.runtime.private_apis import is_onednn_enabled

_CPU_INFO = Path("/proc/cpuinfo")
# The first compute capabilities whose tensor cores support each dtype.
_BFLOAT16_CAPABILITY, _FLOAT16_CAPABILITY = (8, 0), (7, 0)


def select_training_dtype(configured_dtype: str | None) -> str:
    """Returns `configured_dtype`, or else the fastest dtype that every local device supports."""
    if configured_dtype:
        return configured_dtype
    if gpus := tf.config.get_visible_devices("GPU"):
        details = map(tf.config.experimental.get_device_details, gpus)
        capability = min(detail.get("compute_capability", (0, 0)) for detail in details)
        if capability >= _BFLOAT16_CAPABILITY:
            return "bfloat16"
        return "float16" if capability >= _FLOAT16_CAPABILITY else "float32"
    has_bfloat16 = _CPU_INFO.is_file() and "avx512_bf16" in _CPU_INFO.read_text()
    return "bfloat16" if has_bfloat16 and is_onednn_enabled() else "float32"


@contextlib.contextmanager
def use_compute_dtype(dtype: str) -> Iterator[None]:
    """Layers built in this block compute in `dtype`."""
    previous = tf_keras.mixed_precision.global_policy()
    tf_keras.mixed_precision.set_global_policy(dtype if dtype == "float32" else f"mixed_{dtype}")
    try:
        yield
    finally:
        tf_keras.mixed_precision.set_global_policy(previous)
