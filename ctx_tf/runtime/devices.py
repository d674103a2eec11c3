"""The accelerators of this machine, and the check that TensorFlow can use them."""

import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import tensorflow as tf

from ctx_tf.utils.errors import DeviceError

# nvidia-smi's exit statuses for "no device found" and "driver not loaded", as in the Makefile.
_NO_GPU_STATUSES = (6, 9)


class Devices(NamedTuple):
    """The devices of a run, over all workers."""

    replica_count: int = 1
    device_type: str = "CPU"  # "CPU" or "GPU"


def has_nvidia_driver() -> bool:
    program = shutil.which("nvidia-smi")
    if program is None:
        return False
    return subprocess.run([program, "-L"], capture_output=True).returncode not in _NO_GPU_STATUSES


def check_gpu_is_usable() -> None:
    """Rejects a machine whose GPUs TensorFlow cannot use, unless the user has hidden them."""
    cpu_was_chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if cpu_was_chosen or tf.config.list_physical_devices("GPU"):
        return
    if not has_nvidia_driver():
        return
    remedy = (
        "Install the CUDA libraries by running this in a clone of ctx-tf: pip install '.[cuda]'"
        if sys.platform == "linux"
        else "Its GPU build needs Linux or WSL 2, where the command is: pip install '.[cuda]'"
    )
    raise DeviceError(
        f"This machine has an NVIDIA driver, but TensorFlow cannot use any GPU. {remedy} (or "
        "uv sync --extra cuda). To use the CPU instead, set CUDA_VISIBLE_DEVICES=-1."
    )
