import shutil

import pytest

import ctx_tf
from tests import tiny


@pytest.fixture(scope="session")
def overfit_options():
    """Options for a mask model that overfits its training images, and is validated on them."""
    settings = {
        "trainer.train_steps": 240,
        "trainer.validation_interval": 160,
        "trainer.optimizer_config.ema.average_decay": 0.9,
        "task.train_data.parser.aug_rand_hflip": False,
        "task.validation_data.split": "train",
    }
    return tiny.build_options("mask", "full", settings)


@pytest.fixture(scope="session")
def trained(scenes, overfit_options, tmp_path_factory):
    """A model directory, trained on a raw directory that was then deleted, and its metrics."""
    directory = tmp_path_factory.mktemp("trained")
    raw = shutil.copytree(scenes.path.parent / "raw", directory / "raw")
    metrics = ctx_tf.train_and_evaluate(raw, directory / "model", **overfit_options)
    shutil.rmtree(raw)
    return directory / "model", metrics


@pytest.fixture
def model_copy(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copied [model]")
