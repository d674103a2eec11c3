"""Runs checkpoints of one detector on one selection of images, under the current strategy."""

import tensorflow as tf

from ctx_tf.configs import resolver, schema
from ctx_tf.evaluation.metrics import compute_metrics
from ctx_tf.tasks.detection import DetectionTask
from ctx_tf.training.checkpoints import StoredCheckpoint
from ctx_tf.training.evaluation_data import EvaluationData
from ctx_tf.training.loading import build_detector, restore_weights
from ctx_tf.training.results import Evaluation, Metrics, build_provenance
from ctx_tf.training.trainer import Trainer
from ctx_tf.utils.console import create_progress_bar


class Evaluator:
    """Traces the detector once, for any number of checkpoints. Use it in a strategy's scope."""

    def __init__(
        self, config: schema.Experiment, data: EvaluationData, trainer: Trainer | None = None
    ) -> None:
        """A finished `trainer` that validates on `data` saves building and tracing a model."""
        validation_data = {"input_path": [str(data.dataset.path)], "split": data.split}
        self._config = config = config.replace(task={"validation_data": validation_data})
        self._data = data
        if trainer is not None and trainer.model.compute_dtype == config.task.serving_dtype:
            trainer.detach_optimizer()
        else:
            model = build_detector(config, config.task.serving_dtype)
            task, no_optimizer = DetectionTask(config.task), tf.Module()
            trainer = Trainer(config, task, model, no_optimizer, train=False)
        self._trainer, self.model = trainer, trainer.model

    def evaluate(self, checkpoint: StoredCheckpoint) -> Evaluation:
        restore_weights(self.model, self._config, checkpoint)
        data = self._data
        with create_progress_bar() as bar:
            task = bar.add_task(f"Evaluating {data.split}", total=len(data.record_digests))
            outputs = self._trainer.detect(on_progress=lambda n: bar.update(task, completed=n))
        ground_truth = data.read_ground_truth(masks=self.model.include_mask)
        split = outputs.build_scored_split(ground_truth, self.model.max_detections)
        provenance = describe_evaluation(self._config, checkpoint, data.describe())
        return Evaluation.compute(data, split, provenance)


def describe_evaluation(
    config: schema.Experiment, checkpoint: StoredCheckpoint, data: Metrics
) -> Metrics:
    settings = resolver.get_inference_settings(config)
    digest = checkpoint.compute_digest()
    return build_provenance(data, settings, checkpoint.name, checkpoint.step, digest)


def validate_checkpoint(
    trainer: Trainer, dtype: str, checkpoint: StoredCheckpoint, data: EvaluationData
) -> Metrics:
    """Returns the box metrics of `trainer`, which holds `checkpoint` and computes in `dtype`."""
    outputs = trainer.detect(trainer.config.trainer.validation_steps)
    ground_truth = data.read_ground_truth(masks=False)
    split = outputs.build_scored_split(ground_truth, trainer.model.max_detections)
    description = data.describe([record.source_id for record in split.ground_truth])
    config = trainer.config.replace(task={"serving_dtype": dtype})
    return compute_metrics(split) | describe_evaluation(config, checkpoint, description)
