"""A training run: the Model Garden's trainer under Orbit's controller."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import orbit
import tensorflow as tf

from ctx_tf.configs import fitting, resolver, schema
from ctx_tf.configs.planning.planner import Decision, PlanSummary
from ctx_tf.configs.resolver import Request, Setup, TrainingPlan
from ctx_tf.data.dataset import Dataset, merge_pixel_formats
from ctx_tf.dataloaders.augmentations import AUGMENTATIONS
from ctx_tf.modeling.factory import check_pretrained_weights
from ctx_tf.optimization import optimizers
from ctx_tf.runtime.cluster import Cluster, create_cluster
from ctx_tf.runtime.precision import select_training_dtype, use_compute_dtype
from ctx_tf.runtime.private_apis import (
    close_training_iterator,
    silence_orbit,
    use_op_determinism,
    use_random_seed,
)
from ctx_tf.structures.class_mapping import merge_category_ids
from ctx_tf.tasks.detection import DetectionTask
from ctx_tf.training import plan_record
from ctx_tf.training.actions import ProgressDisplay, Supervisor, catch_signals
from ctx_tf.training.checkpoints import StoredCheckpoint
from ctx_tf.training.evaluate import EvaluationJob
from ctx_tf.training.evaluation_data import EvaluationData, select_split
from ctx_tf.training.evaluator import validate_checkpoint
from ctx_tf.training.failures import translate_runtime_errors
from ctx_tf.training.layout import TRAINING_LOGS, VALIDATION_LOGS
from ctx_tf.training.model_directory import (
    ModelDirectory,
    StoredModel,
    find_initial_checkpoint,
    find_model_directory,
)
from ctx_tf.training.results import Metrics
from ctx_tf.training.trainer import Trainer
from ctx_tf.training.training_images import TrainingImages
from ctx_tf.utils.console import create_progress_bar, logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import path_exists
from ctx_tf.utils.output_files import PLAN_FILE


def train(
    sources: Sequence[Path], directory: ModelDirectory, request: Request, evaluate: bool
) -> Metrics:
    """Trains or resumes. With `evaluate`, also validates, and returns the final metrics."""
    if not sources:
        raise UserError("data must name at least one dataset.")
    plan = _resolve_plan(request, directory)
    for path in sources:
        if not directory.contains_model() and not path_exists(path):
            raise UserError(f"{path} does not exist.")
    setup, config = plan.setup, plan.setup.config
    cluster = create_cluster(config.runtime)
    with contextlib.ExitStack() as stack:
        with cluster.run_chief_first():
            if cluster.is_chief:
                stack.enter_context(directory.lock())
            first_step = max(directory.checkpoints.list_steps(), default=0)
            if first_step != (plan.resumed.completed_steps if plan.resumed else 0):
                raise UserError(f"{directory.path} was in use by another trainer. Run again.")
            images = _read_earlier_training_images(plan, directory, cluster)
            datasets = _prepare_datasets(plan, sources, directory)
            summary = fitting.fit_to_data(plan, datasets, cluster.devices)
            if evaluate:
                fitting.check_validation_split(config, datasets[0])
                directory.results.check_writable()
        stack.enter_context(translate_runtime_errors(datasets))
        # Orbit's controller sets the default step of summaries for the whole thread.
        stack.callback(tf.summary.experimental.set_step, tf.summary.experimental.get_step())

        if has_steps_left := first_step < config.trainer.train_steps:
            images.add_splits(datasets, config.task.train_data.get_split_names())
        split = config.task.validation_data.split
        data = select_split(sources[0], datasets[0], split, images) if evaluate else None
        trainer = None
        if has_steps_left:
            decisions = _log_plan(setup, summary, datasets, cluster, first_step, evaluate)
            category_ids = merge_category_ids(
                config.task.classes, [(x.classes, x.category_ids) for x in datasets]
            )
            stored = StoredModel(setup, category_ids, list(sources))
            trainer = _run_training(stored, images, decisions, directory, cluster, first_step, data)
        else:
            logger.info(
                f"{directory.path} has finished {first_step:,} steps. Raise --epochs to train on."
            )
        cluster.reduce_any(True)  # No worker continues before the last checkpoint is saved.
        if data is None:
            return {}
        latest = directory.find_checkpoint("latest")
        job = EvaluationJob(directory, setup, latest, data, cluster, trainer)
        return _run_final_evaluation(job)


def _resolve_plan(request: Request, directory: ModelDirectory) -> TrainingPlan:
    """Needs neither the data nor a model, so that an invalid request fails at once."""
    if directory.contains_model() and (steps := directory.checkpoints.list_steps()):
        run = resolver.StoredRun(directory.path, directory.read().setup, steps[-1])
        plan = resolver.resolve_resumed_run(request, run)
    else:
        directory.check_unused()
        plan = resolver.resolve_new_model(request, find_initial_checkpoint(request))
    for name in plan.setup.config.task.train_data.parser.augmentations:
        AUGMENTATIONS.get(name)  # Rejects an unknown name.
    if plan.resumed is None:
        check_pretrained_weights(plan.setup.config.task)
    return plan


def _read_earlier_training_images(
    plan: TrainingPlan, directory: ModelDirectory, cluster: Cluster
) -> TrainingImages:
    """Returns the images that the resumed or the initial checkpoint was trained on."""
    if plan.resumed:
        return directory.read_training_images(store=cluster.is_chief)
    prefix = plan.setup.config.task.init_checkpoint
    initial = find_model_directory(Path(prefix)) if prefix else None
    return initial.read_training_images() if initial else TrainingImages()


def _prepare_datasets(
    plan: TrainingPlan, sources: Sequence[Path], directory: ModelDirectory
) -> list[Dataset]:
    """Converts all sources with one pixel format: the resumed model's, or one that suits all."""
    if plan.resumed:
        pixel_format = plan.setup.config.task.model.get_pixel_format()
        return [directory.prepare_dataset(path, pixel_format) for path in sources]
    datasets = [directory.prepare_dataset(path) for path in sources]
    pixel_format = merge_pixel_formats(datasets)
    return [
        x if x.matches_pixel_format(pixel_format) else directory.prepare_dataset(path, pixel_format)
        for path, x in zip(sources, datasets, strict=True)
    ]


