"""Short versions of the stress tests in tools/trials.py, which run real processes."""

import signal

import numpy as np
import psutil
import pytest
from tensorflow.python.framework.config import is_op_determinism_enabled

import ctx_tf
from tests import tiny
from tools import trials


@pytest.mark.slow
def test_train_resumes_after_kill_during_save(scenes, tmp_path):
    assert trials.check_kills(scenes.path, tmp_path, 1, "none").endswith("finished 40 steps")


def test_train_saves_on_sigterm(scenes, tmp_path):
    assert (
        trials.check_signals(scenes.path, tmp_path, (signal.SIGTERM,), "none") == "saved on SIGTERM"
    )


@pytest.mark.slow
def test_train_and_evaluate_resumes_after_worker_is_killed(scenes, tmp_path):
    assert "13 images" in trials.check_workers(scenes.path.parent / "raw", tmp_path, 30, "none")


def test_train_is_reproducible_with_any_cache_and_restores_global_state(scenes, tmp_path):
    cache = {"task.model.frozen_stages": 2, "task.train_data.view_count": 2}
    for caller_seed, name in enumerate(["first", "second"]):
        settings = cache | {"task.train_data.feature_cache_gib": caller_seed}
        options = tiny.build_options(context="none", settings=settings)
        np.random.seed(caller_seed)
        ctx_tf.train(scenes.path, tmp_path / name, epochs=3, seed=5, **options)
        assert np.random.rand() == np.random.RandomState(caller_seed).rand()
        assert not is_op_determinism_enabled()
        assert not [x for x in psutil.Process().open_files() if x.path.startswith(str(tmp_path))]
    np.testing.assert_equal(
        *(trials.read_checkpoint_values(tmp_path / name) for name in ("first", "second"))
    )
