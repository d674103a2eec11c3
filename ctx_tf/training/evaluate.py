"""Evaluation of a model directory: which data it uses, and where its results go."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from ctx_tf.configs import fitting, resolver
from ctx_tf.configs.resolver import Request, Setup
from ctx_tf.runtime.cluster import Cluster, create_cluster
from ctx_tf.training.checkpoints import StoredCheckpoint
from ctx_tf.training.context_trace import trace_examples
from ctx_tf.training.evaluation_data import (
    EvaluationData,
    check_classes,
    select_default_split,
    select_split,
    use_temporary_conversion,
)
from ctx_tf.training.evaluator import Evaluator, describe_evaluation
from ctx_tf.training.failures import translate_runtime_errors
from ctx_tf.training.history import read_curves
from ctx_tf.training.loading import log_checkpoint
from ctx_tf.training.model_directory import ModelDirectory, is_result_of
from ctx_tf.training.plan_record import read_decisions
from ctx_tf.training.results import (
    Evaluation,
    Metrics,
    ResultsDirectory,
    have_same_conditions,
    open_output_directory,
)
from ctx_tf.training.trainer import Trainer
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.output_files import PLAN_FILE


@dataclasses.dataclass(frozen=True)
class EvaluationJob:
    directory: ModelDirectory
    setup: Setup
    checkpoint: StoredCheckpoint
    data: EvaluationData
    cluster: Cluster
    trainer: Trainer | None = None  # Of the run that has just finished.

    def run(self, results: ResultsDirectory | None) -> tuple[Evaluation, Evaluator]:
        """Every worker gets the same evaluation. The chief writes it to `results`, if given."""
        log_checkpoint(self.checkpoint)
        with self.cluster.strategy.scope():
            evaluator = Evaluator(self.setup.config, self.data, self.trainer)
            evaluation = evaluator.evaluate(self.checkpoint)
        # Also a barrier: the chief's process serves the other workers until they finish.
        with self.cluster.run_chief_first():
            if self.cluster.is_chief and results is not None:
                traces = trace_examples(evaluator.model, self.setup.config.task.classes, self.data)
                curves = read_curves(self.directory.path)
                if results is self.directory.results and not self._repeats(results.read_metrics()):
                    results.archive()
                plan = read_decisions(self.directory.path / PLAN_FILE)
                results.write(evaluation, str(self.setup), curves, traces, plan)
        return evaluation, evaluator

    def choose_results_directory(self) -> ResultsDirectory:
        """Returns the model directory, unless that would replace results of something else."""
        root = self.directory.results
        previous, latest = root.read_metrics(), self.directory.find_checkpoint("latest")
        if previous is None or not is_result_of(previous, latest) or self._repeats(previous):
            return root
        # Results of an earlier format, or of an ad hoc evaluation, give way to the run's own.
        if self._is_own(self._describe()) and not ("data" in previous and self._is_own(previous)):
            return root
        return root.get_subdirectory(self._describe())

    def _describe(self) -> Metrics:
        return describe_evaluation(self.setup.config, self.checkpoint, self.data.describe())

    def _repeats(self, previous: Metrics | None) -> bool:
        return (
            previous is not None
            and have_same_conditions(previous, self._describe())
            and is_result_of(previous, self.checkpoint)
            and (previous["split"], previous["checkpoint"])
            == (self.data.split, self.checkpoint.name)
        )

    def _is_own(self, provenance: Metrics) -> bool:
        """Whether `provenance` names the run's data, split, latest checkpoint and settings."""
        stored = self.directory.read()
        config = stored.setup.config
        return (
            Path(provenance["data"]["path"]) == stored.data[0].resolve()
            and provenance["split"] == config.task.validation_data.split
            and provenance["checkpoint"] == "latest"
            and provenance["settings"]
            == describe_evaluation(config, self.checkpoint, provenance["data"])["settings"]
        )


def evaluate(
    directory: ModelDirectory,
    source: Path | None,
    split: str | None,
    checkpoint_name: str,
    request: Request,
    output: Path | None,
) -> Metrics:
    """Evaluates on `source`, by default the run's first dataset, and writes the results."""
    directory.read()
    results = open_output_directory(output, directory.path)
    if results is None and not directory.is_writable():
        raise UserError(f"{directory.path} is read-only. Pass --output.")
    with _prepare_job(directory, source, split, checkpoint_name, request) as job:
        with job.cluster.run_chief_first():
            results = results or job.choose_results_directory()
            results.check_writable()
        return job.run(results)[0].metrics


def run_evaluation(
    directory: ModelDirectory,
    source: Path | None,
    split: str | None,
    checkpoint_name: str,
    request: Request,
) -> tuple[Evaluation, Setup]:
    """As `evaluate`, but writes no results."""
    with _prepare_job(directory, source, split, checkpoint_name, request) as job:
        return job.run(None)[0], job.setup


@contextlib.contextmanager
def _prepare_job(
    directory: ModelDirectory,
    source: Path | None,
    split: str | None,
    checkpoint_name: str,
    request: Request,
) -> Iterator[EvaluationJob]:
    stored = directory.read()
    setup = resolver.resolve_stored_model(request, stored.setup, directory.path)
    task = setup.config.task
    checkpoint = directory.find_checkpoint(checkpoint_name)
    cluster = create_cluster(setup.config.runtime)
    fitting.fit_validation_batch(setup, request, cluster.devices)
    source = source or stored.data[0]
    split = split or request.overrides.get(resolver.VALIDATION_SPLIT_KEY)
    with contextlib.ExitStack() as stack:
        output = None
        if not directory.is_writable():
            output = stack.enter_context(use_temporary_conversion())
        with cluster.run_chief_first():
            images = directory.read_training_images(store=cluster.is_chief)
            dataset = directory.prepare_dataset(source, task.model.get_pixel_format(), output)
        if split is None:
            is_training_data = source.resolve() in [path.resolve() for path in stored.data]
            default = task.validation_data.split
            data = select_default_split(source, dataset, default, images, is_training_data)
        else:
            data = select_split(source, dataset, split, images)
        check_classes(task.classes, data)
        with translate_runtime_errors([dataset]):
            yield EvaluationJob(directory, setup, checkpoint, data, cluster)
