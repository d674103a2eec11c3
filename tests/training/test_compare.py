import json
import shutil
from pathlib import Path

import pytest
import yaml

import ctx_tf
from ctx_tf.api.comparison import compare
from ctx_tf.data.records import read_split
from tests import tiny
from tools.benchmark_scoring import prepare_pycocotools

LIMIT_KEY = "task.model.detection_generator.max_num_detections"


@pytest.fixture
def models(scenes, tmp_path):
    """Equal weights. The second returns one detection, and lists `scenes` as training data."""
    shutil.unpack_archive(Path(__file__).with_name("format_3.tar.xz"), tmp_path)
    first, second = tmp_path / "model", shutil.copytree(tmp_path / "model", tmp_path / "limited")
    description = json.loads((second / "model.json").read_text())
    (second / "model.json").write_text(json.dumps(description | {"data": [str(scenes.path)]}))
    params = yaml.safe_load((second / "params.yaml").read_text())
    params["task"]["model"]["detection_generator"]["max_num_detections"] = 1
    (second / "params.yaml").write_text(yaml.safe_dump(params))
    return first, second


def test_compare_uses_images_that_neither_model_trained_on(models, scenes, tmp_path, capsys):
    stored_metrics = (models[0] / "metrics.json").read_bytes()

    comparison = compare(
        models, scenes.path, split="all", output=tmp_path / "out", params_override=tiny.ONE_DEVICE
    )

    held_out = [record.file_name for record in read_split(scenes, "val")]
    for split in comparison.splits:
        assert [record.file_name for record in split.ground_truth] == held_out
    assert comparison.settings.keys() == {"data", LIMIT_KEY}
    assert comparison.settings[LIMIT_KEY] == [100, 1]
    aps = [prepare_pycocotools(split, "bbox")().stats[0] for split in comparison.splits]
    (gain,) = comparison.gains
    assert gain.gain == pytest.approx(aps[1] - aps[0]) and gain.low < gain.gain < 0
    assert f"{100 * gain.gain:+.1f} box AP on 13 images" in capsys.readouterr().out
    document = json.loads((tmp_path / "out" / "comparison.json").read_text())
    assert (document["split"], document["per_class"]) == ("all", comparison.per_class)
    assert (models[0] / "metrics.json").read_bytes() == stored_metrics


def test_compare_rejects_invalid_arguments_before_evaluating(models, tmp_path, capsys):
    with pytest.raises(ctx_tf.UserError, match="at least two --model_dir; got 1"):
        compare(models[0])
    with pytest.raises(ctx_tf.UserError, match="absent"):
        compare([models[0], tmp_path / "absent"])
    (tmp_path / "comparison.json").write_text("foreign")
    with pytest.raises(ctx_tf.UserError, match="would be overwritten"):
        compare(models, output=tmp_path)
    assert "Evaluating" not in capsys.readouterr().out
