import os
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf

from ctx_tf.cli.main import main
from ctx_tf.runtime.devices import check_gpu_is_usable
from ctx_tf.runtime.precision import select_training_dtype

PROJECT_ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(os.name == "nt", reason="The fake driver is a shell script.")


@pytest.fixture
def install_driver(tmp_path, monkeypatch):
    """Puts an nvidia-smi with the given exit status on the path. TensorFlow sees no GPU."""

    def install(exit_status):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\nexit {exit_status}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    tf.config.list_physical_devices()  # Read while the suite still hides every GPU.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return install


@pytest.mark.parametrize("exit_status", [0, 18])
def test_train_rejects_a_driver_without_a_usable_gpu(
    install_driver, exit_status, scenes, tmp_path, capsys
):
    install_driver(exit_status)
    model = tmp_path / "model"
    with pytest.raises(SystemExit, match=r"pip install '\.\[cuda\]'.*CUDA_VISIBLE_DEVICES=-1"):
        main(
            ["--mode=train", f"--data={scenes.path}", f"--model_dir={model}", "--config_file=demo"]
        )
    log = Path(capsys.readouterr().err.partition("TensorFlow's log is in ")[2].removesuffix(".\n"))
    assert log.is_file() and not model.exists()
    log.unlink()


@pytest.mark.parametrize(("exit_status", "visible"), [(0, ""), (0, "-1"), (6, "0"), (9, "0")])
def test_check_gpu_is_usable_accepts_a_chosen_cpu_and_an_absent_driver(
    install_driver, monkeypatch, exit_status, visible
):
    install_driver(exit_status)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert check_gpu_is_usable() is None


@pytest.mark.parametrize(("exit_status", "requirement"), [(0, "'.[cuda]'"), (9, "'.'")])
def test_make_installs_cuda_only_with_a_driver(install_driver, exit_status, requirement):
    install_driver(exit_status)
    command = ["make", "--dry-run", "--always-make", "demo"]
    assert f"--editable {requirement}" in subprocess.check_output(
        command, cwd=PROJECT_ROOT, text=True
    )


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [([(9, 0)], "bfloat16"), ([(8, 6), (7, 5)], "float16"), ([(6, 1)], "float32")],
)
def test_select_training_dtype_suits_the_oldest_gpu(monkeypatch, capabilities, expected):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda device_type: capabilities)
    monkeypatch.setattr(
        tf.config.experimental, "get_device_details", lambda gpu: {"compute_capability": gpu}
    )
    assert select_training_dtype(None) == expected
    assert select_training_dtype("float32") == "float32"