def _log_plan(
    setup: Setup,
    summary: PlanSummary | None,
    datasets: Sequence[Dataset],
    cluster: Cluster,
    first_step: int,
    evaluate: bool,
) -> list[Decision]:
    """Returns the decisions of a new model's plan. A resumed run has none."""
    config = setup.config
    steps, batch_size = config.trainer.train_steps, config.task.train_data.global_batch_size
    epochs = steps * batch_size / fitting.count_epoch_inputs(config, datasets)
    dtype = select_training_dtype(config.runtime.mixed_precision_dtype)
    decisions = []
    if summary is not None:
        decisions = plan_record.list_decisions(summary, evaluate, dtype, cluster.worker_count)
        plan_record.log_decisions(decisions)
    inputs = "crops" if config.task.model.tiling.scale else "images"
    logger.info(
        f"{f'Resuming at step {first_step:,}:' if first_step else 'Training'} {setup}, "
        f"{len(config.task.classes)} classes, {steps:,} steps of {batch_size} {inputs} "
        f"({epochs:.3g} epochs), in {dtype} on {cluster}."
    )
    return decisions


def build_trainer(
    config: schema.Experiment, first_step: int, validate: bool, directory: Path | None = None
) -> Trainer:
    """Builds the model with seeded initial weights. Call it in a strategy's scope.

    The feature cache is a temporary file in `directory`.
    """
    task = DetectionTask(config.task, logging_dir=str(directory) if directory else None)
    task.first_step = first_step
    dtype = select_training_dtype(config.runtime.mixed_precision_dtype)
    with use_random_seed(config.task.train_data.seed or 0):
        with use_compute_dtype(dtype):
            model = task.build_model()
        runtime = config.runtime.replace(mixed_precision_dtype=dtype)
        optimizer = task.create_optimizer(config.trainer.optimizer_config, runtime)
        optimizers.create_state(optimizer, model.trainable_variables)
        return Trainer(config, task, model, optimizer, evaluate=validate)


