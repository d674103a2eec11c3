"""Selects one of TensorFlow's two sets of CPU kernels, oneDNN's or Eigen's.

oneDNN's are faster with AVX-512. On other x86 processors, TensorFlow 2.22 runs a float32
convolution of a single image by a variable in oneDNN's reference loop, hundreds of times slower
than Eigen's kernel. TensorFlow's own choice is wrong for some processors of each kind.
"""

import os
import sys
import warnings

import numpy as np

from ctx_tf.runtime.private_apis import is_onednn_enabled

_ONEDNN_VARIABLE = "TF_ENABLE_ONEDNN_OPTS"
_AVX_512 = "X86_V4"


def configure_cpu_kernels() -> None:
    """Sets the variables that TensorFlow reads on import, unless the user has set them."""
    extensions = np.show_config("dicts")["SIMD Extensions"]
    features = [*extensions.get("baseline", ()), *extensions.get("found", ())]
    if _AVX_512 in features:
        os.environ.setdefault(_ONEDNN_VARIABLE, "1")
    elif any(name.startswith("X86") for name in features):
        os.environ.setdefault(_ONEDNN_VARIABLE, "0")
        # As under oneDNN, tensors then reuse memory, and do not fault in new pages on every call.
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
        if _will_use_onednn():
            warnings.warn(
                "oneDNN is on, and without AVX-512 it makes batches of one image hundreds of times "
                f"slower, except in new exports. Set {_ONEDNN_VARIABLE}=0, or leave it unset and "
                "import ctx_tf before TensorFlow.",
                stacklevel=2,
            )


def _will_use_onednn() -> bool:
    if "tensorflow" not in sys.modules:
        return os.environ[_ONEDNN_VARIABLE] in ("1", "true")
    return is_onednn_enabled()
