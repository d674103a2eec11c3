import json

import pytest

import ctx_tf
from tests import tiny


@pytest.mark.slow
def test_train_validates_last_step_on_the_part_and_evaluates_whole_split(scenes, tmp_path, capsys):
    settings = {
        "trainer.train_steps": 60,
        "trainer.validation_interval": 20,
        "trainer.validation_steps": 1,
    }
    options = tiny.build_options("fpn", "none", settings)
    metrics = ctx_tf.train_and_evaluate(scenes.path, tmp_path, **options)
    output = capsys.readouterr().out
    assert all(f"Step {step}: AP" in output for step in (20, 40, 60))
    assert metrics["pictures"] == 13 and "Validation: every 20 steps, on 4 of 13 images" in output
    best = json.loads((tmp_path / "best" / "best.json").read_bytes())
    assert best["data"]["digest"] == metrics["data"]["digest"] and best["AP"] >= metrics["AP"]
