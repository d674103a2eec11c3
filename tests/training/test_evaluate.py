"""Which images the public functions evaluate, and which files they replace.

The network is replaced by one that returns ground truth, so that nothing is traced.
"""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from PIL import Image

import ctx_tf
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.records import read_split
from ctx_tf.data.scenes import write_scenes
from ctx_tf.evaluation.accumulator import DetectionAccumulator
from ctx_tf.evaluation.report import writer
from ctx_tf.training import evaluator
from ctx_tf.training.model_directory import ModelDirectory
from tests import tiny
from tests.training.stored_models import unpack_archive

LIMIT_KEY = "task.model.detection_generator.max_num_detections"


@pytest.fixture(autouse=True)
def recalls(monkeypatch):
    """Maps a step to the fraction of images in which its weights detect the objects."""
    recalls = {250: 0.5}

    def build_detector(config, dtype):
        limit = config.task.model.detection_generator.max_num_detections
        return SimpleNamespace(include_mask=False, refiner=None, max_detections=limit)

    def build_trainer(config, task, model, optimizer, train):
        def detect(on_progress):
            data = config.task.validation_data
            dataset = Dataset.load(Path(data.input_path[0]))
            records = list(read_split(dataset, data.split))
            outputs = DetectionAccumulator(dataset.classes, dataset.classes)
            for index, record in enumerate(records):
                count = model.max_detections * (index < recalls[model.step] * len(records))
                row = {
                    "source_id": index,
                    "scale": np.ones(2),
                    "proposal_boxes": record.boxes,
                    "detection_boxes": record.boxes[:count],
                    "detection_classes": record.labels[:count],
                    "detection_scores": np.full(len(record.labels), 0.9)[:count],
                }
                outputs.add({name: np.array([value]) for name, value in row.items()})
            return outputs

        return SimpleNamespace(detect=detect, model=model)

    monkeypatch.setattr(evaluator, "build_detector", build_detector)
    monkeypatch.setattr(evaluator, "Trainer", build_trainer)
    monkeypatch.setattr(evaluator, "restore_weights", lambda m, _, x: setattr(m, "step", x.step))
    monkeypatch.setattr(writer, "write_report", lambda path, title, **_: path.write_text(title))
    return recalls


def create_run(directory, raw, train_split="train"):
    """A finished run of format 3 on `raw`, with its conversion and without results."""
    _, model = unpack_archive(3, directory)
    (model / "metrics.json").unlink()
    description = read_json(model / "model.json") | {"data": [str(raw)]}
    (model / "model.json").write_text(json.dumps(description))
    params = yaml.safe_load((model / "params.yaml").read_text())
    params["task"]["validation_data"]["split"] = "val"
    params["task"]["train_data"]["split"] = train_split
    (model / "params.yaml").write_text(yaml.safe_dump(params))
    ModelDirectory(model).prepare_dataset(raw)
    return model


@pytest.fixture
def raw(scenes, tmp_path):
    return shutil.copytree(scenes.path.parent / "raw", tmp_path / "raw")


@pytest.fixture
def model(raw, tmp_path):
    return create_run(tmp_path, raw)


def read_json(path):
    return json.loads(path.read_text())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def remove_first_image(raw, split):
    path = raw / "annotations" / f"instances_{split}.json"
    document = read_json(path)
    image = document["images"].pop(0)
    document["annotations"] = [x for x in document["annotations"] if x["image_id"] != image["id"]]
    path.write_text(json.dumps(document))
    (raw / split / image["file_name"]).unlink()


def copy_split(raw, split, directory, name=None):
    """Copies one split into a dataset whose only split is `name`, or that names none."""
    shutil.copytree(raw / split, directory / (name or "images"))
    annotations = directory / f"instances_{name or 'default'}.json"
    shutil.copy(raw / "annotations" / f"instances_{split}.json", annotations)
    return directory


def reencode_images(directory):
    for path in directory.rglob("*.jpg"):
        Image.open(path).convert("RGB").save(path, quality=70)


def add_best_checkpoint(model, step):
    (model / "best").mkdir()
    for path in model.glob("ckpt-250.*"):
        suffix = path.name.partition(".")[2]
        (model / "best" / f"ckpt-{step}.{suffix}").write_bytes(b"other weights")
    record = {"step": step, "AP": 0.2, "scored_on": "val of an earlier conversion"}
    (model / "best" / "best.json").write_text(json.dumps(record))


def test_train_and_evaluate_replaces_best_only_if_beaten_on_same_images(raw, model, recalls):
    add_best_checkpoint(model, 100)
    recalls[100] = 1.0
    first = ctx_tf.train_and_evaluate(raw, model, params_override=tiny.ONE_DEVICE)
    best = read_json(model / "best" / "best.json")
    assert (best["step"], best["AP"], best["data"]) == (100, 1.0, first["data"])

    recalls[100] = 0.0  # It shows only if the best checkpoint is evaluated again.
    remove_first_image(raw, "train")
    assert (
        ctx_tf.train_and_evaluate(raw, model, params_override=tiny.ONE_DEVICE)["data"]
        == first["data"]
    )
    assert read_json(model / "best" / "best.json") == best

    remove_first_image(raw, "val")
    assert (
        ctx_tf.train_and_evaluate(raw, model, params_override=tiny.ONE_DEVICE)["data"]["digest"]
        != first["data"]["digest"]
    )
    assert read_json(model / "best" / "best.json")["step"] == 250
    assert [path.name for path in (model / "best").glob("*.index")] == ["ckpt-250.index"]


