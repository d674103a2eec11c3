import os
import subprocess
import sys

import numpy as np
import pytest

from ctx_tf.runtime import cpu_kernels

ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
EIGEN = {ONEDNN: "0", "TF_CPU_ALLOCATOR_USE_BFC": "true"}
AVX2 = {"baseline": ["X86_V2"], "found": ["X86_V3"], "not found": ["X86_V4"]}
AVX_512 = {"baseline": ["X86_V2"], "found": ["X86_V3", "X86_V4"]}
ARM = {"baseline": ["NEON", "ASIMD"]}


def configure_environment(monkeypatch, extensions, environment):
    with monkeypatch.context() as patch:
        patch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": extensions})
        patch.setattr(os, "environ", environment)
        patch.delitem(sys.modules, "tensorflow")
        cpu_kernels.configure_cpu_kernels()
    return environment


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("extensions", "expected"),
    [
        (AVX2, EIGEN),
        (AVX_512, {ONEDNN: "1"}),
        (ARM, {}),
    ],
)
def test_configure_cpu_kernels_enables_onednn_with_avx_512_only(monkeypatch, extensions, expected):
    assert configure_environment(monkeypatch, extensions, {}) == expected


def test_configure_cpu_kernels_keeps_the_users_setting_and_warns_if_it_is_slow(monkeypatch):
    assert configure_environment(monkeypatch, AVX_512, {ONEDNN: "0"})[ONEDNN] == "0"
    with pytest.warns(UserWarning, match=f"{ONEDNN}=0"):
        assert configure_environment(monkeypatch, AVX2, {ONEDNN: "1"})[ONEDNN] == "1"


def test_configure_cpu_kernels_queries_an_imported_tensorflow(monkeypatch):
    from tensorflow.python.util import _pywrap_util_port

    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": AVX2})
    monkeypatch.setattr(os, "environ", {ONEDNN: "0"})
    monkeypatch.setattr(_pywrap_util_port, "IsMklEnabled", lambda: True)
    with pytest.warns(UserWarning, match="before TensorFlow"):
        cpu_kernels.configure_cpu_kernels()


def test_importing_ctx_tf_avoids_the_reference_convolution():
    script = (
        "import ctx_tf, tensorflow as tf;"
        "kernel = tf.Variable(tf.ones([3, 3, 16, 16]));"
        "tf.function(lambda x: tf.nn.conv2d(x, kernel, 1, 'SAME'))(tf.ones([1, 8, 8, 16]))"
    )
    environment = {name: value for name, value in os.environ.items() if name != ONEDNN}
    environment["ONEDNN_VERBOSE"] = "1"
    log = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "convolution,ref" not in log
