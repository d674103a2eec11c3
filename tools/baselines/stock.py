"""The Model Garden's own detector, in float32, with its fastest NMS and no remote paths."""

from typing import Any

from tools.baselines.calibration import calibrate_dense_layer
from tools.baselines.job import Job, Workload

_ARCHITECTURE_KEYS = (
    *("num_classes", "min_level", "max_level", "include_mask", "anchor", "backbone", "decoder"),
    *("rpn_head", "roi_aligner", "detection_head", "mask_head", "mask_roi_aligner"),
)
_MATCHED_SECTIONS = ("roi_generator", "roi_sampler", "mask_sampler", "detection_generator")


def _drop_unknown_keys(values: Any, defaults: Any) -> Any:
    """Returns ctx-tf's nested `values` without the keys that the Model Garden lacks."""
    if not isinstance(values, dict):
        return values
    return {
        key: _drop_unknown_keys(value, defaults[key])
        for key, value in values.items()
        if key in defaults
    }


def _build_config(job: Job) -> Any:
    import tf_keras
    from official.vision.configs import maskrcnn

    tf_keras.utils.set_random_seed(0)
    config = maskrcnn.maskrcnn_resnetfpn_coco()
    config.runtime.mixed_precision_dtype = config.task.train_data.dtype = "float32"
    config.task.init_checkpoint = config.task.annotation_file = None
    config.trainer.preemption_on_demand_checkpoint = False

    model = config.task.model
    overrides = {
        key: job.model_config[key]
        for key in _ARCHITECTURE_KEYS + (_MATCHED_SECTIONS if job.is_matched else ())
    }
    model.override(_drop_unknown_keys(overrides, model.as_dict()))
    # Its input size is fixed, and only a square holds both orientations at ctx-tf's scale.
    side = max(job.model_config["input_size"])
    model.input_size = [side, side, 3]
    model.detection_generator.nms_version = "batched"
    model.roi_generator.use_batched_nms = True
    model.norm_activation.use_sync_bn = False
    return config


def prepare_export(job: Job) -> Workload:
    import tensorflow as tf
    from official.core import export_base
    from official.vision.serving import detection

    config = _build_config(job)
    module = detection.DetectionModule(
        config,
        batch_size=job.batch_size,
        input_image_size=config.task.model.input_size[:2],
        input_type="image_bytes",
    )
    logits = []
    for image in job.images:
        images, anchors, image_info = module.preprocess(tf.io.decode_jpeg(image, channels=3)[None])
        outputs, _ = module.model._call_box_outputs(
            images, image_info[:, 1], anchors, training=False
        )
        logits.append(outputs["class_outputs"][0].numpy())
    threshold = config.task.model.detection_generator.pre_nms_score_threshold
    calibrate_dense_layer(
        module.model.detection_head[0]._classifier, logits, threshold, job.region_count
    )
    signature_keys = {"image_bytes": "serving_default"}
    return lambda: export_base.export(
        module, signature_keys, str(job.export_path), timestamped=False
    )


def prepare_serving(job: Job) -> Workload:
    import tensorflow as tf

    module = tf.saved_model.load(str(job.export_path))

    def count_detections(images: list[bytes]) -> list[int]:
        outputs = module.signatures["serving_default"](tf.constant(images))
        return outputs["num_detections"].numpy().tolist()

    return count_detections


def prepare_training(job: Job) -> Workload:
    import tensorflow as tf
    import tf_keras
    from official.core import base_trainer
    from official.vision.tasks import maskrcnn

    from ctx_tf.modeling.batch_norm import freeze_batch_norms

    config = _build_config(job)
    data = config.task.train_data
    data.input_path, data.global_batch_size = list(job.shard_paths), job.batch_size
    data.shuffle_buffer_size = 1000  # As in ctx-tf. The default of 10,000 delays the first step.
    with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
        task = maskrcnn.MaskRCNNTask(config.task)
        model = task.build_model()
        if job.is_matched:
            last_frozen = model.backbone.output[str(job.model_config["frozen_stages"])]
            tf_keras.Model(model.backbone.input, last_frozen).trainable = False
            freeze_batch_norms(model)
        # The default learning rate is for a batch of 64, and diverges on a small one.
        schedule = {"type": "constant", "constant": {"learning_rate": 1e-4}}
        optimization = config.trainer.optimizer_config
        optimization.override({"learning_rate": schedule, "warmup": {"type": None}})
        optimizer = task.create_optimizer(optimization, config.runtime)
        trainer = base_trainer.Trainer(config, task, model, optimizer, evaluate=False)
    return lambda step_count: float(trainer.train(tf.constant(step_count))["training_loss"])
