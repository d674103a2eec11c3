"""ctx-tf. Matched settings disable bfloat16 and the RPN's search; the baselines copy the rest."""

import math
from typing import Any

import numpy as np

import ctx_tf
from ctx_tf.cli.startup import preload_tensorflow
from tools.baselines.calibration import calibrate_dense_layer
from tools.baselines.job import Job, Workload

# The number of anchors to put above C-RPN's `min_score`. A random RPN would put all of them there.
_REFINED_ANCHOR_COUNT = 1000
_ANCHOR_SAMPLE_STRIDE = 20  # The score at that rank is estimated from one anchor in this many.


def build_config(job: Job) -> Any:
    from ctx_tf.configs import experiments, names, settings

    if job.dataset_path is None:
        config = experiments.build_experiment(job.experiment)
        settings.apply_settings(config, names.CONTEXTS[job.context])
        config.task.model.num_classes = job.class_count + 1
    else:
        # A size that was fitted to the data would change the workload, and could enable tiling.
        size = experiments.build_experiment(job.experiment).task.model.input_size
        config = ctx_tf.experiment_config(
            job.dataset_path, experiment=job.experiment, context=job.context, image_size=size
        )
        config.task.train_data.view_count = 0  # Every step runs the whole backbone.
    config.task.model.backbone_weights = "random"
    if job.is_matched:
        config.runtime.mixed_precision_dtype = "float32"
        config.task.model.roi_generator.search_finest_level = False
    return config


def prepare_export(job: Job) -> Workload:
    import tensorflow as tf
    import tf_keras

    from ctx_tf.modeling.factory import build_detector
    from ctx_tf.runtime.precision import use_compute_dtype
    from ctx_tf.serving.export.exporter import export_model
    from ctx_tf.serving.export.metadata import ModelMetadata

    tf_keras.utils.set_random_seed(0)
    config = build_config(job).task.model
    with use_compute_dtype(job.precision):
        model: Any = build_detector(config)

    @tf.function(autograph=False)
    def compute_logits(image: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the class logits [R, K + 1], and the objectness of the last refined anchor."""
        pixels = tf.io.decode_jpeg(image, channels=3)
        size = model.preprocessor.compute_target_size(tf.shape(pixels)[:2])
        first_stage = model.run_first_stage(
            model.preprocessor(pixels, size)[None], tf.cast(size[None], tf.float32)
        )
        regions = model.classify_proposals(first_stage)
        anchor_indices = tf.where(first_stage.rpn.valid)[None, ::_ANCHOR_SAMPLE_STRIDE, 1]
        objectness, _ = first_stage.rpn.predict(tf.cast(anchor_indices, tf.int32))
        top_k = tf.math.top_k(objectness[0], _REFINED_ANCHOR_COUNT // _ANCHOR_SAMPLE_STRIDE)
        return regions.logits[regions.valid], top_k.values[-1]

    logits, objectness = zip(*(compute_logits(tf.constant(x)) for x in job.images), strict=True)
    threshold = config.detection_generator.pre_nms_score_threshold
    # R-FCN has no dense classifier, so all its regions pass.
    if config.detection_head.type != "position_sensitive":
        calibrate_dense_layer(model.detection_head.classifier, logits, threshold, job.region_count)
    # In half precision this shift would tie the random logits, and so change the proposals.
    if config.context.rpn.enabled:
        min_score = config.context.rpn.min_score
        bias = model.rpn_head.classifier.bias
        bias.assign(bias + math.log(min_score / (1 - min_score)) - np.mean(objectness))

    labels = tuple(range(1, config.num_classes))
    metadata = ModelMetadata(tuple(map(str, labels)), labels, precision=job.precision)
    return lambda: export_model(model, metadata, job.export_path)


def prepare_serving(job: Job) -> Workload:
    from ctx_tf.runtime.private_apis import limit_graph_optimization
    from ctx_tf.serving.backends import load_backend
    from ctx_tf.serving.export.layout import BYTES_SIGNATURE

    backend: Any = load_backend(job.export_path)
    import tensorflow as tf

    def count_detections(images: list[bytes]) -> list[int]:
        with limit_graph_optimization():
            outputs = backend.signatures[BYTES_SIGNATURE](tf.constant(images))
        return outputs["num_detections"].numpy().tolist()

    return count_detections


def prepare_training(job: Job) -> Workload:
    preload_tensorflow()  # As the command line does.
    import tensorflow as tf

    from ctx_tf.training.train import build_trainer

    with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
        trainer = build_trainer(build_config(job), first_step=0, validate=False)
    return lambda step_count: float(trainer.train(tf.constant(step_count))["training_loss"])


def prepare_input_pipeline(job: Job) -> Workload:
    """The input pipeline of `prepare_training`, without the model."""
    from ctx_tf.tasks.detection import DetectionTask

    config = build_config(job).task
    batches = iter(DetectionTask(config).build_inputs(config.train_data))

    def read_batches(step_count: int) -> None:
        for _ in range(step_count):
            next(batches)

    return read_batches