@pytest.mark.parametrize(
    "options", [{"split": "train"}, {"precision": "bfloat16"}, {"image_size": 64}]
)
def test_evaluate_keeps_results_of_run(model, options, capsys):
    own = ctx_tf.evaluate(model)
    metrics = ctx_tf.evaluate(model, **options)
    (path,) = model.glob("evaluations/*/metrics.json")
    assert read_json(path) == metrics != own == read_json(model / "metrics.json")
    assert str(path) in capsys.readouterr().out
    assert ctx_tf.evaluate(model) == own and len(list(model.glob("evaluations/*"))) == 1


def test_evaluate_moves_ad_hoc_results_for_those_of_run(model):
    ad_hoc = ctx_tf.evaluate(model, split="train")
    assert read_json(model / "metrics.json") == ad_hoc
    assert ad_hoc["data"]["included_training_images"] == 11
    assert ctx_tf.evaluate(model) == read_json(model / "metrics.json")
    assert [read_json(x) for x in model.glob("evaluations/*/metrics.json")] == [ad_hoc]


@pytest.mark.parametrize("name", ["report.html", "metrics.json", "coco_results.json"])
def test_evaluate_keeps_foreign_file(model, tmp_path, name):
    (output := tmp_path / "output").mkdir()
    (output / name).write_text("{}")
    with pytest.raises(ctx_tf.UserError, match=f"{name} would be overwritten"):
        ctx_tf.evaluate(model, output=output)
    assert read_files(output) == {output / name: b"{}"}


def test_evaluate_writes_nothing_to_read_only_directory(model, tmp_path, monkeypatch):
    before, access = read_files(model), os.access
    monkeypatch.setattr(os, "access", lambda x, *args: x != model and access(x, *args))
    assert ctx_tf.evaluate(model, output=tmp_path / "output")["pictures"] == 13
    with pytest.raises(ctx_tf.UserError, match="Pass --output"):
        ctx_tf.evaluate(model)
    assert read_files(model) == before


@pytest.mark.parametrize(("name", "expected_split"), [(None, "all"), ("test", "test")])
def test_evaluate_uses_every_image_of_holdout(raw, model, tmp_path, name, expected_split):
    metrics = ctx_tf.evaluate(model, copy_split(raw, "val", tmp_path / "holdout", name))
    assert (metrics["split"], metrics["pictures"]) == (expected_split, 13)


def test_evaluate_all_gives_unique_image_ids(model, recalls):
    recalls[250] = 1.0
    assert ctx_tf.evaluate(model, split="all")["AP"] == 1
    assert len({entry["image_id"] for entry in read_json(model / "coco_results.json")}) == 24


def test_evaluate_excludes_reencoded_training_images(tmp_path):
    write_scenes(tmp_path / "scenes", {"train": 30})
    data = copy_split(tmp_path / "scenes", "train", tmp_path / "photos")
    model = create_run(tmp_path, data)
    before = ctx_tf.evaluate(model, data)
    assert before["split"] == "val"
    reencode_images(tmp_path / "scenes")
    metrics = ctx_tf.evaluate(
        model, copy_split(tmp_path / "scenes", "train", tmp_path / "x", "val")
    )
    assert metrics["pictures"] == before["pictures"]
    assert metrics["data"]["excluded_training_images"] == 30 - before["pictures"]


def test_evaluate_rejects_val_after_training_on_it(raw, tmp_path):
    with pytest.raises(ctx_tf.UserError, match="trained on all 13 images"):
        ctx_tf.evaluate(create_run(tmp_path, raw, train_split="train+val"))


def test_train_and_evaluate_rejects_val_that_another_dataset_trains_on(raw, tmp_path):
    other = copy_split(raw, "val", tmp_path / "other", "train")
    copy_split(raw, "train", other, "val")
    reencode_images(other)
    with pytest.raises(ctx_tf.UserError, match="trained on all 13 images"):
        ctx_tf.train_and_evaluate([raw, other], tmp_path / "new", **tiny.build_options())


def test_train_and_evaluate_rejects_val_that_earlier_weights_trained_on(raw, model, tmp_path):
    swapped = copy_split(raw, "val", tmp_path / "swapped", "train")
    copy_split(raw, "train", swapped, "val")
    initial = {"task.init_checkpoint": str(model)} | tiny.ONE_DEVICE
    with pytest.raises(ctx_tf.UserError, match="trained on all 11 images"):
        ctx_tf.train_and_evaluate(swapped, tmp_path / "new", params_override=initial)

    shutil.rmtree(raw)
    swapped.rename(raw)
    for _ in range(2):  # The first attempt replaces the stored conversion.
        with pytest.raises(ctx_tf.UserError, match="trained on all 11 images"):
            ctx_tf.train_and_evaluate(raw, model, epochs=200, params_override=tiny.ONE_DEVICE)


def test_evaluate_reports_detection_limit_without_raising_it(raw, model, capsys):
    params = yaml.safe_load((model / "params.yaml").read_text())
    params["task"]["model"]["detection_generator"]["max_num_detections"] = 2
    (model / "params.yaml").write_text(yaml.safe_dump(params))
    annotations = read_json(raw / "annotations" / "instances_val.json")["annotations"]
    counts = np.bincount([entry["image_id"] for entry in annotations])
    metrics = ctx_tf.evaluate(model)
    override = f"{LIMIT_KEY}={counts.max()}"
    assert metrics["max_detections"] == 2 and override in capsys.readouterr().out
    assert metrics["detection_limit"]["images_over_limit"] == (counts > 2).sum() > 0
    assert ctx_tf.evaluate(model, params_override=override)["detection_limit"] is None
