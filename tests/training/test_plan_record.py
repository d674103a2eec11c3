import json

import pytest

from ctx_tf.configs.planning import rules
from ctx_tf.configs.planning.planner import Decision, PlanSummary
from ctx_tf.training import plan_record

VALIDATION = Decision("Validation", "at the end", "a reason")


def test_train_stores_plan_and_shows_it_in_report(trained):
    document = json.loads((trained[0] / "training_plan.json").read_bytes())
    expected = {"subject": "Horizontal flip", "value": "off", "reason": "set explicitly"}
    assert expected in document["decisions"]
    report = (trained[0] / "report.html").read_text()
    assert all(f"<b>{row['value']}</b>" in report for row in document["decisions"])


@pytest.mark.parametrize(
    ("training_seconds", "evaluate", "expected"),
    [
        (2400, True, "about 25 minutes"),
        (2400, False, "about 20 minutes"),
        (36_000, False, "about 5.0 hours"),
        (None, True, "shown after the first steps"),
    ],
)
def test_list_decisions_scales_time_by_speed(monkeypatch, training_seconds, evaluate, expected):
    monkeypatch.setattr(plan_record, "measure_speedup", lambda dtype: 2.0)
    monkeypatch.setattr(rules, "STARTUP_SECONDS", 0)
    summary = PlanSummary([], VALIDATION, training_seconds, evaluation_seconds=600)
    *others, time = plan_record.list_decisions(summary, evaluate, "float32", worker_count=1)
    assert time.value == expected and others == [VALIDATION] * evaluate


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_measure_speedup_supports_training_dtypes(dtype):
    assert plan_record.measure_speedup(dtype) > 0


def test_read_decisions_skips_missing_and_corrupt_file(tmp_path, capsys):
    path = tmp_path / "training_plan.json"
    assert plan_record.read_decisions(path) == [] and not capsys.readouterr().out
    path.write_text('{"format_version": 1, "decisions": [{}]}')
    assert plan_record.read_decisions(path) == [] and "is corrupt" in capsys.readouterr().out
