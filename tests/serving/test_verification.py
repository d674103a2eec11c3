import numpy as np
import pytest

from ctx_tf.serving.export.verification import count_matches


def create_outputs(rows):
    outputs = {
        "detection_boxes": np.float32([[0, 0, 9, 9], [5, 5, 50, 50], [0, 0, 0, 0]]),
        "detection_scores": np.float32([0.9, 0.9, 0]),
        "detection_classes": np.int32([1, 2, 0]),
        "detection_masks": np.zeros((3, 4, 4), np.float32),
    }
    return {key: x[rows] for key, x in outputs.items()} | {"num_detections": np.int32(2)}


def test_count_matches_ignores_order_and_padding():
    assert count_matches(create_outputs([0, 1, 2]), create_outputs([1, 0, 2]), 100) == 2


def test_count_matches_pairs_each_detection_once():
    assert count_matches(create_outputs([0, 0, 2]), create_outputs([0, 1, 2]), 100) == 1


@pytest.mark.parametrize(
    ("key", "error"), [("boxes", 0.5), ("scores", 0.02), ("classes", 1), ("masks", 0.05)]
)
def test_count_matches_compares_every_output(key, error):
    actual = create_outputs([0, 1, 2])
    actual[f"detection_{key}"][0] += error
    assert count_matches(create_outputs([0, 1, 2]), actual, 100) == 1
