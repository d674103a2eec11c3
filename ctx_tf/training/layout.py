"""The parts of a model directory. Importing this module does not import TensorFlow."""

from pathlib import Path

from ctx_tf.utils.output_files import MODEL_FILE

TRAINING_IMAGES_FILE = "training_images.npz"
BEST_DIRECTORY = "best"
CONVERSIONS_DIRECTORY = "data"
EVALUATIONS_DIRECTORY = "evaluations"
TRAINING_LOGS = "train"
VALIDATION_LOGS = "validation"


def is_model_directory(path: Path) -> bool:
    return (path / MODEL_FILE).is_file()
