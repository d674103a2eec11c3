"""What a release stored opens in every later one, and gives the same results."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import ctx_tf
from ctx_tf.api.training import load_trained_model
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.records import read_split
from ctx_tf.images.graph_decoding import decode_image
from ctx_tf.training.model_directory import ModelDirectory
from tests import tiny
from tests.training.stored_models import unpack_archive
from tools.trials import read_checkpoint_values


def test_experiment_config_inherits_format_1_architecture(tmp_path):
    records, model = unpack_archive(1, tmp_path)
    config = ctx_tf.experiment_config(records, params_override={"task.init_checkpoint": str(model)})
    optimization, stage = config.trainer.optimizer_config, config.task.model.context.second_stage
    assert not config.task.model.standardised and not stage.rivals
    assert stage.type == "repooled" and stage.edges
    assert not optimization.muon_rate_factor
    assert optimization.learning_rate.cosine.initial_learning_rate == 5e-4
    settings = {"task.init_checkpoint": str(model), "task.model.standardised": True}
    with pytest.raises(ctx_tf.UserError, match="standardised follows from"):
        ctx_tf.experiment_config(records, params_override=settings)


def detect_first_image(records, model_directory):
    """Runs eagerly, which is faster than tracing for one image."""
    model = load_trained_model(model_directory, "latest", {}).model
    encoded = next(read_split(Dataset.load(records), "train")).encoded
    pixels, size = decode_image(tf.constant(encoded), model.preprocessor.compute_target_size)
    target_size = model.preprocessor.compute_target_size(size)
    images = model.preprocessor(pixels, target_size)[None]
    outputs = model.detect(images, tf.cast(target_size, tf.float32)[None])
    return {
        "boxes": outputs["detection_boxes"][0].numpy() * np.tile(size / target_size, 2),
        "scores": outputs["detection_scores"][0].numpy(),
        "labels": outputs["detection_classes"][0].numpy(),
        "masks": outputs["detection_masks"][0].numpy().mean(axis=1),
    }


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_stored_model_gives_recorded_detections(version, tmp_path):
    """stored_detections.npz holds the top detections, with each mask's column means.

    Release 0.4.0 gave those of formats 1 to 3.
    """
    records, model = unpack_archive(version, tmp_path)
    recorded = np.load(Path(__file__).with_name("stored_detections.npz"))
    for name, values in detect_first_image(records, model).items():
        expected = recorded[f"format_{version}_{name}"]
        tolerance = 1e-2 if name == "boxes" else 1e-3
        np.testing.assert_allclose(values[: len(expected)], expected, atol=tolerance)


def test_stored_model_keeps_its_training_images(tmp_path):
    records, model = unpack_archive(4, tmp_path)
    images = ModelDirectory(model).read_training_images()
    assert len(images.digests) == Dataset.load(records).splits["train"].pictures


# The test below this one resumes format 3 in every run of the suite.
@pytest.mark.parametrize(
    "version", [1, *(pytest.param(x, marks=pytest.mark.slow) for x in (2, 3, 4, 5))]
)
def test_stored_model_resumes(version, tmp_path):
    records, model = unpack_archive(version, tmp_path)
    stored, before = json.loads((model / "metrics.json").read_text()), read_checkpoint_values(model)
    settings = tiny.ONE_DEVICE | {"trainer.train_steps": stored["step"] + 1}
    ctx_tf.train(records, model, params_override=settings)
    after = read_checkpoint_values(model)
    assert after.keys() == before.keys()
    assert [x for key, x in after.items() if "optimizer/iter/" in key] == [stored["step"] + 1]
    for key in (key for key in before if key.startswith("model/") and "OPTIMIZER" not in key):
        np.testing.assert_allclose(after[key], before[key], atol=1e-3)
    assert json.loads((model / "model.json").read_text())["format_version"] == 5


def test_train_and_evaluate_compares_stored_best_checkpoint_during_training(tmp_path):
    records, model = unpack_archive(3, tmp_path)
    stored = json.loads((model / "metrics.json").read_text())
    (model / "best").mkdir()
    for path in model.glob("ckpt-250.*"):
        path.copy_into(model / "best")
    record = {"step": 250, "AP": 0.1, "scored_on": "train of an earlier conversion"}
    (model / "best" / "best.json").write_text(json.dumps(record))
    names = ("steps_per_loop", "validation_interval")
    settings = {f"trainer.{name}": 1 for name in names} | {"trainer.train_steps": 252}
    metrics = ctx_tf.train_and_evaluate(records, model, params_override=settings | tiny.ONE_DEVICE)
    assert metrics["step"] == 252
    assert metrics["AP"] == pytest.approx(stored["AP"], abs=0.03)
    assert metrics["mask"]["AP"] == pytest.approx(stored["mask"]["AP"], abs=0.03)
    best = json.loads((model / "best" / "best.json").read_text())
    assert (best["step"], best["AP"]) == (250, 1.0)  # No later step can exceed that AP.
    assert [x for key, x in read_checkpoint_values(model).items() if "/iter/" in key] == [252]
