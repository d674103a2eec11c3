"""The Model Garden task."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
import tf_keras
from official.core import base_task, config_definitions, task_factory

from ctx_tf.configs import experiments, schema  # noqa: F401  (Importing registers the experiments.)
from ctx_tf.data.records import read_split
from ctx_tf.dataloaders import evaluation_reader, input_reader
from ctx_tf.evaluation.accumulator import DetectionAccumulator
from ctx_tf.evaluation.metrics import compute_box_ap
from ctx_tf.losses.reduction import Losses
from ctx_tf.modeling import factory
from ctx_tf.modeling.detector import Batch, Detector
from ctx_tf.modeling.tiled_detection import detect_tiled
from ctx_tf.modeling.warm_start import warm_start
from ctx_tf.optimization import optimizers

type Metrics = Sequence[tf_keras.metrics.Metric]

# Nothing here needs AutoGraph, and converting the layers takes longer than tracing them.
_without_autograph = tf.autograph.experimental.do_not_convert


@task_factory.register_task_cls(schema.Task)
class DetectionTask(base_task.Task):
    """Trains and evaluates every detector of ctx-tf."""

    first_step = 0  # The step at which a run resumes. It seeds the order of the images.
    _model: Detector | None = None  # The last one built. The feature cache runs its layers.

    @classmethod
    def create_optimizer(
        cls,
        optimizer_config: schema.Optimization,
        runtime_config: config_definitions.RuntimeConfig | None = None,
        dp_config: Any = None,
    ) -> optimizers.Optimizer:
        return optimizers.build_optimizer(optimizer_config, runtime_config)

    def build_model(self) -> Detector:
        config = self.task_config
        model = factory.build_detector(config.model)
        frozen = [model.backbone] if config.freeze_backbone or config.freeze_detector else []
        if config.freeze_detector:
            frozen += [model.decoder, model.rpn_head, model.detection_head, model.mask_head]
        for part in filter(None, frozen):
            part.trainable = False
        self._model = model
        return model

    def initialize(self, model: Detector) -> None:
        config = self.task_config
        if config.init_checkpoint:
            warm_start(model, config.init_checkpoint, config.classes)
        elif config.model.backbone_weights != "random":
            factory.load_pretrained_weights(model)

    def build_inputs(
        self, params: schema.Data, input_context: tf.distribute.InputContext | None = None
    ) -> tf.data.Dataset:
        """The batches of one worker.

        Do not decorate this method. Orbit passes `input_context` only to a function whose
        `inspect.getfullargspec` lists it, and a wrapper hides it.
        """
        return self._build_batches(params, input_context or tf.distribute.InputContext())

    @_without_autograph
    def _build_batches(
        self, params: schema.Data, context: tf.distribute.InputContext
    ) -> tf.data.Dataset:
        if params.is_training:
            config = self.task_config.replace(train_data=params.as_dict())
            return input_reader.build_training_batches(
                config, context, self.first_step, self._model, self.logging_dir
            )
        config = self.task_config.replace(validation_data=params.as_dict())
        return evaluation_reader.build_evaluation_batches(config, context)

    def build_metrics(self, training: bool = True) -> list[tf_keras.metrics.Metric]:
        names = factory.get_loss_weights(self.task_config) if training else []
        return [tf_keras.metrics.Mean(name, dtype=tf.float32) for name in names]

    @_without_autograph
    def train_step(
        self,
        inputs: Batch,
        model: Detector,
        optimizer: optimizers.Optimizer,
        metrics: Metrics | None = None,
    ) -> dict[str, tf.Tensor]:
        microbatch_count = self.task_config.gradient_accumulation_steps
        scaler = optimizers.find_loss_scaler(optimizer)
        loss_factor = 1 / (microbatch_count * tf.distribute.get_strategy().num_replicas_in_sync)

        def compute_gradients(batch: Batch) -> tuple[list[tf.Tensor], Losses]:
            variables = model.trainable_variables
            with tf.GradientTape() as tape:
                losses = self._compute_mean_losses(model, batch)
                objective = losses[self.loss] * loss_factor
                if scaler is not None:
                    objective = scaler.get_scaled_loss(objective)
            gradients = tape.gradient(objective, variables, unconnected_gradients="zero")
            return [tf.convert_to_tensor(gradient) for gradient in gradients], losses

        gradients, losses = _sum_over_microbatches(compute_gradients, inputs, microbatch_count)
        if scaler is not None:
            gradients = scaler.get_unscaled_gradients(gradients)
        optimizer.apply_gradients(list(zip(gradients, model.trainable_variables, strict=True)))
        for metric in metrics or ():
            metric.update_state(losses[metric.name] / microbatch_count)
        return {self.loss: losses[self.loss] / microbatch_count}

    def _compute_mean_losses(self, model: Detector, batch: Batch) -> Losses:
        config = self.task_config
        image_losses = model.compute_losses(batch, config)
        losses = {name: tf.reduce_mean(values) for name, values in image_losses.items()}
        weights = factory.get_loss_weights(config)
        total = tf.add_n([weight * losses[name] for name, weight in weights.items()])
        if config.losses.l2_weight_decay:
            kernels = [x for x in model.trainable_variables if x.shape.rank > 1]
            total += config.losses.l2_weight_decay * tf.add_n(list(map(tf.nn.l2_loss, kernels)))
        return losses | {self.loss: total}

    @_without_autograph
    def validation_step(
        self, inputs: Batch, model: Detector, metrics: Metrics | None = None
    ) -> dict[str, tf.Tensor]:
        if model.preprocessor.tile_scale:
            image = tf.squeeze(inputs["pixels"], 0), inputs["size"][0]
            outputs = detect_tiled(
                model.detect, model.preprocessor, model.config, *image, include_proposals=True
            )
        else:
            outputs = model.detect(inputs["image"], inputs["size"])
        del outputs["num_detections"]
        outputs["scale"] = tf.identity(inputs["scale"])
        # A stored source id is unique only within a stored split, so the index replaces it.
        outputs["source_id"] = tf.identity(inputs["image_index"])
        replica = tf.distribute.get_replica_context()
        if replica.num_replicas_in_sync == 1:
            return outputs
        # Every worker gets every image's outputs. GPUs cannot gather int32.
        outputs["detection_classes"] = tf.cast(outputs["detection_classes"], tf.int64)
        return replica.all_gather(outputs, axis=0)

    def aggregate_logs(
        self,
        state: DetectionAccumulator | None = None,
        step_logs: Mapping[str, Sequence] | None = None,
    ) -> DetectionAccumulator:
        if state is None:
            dataset = input_reader.load_datasets(self.task_config.validation_data)[0]
            state = DetectionAccumulator(self.task_config.classes, dataset.classes)
        state.add({name: replicas[0].numpy() for name, replicas in (step_logs or {}).items()})
        return state

    def reduce_aggregated_logs(
        self, aggregated_logs: DetectionAccumulator, global_step: tf.Tensor | None = None
    ) -> dict[str, float]:
        data = self.task_config.validation_data
        dataset = input_reader.load_datasets(data)[0]
        records = enumerate(read_split(dataset, data.split, images=False, masks=False))
        ground_truth = [dataclasses.replace(record, source_id=index) for index, record in records]
        limit = self.task_config.model.detection_generator.max_num_detections
        return compute_box_ap(aggregated_logs.build_scored_split(ground_truth, limit))


def _sum_over_microbatches(function: Any, batch: Batch, microbatch_count: int) -> Any:
    """The sum of `function` over equal parts of a batch, run sequentially to save memory."""
    if microbatch_count == 1:
        return function(batch)

    def slice_batch(index: int | tf.Tensor) -> Batch:
        return {name: rows[index::microbatch_count] for name, rows in batch.items()}

    return tf.while_loop(
        lambda index, _: index < microbatch_count,
        lambda index, total: (
            index + 1,
            tf.nest.map_structure(tf.add, total, function(slice_batch(index))),
        ),
        (1, function(slice_batch(0))),
        parallel_iterations=1,
    )[1]
