import json

import pytest

from ctx_tf.cli import demo
from ctx_tf.cli.main import main


def test_demo_trains_with_and_without_context_then_exports_and_predicts(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(demo, "SCENE_COUNTS", {"train": 4, "val": 2, "test": 3})
    overrides = "trainer.train_steps=1,runtime.distribution_strategy=one_device"
    overrides += ",task.model.context.second_stage.type=none"  # It is slow to trace.
    main(["--mode=train_and_eval", f"--model_dir={tmp_path}", f"--params_override={overrides}"])
    models = [
        json.loads((x / "model.json").read_text()) for x in (tmp_path / "no_context", tmp_path)
    ]
    assert [model["context"] for model in models] == ["none", "full"]
    assert len(list((tmp_path / "predictions" / "drawn").glob("*.jpg"))) == 3
    summary = capsys.readouterr().out.rpartition("Accuracy on scenes")[2]
    assert "none" in summary and "full" in summary and str(tmp_path / "report.html") in summary


def test_demo_rejects_a_directory_with_another_model(tmp_path):
    (tmp_path / "model.json").write_text("{}")
    with pytest.raises(SystemExit, match="holds a model"):
        main(["--mode=train_and_eval", f"--model_dir={tmp_path}"])
