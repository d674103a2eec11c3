import json
from types import SimpleNamespace

import numpy as np
import pytest

from ctx_tf.evaluation.report import writer
from ctx_tf.serving.export.metadata import ModelMetadata, write_metadata
from ctx_tf.training.evaluate_export import evaluate_export


@pytest.fixture
def backend(scenes, monkeypatch):
    """Detects nothing. Like an export of 0.4.0, it records neither a step nor training images."""
    monkeypatch.setattr(writer, "write_report", lambda path, title, **_: path.write_text(title))
    outputs = {
        "detection_boxes": np.zeros((1, 4), np.float32),
        "detection_scores": np.zeros(1, np.float32),
        "detection_classes": np.zeros(1, np.int32),
    }
    metadata = ModelMetadata(scenes.classes, scenes.category_ids)
    return SimpleNamespace(metadata=metadata, detect_encoded=lambda *_: outputs)


def write_version(directory, backend):
    write_metadata(directory, backend.metadata)
    (directory / "saved_model.pb").write_text(directory.name)


def test_evaluate_export_archives_results_of_earlier_version(backend, scenes, tmp_path, capsys):
    results = []
    for version in "12":
        write_version(tmp_path / version, backend)
        results.append(evaluate_export(backend, tmp_path, scenes.path, None, None))
    paths = [*tmp_path.glob("evaluations/*/metrics.json"), tmp_path / "metrics.json"]
    assert [json.loads(path.read_text()) for path in paths] == results
    assert "does not record its training images" in capsys.readouterr().out


def test_evaluate_export_repeats_in_version_directory(backend, scenes, tmp_path):
    write_version(tmp_path, backend)
    first, second = (evaluate_export(backend, tmp_path, scenes.path, None, None) for _ in range(2))
    assert first == second and not (tmp_path / "evaluations").exists()
