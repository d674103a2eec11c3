"""Completes a resolved config with what follows from the datasets and devices."""

import math
from collections.abc import Sequence
from pathlib import Path

from ctx_tf.configs import experiments, schema, settings
from ctx_tf.configs.fields import Scope
from ctx_tf.configs.planning import rules
from ctx_tf.configs.planning.geometry import Geometry
from ctx_tf.configs.planning.planner import Planner, PlanSummary
from ctx_tf.configs.planning.schedule import compute_validation_interval, count_steps
from ctx_tf.configs.resolver import (
    INIT_CHECKPOINT_KEY,
    LEARNING_RATE_KEYS,
    OPTIMIZATION_PREFIX,
    STEPWISE_PREFIX,
    TRAIN_BATCH_KEY,
    VALIDATION_BATCH_KEY,
    VALIDATION_SPLIT_KEY,
    Request,
    Setup,
    StoredRun,
    TrainingPlan,
    diff_scopes,
    is_validation_split_trained_on,
    raise_limits,
    reject_differences,
)
from ctx_tf.configs.settings import format_setting
from ctx_tf.data.dataset import ALL_SPLITS, Dataset, merge_pixel_formats
from ctx_tf.data.sampling import sample_records
from ctx_tf.data.statistics import DatasetStatistics
from ctx_tf.runtime.devices import Devices
from ctx_tf.structures.class_mapping import find_unmatched_classes, merge_classes
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError

_PIXEL_FORMAT_PREFIX = "task.model.pixel_format."
_MAX_WARMUP_STEPS = 500
_SGD_LEARNING_RATE_PER_IMAGE = 0.02 / 16
_MAX_SHUFFLE_BYTES = 2**29


def fit_to_data(
    plan: TrainingPlan, datasets: Sequence[Dataset], devices: Devices
) -> PlanSummary | None:
    """Completes `plan.setup.config` in place. The first dataset is the one that validates.

    Returns the decisions for a new model, and None for a resumed run.
    """
    task, summary = plan.setup.config.task, None
    _check_training_data(task, datasets)
    _set_default(plan, VALIDATION_BATCH_KEY, _get_global_batch(plan.setup, devices))
    if plan.resumed is None:
        summary = _fit_new_model(plan, datasets, devices)
    else:
        _check_resumed_data(plan, plan.resumed.directory, datasets)
        _apply_epochs(plan, datasets)
    _set_default(plan, "task.train_data.pad_to_input_size", devices.device_type == "GPU")
    _fit_shuffle_buffer(plan, datasets)
    _fit_to_length(plan)
    if plan.resumed is None or plan.setup.config.trainer.train_steps > plan.resumed.completed_steps:
        _check_batch_divides(plan, devices)
    else:
        _check_finished_run(plan, plan.resumed)
    task.train_data.input_path = [str(dataset.path) for dataset in datasets]
    task.validation_data.input_path = [str(datasets[0].path)]
    return summary


def fit_validation_batch(setup: Setup, request: Request, devices: Devices) -> None:
    """Sets the default evaluation batch of a stored model for `devices`. It changes no result."""
    if request.batch_size is None and VALIDATION_BATCH_KEY not in request.overrides:
        setup.config.task.validation_data.global_batch_size = _get_global_batch(setup, devices)


def check_validation_split(config: schema.Experiment, dataset: Dataset) -> None:
    """Checks that a run can validate on `dataset`."""
    split = config.task.validation_data.split
    dataset.list_files(split)
    if is_validation_split_trained_on(split, config):
        raise UserError(
            f"{VALIDATION_SPLIT_KEY} is {split}, which is trained on. Name another split, or use "
            "--mode=train."
        )


def count_epoch_inputs(config: schema.Experiment, datasets: Sequence[Dataset]) -> float:
    """Returns the images of an epoch, or with tiling the crops that have their area."""
    task, image_count = config.task, _count_training_images(config, datasets)
    if not task.model.tiling.scale:
        return image_count
    records = sample_records(datasets, task.train_data.get_split_names(), task.classes)
    geometry = Geometry.from_config(DatasetStatistics.from_records(records), task.model)
    return image_count * geometry.count_crops()


def _count_training_images(config: schema.Experiment, datasets: Sequence[Dataset]) -> int:
    splits = config.task.train_data.get_split_names()
    return sum(dataset.get_split_info(split).pictures for dataset in datasets for split in splits)


def _set_default(plan: TrainingPlan, key: str, value: object) -> None:
    if key not in plan.overrides:
        settings.apply_settings(plan.setup.config, {key: value})


def _fit_new_model(
    plan: TrainingPlan, datasets: Sequence[Dataset], devices: Devices
) -> PlanSummary:
    _fit_classes(plan, datasets)
    _fit_pixel_format(plan, datasets)
    _fit_train_batch(plan, datasets, devices)
    _fit_learning_rate(plan)
    planner = Planner(plan, datasets, _count_training_images(plan.setup.config, datasets), devices)
    planner.fit_detector()
    planner.fit_flips()
    _fit_detection_limits(plan, datasets, planner.geometry)
    _apply_epochs(plan, datasets)
    return planner.fit_schedule()


