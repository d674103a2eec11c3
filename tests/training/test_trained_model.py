"""Evaluation, export and further training of a finished run."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ctx_tf
from ctx_tf.data.records import read_split
from ctx_tf.evaluation.metrics import compute_box_ap
from ctx_tf.serving.export.passes import convolutions
from ctx_tf.training.evaluation_data import select_split
from ctx_tf.training.evaluator import Evaluator
from ctx_tf.training.history import read_curves
from ctx_tf.training.loading import load_detector
from ctx_tf.training.model_directory import ModelDirectory
from ctx_tf.training.training_images import TrainingImages
from ctx_tf.utils.errors import UserError
from tests import tiny
from tools.trials import read_checkpoint_values


def compute_reference_ap(scenes, results, kind):
    ground_truth = COCO(scenes.path.parent / "raw" / "annotations" / "instances_train.json")
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(results)), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def load_model(directory):
    config = ModelDirectory(directory).read().setup.config
    return config, load_detector(config, ModelDirectory(directory), "latest")[0]


def test_train_overfits_small_dataset(trained):
    directory, metrics = trained
    assert metrics["AP50"] > 0.9 and metrics["mask"]["AP50"] > 0.9
    assert json.loads((directory / "metrics.json").read_text()) == metrics
    curves = read_curves(directory)
    assert curves["training_loss"][-1][1] < curves["training_loss"][0][1] / 3
    assert [step for step, _ in curves["AP"]] == [160]
    assert "<svg" in (directory / "report.html").read_text(encoding="utf-8")


def test_metrics_equal_pycocotools_on_source(trained, scenes):
    directory, metrics = trained
    for kind, values in {"bbox": metrics, "segm": metrics["mask"]}.items():
        expected = compute_reference_ap(scenes, directory / "coco_results.json", kind)
        assert values["AP"] == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def served(trained, tmp_path_factory):
    return ctx_tf.export(trained[0], tmp_path_factory.mktemp("served"))


def test_predict_on_export_agrees_with_metrics(trained, served, scenes, tmp_path):
    metrics = trained[1]
    result = ctx_tf.predict(served, scenes.path, tmp_path / "result", split="train")
    for kind, values in {"bbox": metrics, "segm": metrics["mask"]}.items():
        assert compute_reference_ap(scenes, result.predictions, kind) == pytest.approx(
            values["AP"], abs=2e-3
        )


def test_export_in_bfloat16_halves_size_and_keeps_ap(trained, served, scenes, tmp_path):
    version = ctx_tf.export(trained[0], tmp_path / "served", precision="bfloat16")
    sizes = [next(x.glob("variables/*.data-*")).stat().st_size for x in (version, served)]
    assert sizes[0] < 0.6 * sizes[1]
    result = ctx_tf.predict(version, scenes.path, tmp_path / "result", split="train")
    ap = compute_reference_ap(scenes, result.predictions, "bbox")
    assert ap == pytest.approx(trained[1]["AP"], abs=0.02)


@pytest.mark.slow
def test_export_with_winograd_keeps_detections_in_session(
    trained, served, scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr(convolutions, "_MIN_WINOGRAD_CHANNELS", 1)  # This detector is narrow.
    monkeypatch.setattr(convolutions, "_MIN_WINOGRAD_CELLS", 200)
    version = ctx_tf.export(trained[0], tmp_path / "served")
    rewritten = [b"DeviceIndex" in (x / "saved_model.pb").read_bytes() for x in (version, served)]
    assert rewritten == [True, False]

    images = [record.encoded for record in read_split(scenes, "train")]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(version))
        signature = meta_graph.signature_def["serving_default"]
        outputs = {key: output.name for key, output in signature.outputs.items()}
        batch = session.run(outputs, {signature.inputs["image_bytes"].name: images})
    for row, direct in enumerate(ctx_tf.load_predictor(served)(images)):
        count = batch["num_detections"][row]
        assert count > 0
        np.testing.assert_allclose(batch["detection_boxes"][row, :count], direct.boxes, atol=0.05)
        np.testing.assert_allclose(batch["detection_masks"][row, :count], direct.masks, atol=0.01)


def test_load_predictor_equals_mixed_batch_of_export(trained, served, scenes):
    images = [record.encoded for record in read_split(scenes, "val")]
    served = tf.saved_model.load(served)
    batch = served.signatures["serving_default"](image_bytes=tf.constant(images))
    for row, alone in enumerate(ctx_tf.load_predictor(trained[0])(images)):
        count = batch["num_detections"][row]
        assert count > 0
        np.testing.assert_allclose(batch["detection_boxes"][row, :count], alone.boxes, atol=1e-3)
        np.testing.assert_allclose(batch["detection_masks"][row, :count], alone.masks, atol=1e-4)


def test_detect_depends_on_neighbors_after_training(trained):
    config, model = load_model(trained[0])
    config.task.train_data.input_path = [str(next((trained[0] / "data").glob("raw-*")))]
    batch = tiny.read_first_batch(tiny.DetectionTask(config.task))
    with_neighbors = model.detect(batch["image"], batch["size"])["detection_scores"]
    model.refiner.context.use_neighbours = False
    without = model.detect(batch["image"], batch["size"])["detection_scores"]
    assert np.abs(with_neighbors - without).max() > 1e-4


@pytest.mark.slow
def test_evaluator_gives_same_metrics_on_three_replicas(trained, scenes):
    directory = ModelDirectory(trained[0])
    config = directory.read().setup.config
    config.task.validation_data.global_batch_size = 6
    data = select_split(scenes.path, scenes, "all", TrainingImages())
    with tiny.get_strategy(3).scope():
        evaluation = Evaluator(config, data).evaluate(directory.find_checkpoint("latest"))
    assert evaluation.metrics["pictures"] == 24  # Both splits number their images from 1.
    train_indices = [i for i, x in enumerate(read_split(scenes, "all")) if "train" in x.file_name]
    train_ap = compute_box_ap(evaluation.scored_split.select_images(train_indices))["AP"]
    assert train_ap == pytest.approx(trained[1]["AP"], abs=1e-6)


def test_evaluate_gives_same_metrics_for_export(trained, served, scenes, tmp_path):
    metrics = ctx_tf.evaluate(served, scenes.path, split="train", output=tmp_path)
    assert metrics["AP"] == pytest.approx(trained[1]["AP"], abs=2e-3)
    assert metrics["mask"]["AP"] == pytest.approx(trained[1]["mask"]["AP"], abs=2e-3)
    assert metrics["step"] == 240 and metrics["data"]["included_training_images"] == 11
    metadata = json.loads((served / "assets.extra" / "ctx_tf.json").read_text())
    assert metadata["score_threshold"] == trained[1]["best_f1"]["threshold"]


def test_train_and_evaluate_repeats_metrics_of_moved_run(trained, model_copy, overfit_options):
    raw = ModelDirectory(model_copy).read().data
    assert ctx_tf.train_and_evaluate(raw, model_copy, **overfit_options) == trained[1]


def test_evaluate_matches_classes_by_name_with_best_checkpoint(model_copy, scenes, tmp_path):
    raw = shutil.copytree(scenes.path.parent / "raw", tmp_path / "renumbered")
    for file in (raw / "annotations").iterdir():
        document = json.loads(file.read_text().replace('"star"', '"comet"'))
        for category in document["categories"]:
            category["id"] = 50 - category["id"]
        for entry in document["annotations"]:
            entry["category_id"] = 50 - entry["category_id"]
        file.write_text(json.dumps(document))
    metrics = ctx_tf.evaluate(model_copy, raw, checkpoint="best", params_override=tiny.ONE_DEVICE)
    best = json.loads((model_copy / "best" / "best.json").read_text())
    assert (
        metrics["step"] == best["step"] and best["AP"] >= read_curves(model_copy)["AP"][0][1] - 1e-6
    )
    ap50 = {name: values["AP50"] for name, values in metrics["per_class"].items()}
    assert ap50.pop("comet") == 0 and min(ap50.values()) > 0.8

    with pytest.raises(UserError, match=r"Only in the data: comet\. Only in the model: star"):
        ctx_tf.train(raw, model_copy)


@pytest.mark.slow
def test_train_keeps_frozen_detector_bit_equal(trained, scenes, tmp_path):
    settings = {"task.init_checkpoint": str(trained[0]), "task.freeze_detector": True}
    ctx_tf.train(
        scenes.path, tmp_path, context="paper", epochs=2, params_override=settings | tiny.ONE_DEVICE
    )
    source = load_model(trained[0])[1]
    model = load_model(tmp_path)[1]
    for part in ("backbone", "decoder", "rpn_head", "detection_head", "mask_head"):
        getattr(model, part).trainable = True  # Keras lists frozen weights in another order.
        np.testing.assert_equal(*(getattr(x, part).get_weights() for x in (model, source)))
    for part in (model.proposal_refiner, model.region_pooling, model.paper_refiner):
        assert all(np.any(weight) for weight in part.get_weights())


@pytest.mark.slow
def test_train_resumes_optimizer_with_longer_schedule(model_copy, scenes):
    model_copy = model_copy.rename(model_copy.with_name("moved"))
    ctx_tf.train(scenes.path, model_copy, epochs=90, params_override=tiny.ONE_DEVICE)
    trainer = ModelDirectory(model_copy).read().setup.config.trainer
    assert trainer.train_steps == trainer.optimizer_config.learning_rate.cosine.decay_steps == 248
    assert [
        x for key, x in read_checkpoint_values(model_copy).items() if "optimizer/iter/" in key
    ] == [248]
    assert read_curves(model_copy)["training_loss"][-1][1] < 1.5
    assert not (model_copy / "metrics.json").exists()
    (archived,) = model_copy.glob("evaluations/*step240*/metrics.json")
    assert json.loads(archived.read_text())["step"] == 240