def _run_training(
    stored: StoredModel,
    images: TrainingImages,
    decisions: Sequence[Decision],
    directory: ModelDirectory,
    cluster: Cluster,
    first_step: int,
    data: EvaluationData | None,
) -> Trainer:
    config = stored.setup.config
    # Threads would race in the gradient of RoI pooling. GPUs have no deterministic kernel for it.
    is_cpu = cluster.devices.device_type == "CPU"
    determinism = use_op_determinism() if is_cpu else contextlib.nullcontext()
    with determinism, cluster.strategy.scope(), catch_signals() as signals:
        trainer = build_trainer(config, first_step, data is not None, directory.path)
        if first_step:
            directory.checkpoints.restore(trainer.checkpoint, first_step)
        else:
            trainer.initialize()
        # Only a config that builds and fits its checkpoint replaces the stored one.
        if cluster.is_chief:
            directory.write(stored, images)
            if decisions:
                plan_record.write_decisions(directory.path / PLAN_FILE, decisions)
        validate = _create_validation(trainer, directory, cluster, data) if data else None
        with close_training_iterator(trainer), silence_orbit(), create_progress_bar() as bar:
            supervisor = Supervisor(trainer, directory, cluster, signals, validate)
            controller = orbit.Controller(
                global_step=trainer.global_step,
                trainer=trainer,
                strategy=cluster.strategy,
                steps_per_loop=config.trainer.steps_per_loop,
                train_actions=[ProgressDisplay(bar, trainer), supervisor],
                summary_dir=str(directory.path / TRAINING_LOGS) if cluster.is_chief else None,
            )
            controller.train(config.trainer.train_steps)
        # If the last checkpoint is the best on this part of the split, no other needs a full pass.
        if validate and config.trainer.validation_steps > 0:
            has_best = cluster.is_chief and directory.best.find_checkpoint() is not None
            if cluster.reduce_any(has_best):
                validate(int(trainer.global_step.numpy()))
    return trainer


def _create_validation(
    trainer: Trainer, directory: ModelDirectory, cluster: Cluster, data: EvaluationData
) -> Callable[[int], None]:
    """Returns a function that validates the checkpoint of a step, right after it is saved."""
    dtype = select_training_dtype(trainer.config.runtime.mixed_precision_dtype)
    log_directory = str(directory.path / VALIDATION_LOGS) if cluster.is_chief else None
    summaries = orbit.utils.SummaryManager(log_directory, tf.summary.scalar, trainer.global_step)

    def validate(step: int) -> None:
        cluster.reduce_any(True)  # No worker reads the checkpoint before the chief has saved it.
        current = StoredCheckpoint("latest", directory.checkpoints, step)

        def validate_other(other: StoredCheckpoint) -> Metrics:
            other.checkpoints.restore(trainer.checkpoint, other.step)
            other_metrics = validate_checkpoint(trainer, dtype, other, data)
            current.checkpoints.restore(trainer.checkpoint, step)
            return other_metrics

        metrics = validate_checkpoint(trainer, dtype, current, data)
        if metrics["AP"] is None:
            logger.warning(f"Step {step:,}: the validated images have no objects.")
            return
        summaries.write_summaries({name: metrics[name] for name in ("AP", "AP50", "AP75")})
        summaries.flush()
        logger.info(
            f"Step {step:,}: AP {metrics['AP'] * 100:.1f}, AP50 {metrics['AP50'] * 100:.1f}"
        )
        directory.best.update(current, metrics, validate_other, cluster)

    return validate


def _run_final_evaluation(job: EvaluationJob) -> Metrics:
    """A rerun with another dataset is an ad hoc evaluation, which leaves the run as it is."""
    directory = job.directory
    is_own_data = job.data.source.resolve() == directory.read().data[0].resolve()
    with job.cluster.run_chief_first():
        results = directory.results if is_own_data else job.choose_results_directory()
        results.check_writable()
    is_own = job.cluster.reduce_any(results is directory.results)
    evaluation, evaluator = job.run(results)
    if is_own and evaluation.metrics["AP"] is not None:
        with job.cluster.strategy.scope():
            directory.best.update(
                job.checkpoint,
                evaluation.metrics,
                lambda best: evaluator.evaluate(best).metrics,
                job.cluster,
            )
    job.cluster.reduce_any(True)  # The chief's process serves the others until they finish.
    return evaluation.metrics