def _check_training_data(task: schema.Task, datasets: Sequence[Dataset]) -> None:
    splits = task.train_data.get_split_names()
    infos = [dataset.get_split_info(split) for dataset in datasets for split in splits]
    subject = f"{', '.join(str(x.path) for x in datasets)}: the {task.train_data.split} split"
    if not any(info.objects for info in infos):
        raise UserError(f"{subject} holds no objects.")
    if task.model.include_mask and not any(info.masks for info in infos):
        raise UserError(
            f"{subject} has boxes but no masks, which a mask model needs. Choose a ctx_fasterrcnn "
            "experiment."
        )


def _fit_classes(plan: TrainingPlan, datasets: Sequence[Dataset]) -> None:
    task = plan.setup.config.task
    classes = merge_classes([dataset.classes for dataset in datasets])
    for key, value in {"task.classes": classes, "task.model.num_classes": len(classes) + 1}.items():
        if plan.overrides.get(key) not in (None, 0, [], value):
            raise UserError(f"{key} follows from the data, where it is {value}. Leave it out.")
    # If the initial checkpoint has the same classes, they keep its order.
    if difference := _describe_class_difference(task.classes, classes):
        if task.classes and task.freeze_detector:
            raise UserError(f"task.freeze_detector needs the detector's own classes. {difference}")
        task.classes = classes
    task.model.num_classes = len(classes) + 1


def _describe_class_difference(model_classes: Sequence[str], data_classes: Sequence[str]) -> str:
    """Returns an empty string if both are the same classes, in any order."""
    added = ", ".join(find_unmatched_classes(data_classes, model_classes))
    removed = ", ".join(find_unmatched_classes(model_classes, data_classes))
    if not added and not removed:
        return ""
    return f"Only in the data: {added or 'none'}. Only in the model: {removed or 'none'}."


def _fit_pixel_format(plan: TrainingPlan, datasets: Sequence[Dataset]) -> None:
    """Records are 8-bit RGB already, so the pixel format applies to prediction and exports only."""
    for name, value in merge_pixel_formats(datasets).to_json().items():
        _set_default(plan, _PIXEL_FORMAT_PREFIX + name, value)
    pixel_format = plan.setup.config.task.model.get_pixel_format()
    for dataset in datasets:
        if not dataset.matches_pixel_format(pixel_format):
            logger.warning(
                f"{dataset.path} was converted with {dataset.pixel_format}, but the model will "
                f"decode new images with {pixel_format}. {_PIXEL_FORMAT_PREFIX}* sets the latter."
            )


def _fit_detection_limits(
    plan: TrainingPlan, datasets: Sequence[Dataset], geometry: Geometry
) -> None:
    max_objects = max(dataset.get_split_info(ALL_SPLITS).max_objects for dataset in datasets)
    tile_objects = geometry.count_max_tile_objects() if geometry.tile_scale else max_objects
    raise_limits(plan.setup.config, plan.overrides, max_objects, tile_objects)


def _get_global_batch(setup: Setup, devices: Devices) -> int:
    return experiments.get_batch_size(setup.experiment, devices.device_type) * devices.replica_count


def _fit_train_batch(plan: TrainingPlan, datasets: Sequence[Dataset], devices: Devices) -> None:
    config, batch_size = plan.setup.config, _get_global_batch(plan.setup, devices)
    if devices.device_type == "GPU":  # Many GPUs can hold more images than a small dataset has.
        divisor = devices.replica_count * config.task.gradient_accumulation_steps
        image_count = _count_training_images(config, datasets)
        while batch_size > image_count and batch_size % (2 * divisor) == 0:
            batch_size //= 2
    _set_default(plan, TRAIN_BATCH_KEY, batch_size)


def _fit_learning_rate(plan: TrainingPlan) -> None:
    """Scales the rate with the global batch: linearly for SGD, by the square root for Adam."""
    experiment, config = plan.setup.experiment, plan.setup.config
    batch_size = config.task.train_data.global_batch_size
    if config.trainer.optimizer_config.optimizer.type == "sgd":
        rate = _SGD_LEARNING_RATE_PER_IMAGE * batch_size
    else:
        rate = experiments.get_learning_rate(experiment, config.task.model.standardised)
        rate *= math.sqrt(batch_size / experiments.get_batch_size(experiment))
    for key in LEARNING_RATE_KEYS.values():
        _set_default(plan, key, rate)


