"""Process-wide settings that make TensorFlow faster. A library must not make them."""

import atexit
import ctypes
import gc
import importlib
import os
import platform
import sys

# TensorFlow spends nearly half its import on these. Only Keras needs them, which can still be
# imported later, and TensorFlow continues without them when they are missing.
_SKIPPED_IMPORTS = ("keras.src.optimizers", "tf_keras.src.optimizers", "scipy.sparse")
_GC_THRESHOLD = 200_000
# Parameters of glibc's `mallopt`.
_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3


def configure_malloc() -> None:
    """Makes glibc keep freed blocks of up to 32 MiB, which is its maximum.

    Eigen allocates scratch buffers for every matrix product. By default glibc returns them to the
    system, and faulting their pages in again takes a sixth of a CPU's training time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TOP_PAD, 64 * 2**20)


def preload_tensorflow() -> None:
    # Importing and tracing create millions of long-lived objects; scanning them takes seconds.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    hidden_names = [name for name in _SKIPPED_IMPORTS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]
    gc.disable()
    try:
        importlib.import_module("tensorflow")
    finally:
        gc.enable()
        for name in hidden_names:
            del sys.modules[name]
    # The Model Garden's type hints name `tf.optimizers`, which would otherwise load Keras 3.
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
