"""A backend whose detections are fixed, and a shorthand for running `predict`."""

import numpy as np

from ctx_tf.serving.backends import Backend, ModelMetadata
from ctx_tf.serving.predict import plan_prediction, run_prediction
from ctx_tf.serving.predictor import Predictor


class FixedBackend(Backend):
    """Returns one detection of the class "cat" for each score, which fills every row."""

    def __init__(self, scores=(0.9,), box=(10, 20, 30, 50), mask=None, **metadata):
        super().__init__(ModelMetadata(("cat",), (1,), max_detections=len(scores), **metadata))
        self.received_pixels = []
        self.outputs = {
            "num_detections": np.array(len(scores), np.int32),
            "detection_boxes": np.tile(np.float32(box), (len(scores), 1)),
            "detection_scores": np.float32(scores),
            "detection_classes": np.ones(len(scores), np.int32),
            "detection_class_names": np.full(len(scores), "cat", object),
        }
        if mask is not None:
            self.outputs["detection_masks"] = np.float32([mask] * len(scores))

    def detect_pixels(self, pixels):
        self.received_pixels.append(pixels)
        return self.outputs


def run_predict(predictor, source, output_directory, split=None, labels=None, min_score=None):
    plan = plan_prediction(source, output_directory, split, labels)
    return run_prediction(Predictor(predictor.backend, min_score), plan)