def _check_resumed_data(plan: TrainingPlan, directory: Path, datasets: Sequence[Dataset]) -> None:
    task = plan.setup.config.task
    advice = f"Train in a new --model_dir; to start from this model, set {INIT_CHECKPOINT_KEY}."
    classes = merge_classes([dataset.classes for dataset in datasets])
    if difference := _describe_class_difference(task.classes, classes):
        raise UserError(f"{directory} was trained on other classes. {difference} {advice}")
    pixel_format = task.model.get_pixel_format()
    is_explicit = any(key.startswith(_PIXEL_FORMAT_PREFIX) for key in plan.overrides)
    if is_explicit or pixel_format == merge_pixel_formats(datasets):
        return
    for dataset in datasets:
        if not dataset.matches_pixel_format(pixel_format):
            raise UserError(
                f"{directory} decodes images with {pixel_format}, but {dataset.path} was converted "
                f"with {dataset.pixel_format}. {advice}"
            )


def _check_batch_divides(plan: TrainingPlan, devices: Devices) -> None:
    task = plan.setup.config.task
    batch_size, micro_batches = task.train_data.global_batch_size, task.gradient_accumulation_steps
    divisor = devices.replica_count * micro_batches
    if batch_size % divisor == 0:
        return
    among = f"{devices.replica_count} replica{'s' * (devices.replica_count > 1)}"
    if micro_batches > 1:
        among += f" with {format_setting('task.gradient_accumulation_steps', micro_batches)}"
    fewer_gpus = ", or use fewer GPUs with runtime.num_gpus" * (devices.device_type == "GPU")
    raise UserError(
        f"{TRAIN_BATCH_KEY} is {batch_size}, which does not divide among {among}. Set --batch_size "
        f"to a multiple of {divisor}{fewer_gpus}."
    )


def _fit_shuffle_buffer(plan: TrainingPlan, datasets: Sequence[Dataset]) -> None:
    """Bounds the buffer's memory for large images. The order of the shards is shuffled too."""
    config = plan.setup.config
    data = config.task.train_data
    files = [
        x
        for dataset in datasets
        for split in data.get_split_names()
        for x in dataset.list_files(split)
    ]
    total_bytes = sum(file.stat().st_size for file in files)
    record_bytes = max(total_bytes // _count_training_images(config, datasets), 1)
    capacity = min(data.shuffle_buffer_size, math.ceil(_MAX_SHUFFLE_BYTES / record_bytes))
    _set_default(plan, "task.train_data.shuffle_buffer_size", capacity)


def _apply_epochs(plan: TrainingPlan, datasets: Sequence[Dataset]) -> None:
    if plan.epochs is None:
        return
    config, trainer = plan.setup.config, plan.setup.config.trainer
    batch_size = config.task.train_data.global_batch_size
    steps = count_steps(plan.epochs, count_epoch_inputs(config, datasets), batch_size)
    stepwise = trainer.optimizer_config.learning_rate.stepwise
    if stepwise.boundaries and trainer.train_steps:
        stepwise.boundaries = [x * steps // trainer.train_steps for x in stepwise.boundaries]
    trainer.train_steps = steps


def _fit_to_length(plan: TrainingPlan) -> None:
    """Sets what depends on the number of steps, unless a resumed run keeps that number."""
    config = plan.setup.config
    steps, optimization = config.trainer.train_steps, config.trainer.optimizer_config
    if plan.resumed is not None and steps == plan.resumed.setup.config.trainer.train_steps:
        return
    if (schedule := optimization.learning_rate.type) in ("cosine", "polynomial"):
        _set_default(plan, f"{OPTIMIZATION_PREFIX}learning_rate.{schedule}.decay_steps", steps)
    if (warmup := optimization.warmup.type) is not None:
        warmup_steps = min(math.ceil(steps / 20), _MAX_WARMUP_STEPS)
        _set_default(plan, f"{OPTIMIZATION_PREFIX}warmup.{warmup}.warmup_steps", warmup_steps)
    if plan.resumed is not None:
        shortest = compute_validation_interval(steps, rules.MAX_VALIDATIONS)
        longest = compute_validation_interval(steps, rules.MIN_VALIDATIONS)
        stored = plan.resumed.setup.config.trainer
        scaled = stored.validation_interval * steps // stored.train_steps
        _set_default(plan, "trainer.validation_interval", min(max(scaled, shortest), longest))


def _check_finished_run(plan: TrainingPlan, run: StoredRun) -> None:
    """Without further steps, a changed training setting would be reported but never applied."""
    length_keys = ("trainer.train_steps", f"{STEPWISE_PREFIX}boundaries")
    differences = {
        key: values
        for key, values in diff_scopes(run.setup.config, plan.setup.config, Scope.TRAINING).items()
        if key in plan.overrides and key not in length_keys
    }
    if differences:
        reject_differences(
            f"{run.directory} has finished its {run.completed_steps:,} steps with other settings",
            differences,
            "Leave that out, raise --epochs to train on, or train in a new --model_dir.",
        )
