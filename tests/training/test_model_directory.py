import json

import pytest

from ctx_tf.training.model_directory import ModelDirectory
from tests.training.stored_models import unpack_archive


@pytest.mark.parametrize(
    ("split", "training_image_count", "evaluated_size", "tile_scale", "is_used"),
    [
        ("test", 0, [640, 640], 0, True),
        ("test", 0, [64, 64], 0, False),
        ("test", 0, [640, 640], 0.5, False),
        ("all", 4, [640, 640], 0, False),
        ("train", 4, [640, 640], 0, True),  # The stored run validates on train.
    ],
)
def test_read_score_threshold_skips_unrepresentative_evaluation(
    tmp_path, split, training_image_count, evaluated_size, tile_scale, is_used
):
    directory = ModelDirectory(unpack_archive(3, tmp_path)[1])
    metrics = directory.results.read_metrics() | {
        "data": {"split": split, "included_training_images": training_image_count},
        "settings": {
            "task.model.input_size": evaluated_size,
            "task.model.tiling.scale": tile_scale,
        },
    }
    (directory.path / "metrics.json").write_text(json.dumps(metrics))
    threshold = directory.read_score_threshold(directory.find_checkpoint("latest"), [640, 640])
    assert threshold == (metrics["best_f1"]["threshold"] if is_used else None)
