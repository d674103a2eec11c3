import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

import ctx_tf
from ctx_tf.data.scenes import write_scenes
from ctx_tf.utils.console import log_to_console

os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # tools/check_devices.py covers GPUs.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The suite runs in several processes, and its models are too small to share among threads.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_configure():
    """Three logical devices stand in for GPUs. They must exist before any operation runs."""
    gc.disable()  # See `collect_garbage`.
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps tests that share a costly session fixture, or a file's fixtures, in one process."""
    for item in items:
        shared = (x for x in ("trained", "stored_run", "exported") if x in item.fixturenames)
        group = next(shared, item.path.stem)
        item.add_marker(pytest.mark.xdist_group(group))
    # The longest tests start first, so that both processes finish together.
    items.sort(key=lambda item: item.path.parent.name not in ("training", "tasks", "cli", "tests"))


@pytest.fixture(autouse=True)
def collect_garbage():
    """Tracing creates millions of long-lived objects. This scans each of them only once."""
    gc.disable()
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def console_output():
    """Prints the library's log as the command line does, so that `capsys` captures it."""
    with log_to_console():
        yield


@pytest.fixture(autouse=True)
def reset_keras_setting():
    """A command that ran in this process must not change how later child processes start."""
    os.environ.pop("TF_USE_LEGACY_KERAS", None)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A conversion of generated scenes, whose source is in `raw` beside it."""
    directory = tmp_path_factory.mktemp("scenes")
    write_scenes(directory / "raw", {"train": 11, "val": 13})
    return ctx_tf.convert(directory / "raw", directory / "records")


@pytest.fixture(scope="session")
def shared_data():
    """The real datasets, which live outside the project."""
    path = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("../shared/data is absent")
    return path
