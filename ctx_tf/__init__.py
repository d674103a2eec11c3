"""Context-aware two-stage object detection for TensorFlow 2."""

from ctx_tf.api.comparison import compare
from ctx_tf.api.conversion import convert
from ctx_tf.api.evaluation import evaluate
from ctx_tf.api.export import export
from ctx_tf.api.prediction import load_predictor, predict, serve
from ctx_tf.api.training import experiment_config, train, train_and_evaluate
from ctx_tf.runtime.cpu_kernels import configure_cpu_kernels
from ctx_tf.utils.errors import UserError

__version__ = "0.6.0"

__all__ = [
    "UserError",
    "compare",
    "convert",
    "evaluate",
    "experiment_config",
    "export",
    "load_predictor",
    "predict",
    "serve",
    "train",
    "train_and_evaluate",
]

configure_cpu_kernels()
