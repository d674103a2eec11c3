"""The directory that a training run writes. It holds no path to itself, so it can be moved."""

import contextlib
import dataclasses
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import yaml

from ctx_tf.configs import resolver, settings
from ctx_tf.configs.names import INPUT_SIZE_KEY, TILE_SCALE_KEY
from ctx_tf.configs.resolver import Request, Setup
from ctx_tf.data.conversion.converter import prepare_dataset
from ctx_tf.data.dataset import Dataset, is_converted_dataset
from ctx_tf.images.pixel_format import PixelFormat
from ctx_tf.training import layout
from ctx_tf.training.best_checkpoint import BestCheckpoint
from ctx_tf.training.checkpoints import Checkpoints, StoredCheckpoint
from ctx_tf.training.layout import TRAINING_IMAGES_FILE
from ctx_tf.training.results import RESULT_FILES, Metrics, ResultsDirectory
from ctx_tf.training.training_images import TrainingImages
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import write_json, write_text
from ctx_tf.utils.output_files import BEST_FILE, MODEL_FILE, PARAMS_FILE, PLAN_FILE
from ctx_tf.utils.stored_formats import read_versioned_json, report_corruption

FORMAT_VERSION = 5


@dataclasses.dataclass(frozen=True)
class StoredModel:
    setup: Setup
    category_ids: list[int | str]  # The training data's id of each class.
    data: list[Path]  # The training datasets, raw or converted. The first one validates.


class ModelDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path)
        self.best = BestCheckpoint(path / layout.BEST_DIRECTORY)
        self.results = ResultsDirectory(path)

    def contains_model(self) -> bool:
        return layout.is_model_directory(self.path)

    def is_writable(self) -> bool:
        return os.access(self.path, os.W_OK)

    def read(self) -> StoredModel:
        description = self._read_description()
        config = resolver.read_stored_config(self.path / PARAMS_FILE)
        with report_corruption(self.path / MODEL_FILE):
            if description["classes"] != config.task.classes:
                raise ValueError(f"its classes are not those of {PARAMS_FILE}")
            setup = Setup(description["experiment"], description["context"], config)
            data = [self.path / path for path in description["data"]]
            return StoredModel(setup, description["category_ids"], data)

    def _read_description(self) -> dict[str, Any]:
        if not self.contains_model():
            raise UserError(f"{self.path} holds no checkpoint of ctx-tf: it has no {MODEL_FILE}.")
        return read_versioned_json(self.path / MODEL_FILE, FORMAT_VERSION)

    def write(self, model: StoredModel, training_images: TrainingImages) -> None:
        setup, config = model.setup, model.setup.config.replace()
        settings.apply_settings(
            config, {f"task.{part}_data.input_path": "" for part in ("train", "validation")}
        )
        description = {
            "format_version": FORMAT_VERSION,
            "experiment": setup.experiment,
            "context": setup.context,
            "classes": list(config.task.classes),
            "category_ids": model.category_ids,
            "data": [str(self._make_relative(path)) for path in model.data],
        }
        # After an interruption, the description must not name data whose fingerprints are missing.
        training_images.save(self.path / TRAINING_IMAGES_FILE)
        write_json(self.path / MODEL_FILE, description)
        write_text(self.path / PARAMS_FILE, yaml.safe_dump(config.as_dict(), allow_unicode=True))

    def _make_relative(self, path: Path) -> Path:
        """Returns a path inside this directory relative to it, and any other path resolved."""
        path, root = path.resolve(), self.path.resolve()
        return path.relative_to(root) if path.is_relative_to(root) else path

    def check_unused(self) -> None:
        """Checks that a new model would neither replace files here nor be confused with them."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Choose a directory as --model_dir.")
        patterns = [f"{layout.BEST_DIRECTORY}/{name}" for name in ("ckpt-*", BEST_FILE)]
        if self.contains_model():
            self._read_description()  # From a run that stopped before its first checkpoint.
        else:
            patterns += ["ckpt-*", "checkpoint", PARAMS_FILE, PLAN_FILE, *RESULT_FILES]
        for path in (path for pattern in patterns for path in self.path.glob(pattern)):
            raise UserError(
                f"{self.path} holds {path.relative_to(self.path)}, which is not of this model. "
                "Choose a new --model_dir; to start from a checkpoint, set task.init_checkpoint."
            )

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Rejects a second trainer. The operating system releases the lock when the process dies.

        A new directory is removed if the block raises `UserError` before it holds a model.
        """
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"{self.path} is in use by another trainer.") from None
        try:
            with lock:
                yield
        except UserError:
            if is_new and not self.contains_model():
                shutil.rmtree(self.path)
            raise

    def prepare_dataset(
        self, source: Path, pixel_format: PixelFormat | None = None, output: Path | None = None
    ) -> Dataset:
        """Returns `source` if it is converted. Else converts it into `output`, by default here."""
        conversion = self._get_conversion_path(source)
        # A model that was copied to another machine can still be evaluated.
        if not source.exists() and conversion.is_dir():
            return Dataset.load(conversion)
        return prepare_dataset(source, output or conversion, pixel_format)

    def _get_conversion_path(self, source: Path) -> Path:
        digest = hashlib.sha256(bytes(self._make_relative(source))).hexdigest()[:8]
        return self.path / layout.CONVERSIONS_DIRECTORY / f"{source.resolve().name}-{digest}"

    def read_training_images(self, store: bool = False) -> TrainingImages:
        """Returns the images that any checkpoint here, or the initial one, was trained on.

        For an earlier format they are derived from the conversions that still exist. Pass `store`
        before converting again, which would replace those conversions.
        """
        path = self.path / TRAINING_IMAGES_FILE
        if path.is_file():
            return TrainingImages.load(path)
        images = self._derive_training_images(visited=frozenset())
        if store and images.fingerprints and self.is_writable():
            images.save(path)
        return images

    def read_training_digests(self) -> str:
        """Returns the digests for an export. A corrupt record of them does not prevent one."""
        try:
            return self.read_training_images().encode_digests()
        except (OSError, UserError) as error:
            logger.warning(f"Cannot identify the training images of {self.path}: {error}")
            return ""

    def _derive_training_images(self, visited: frozenset[Path]) -> TrainingImages:
        if (self.path / TRAINING_IMAGES_FILE).is_file():
            return TrainingImages.load(self.path / TRAINING_IMAGES_FILE)
        stored, images = self.read(), TrainingImages()
        task, visited = stored.setup.config.task, visited | {self.path.resolve()}
        initial = task.init_checkpoint and find_model_directory(Path(task.init_checkpoint))
        if initial and initial.path.resolve() not in visited:
            images.update(initial._derive_training_images(visited))
        for source in stored.data:
            path = source if is_converted_dataset(source) else self._get_conversion_path(source)
            try:
                images.add_splits([Dataset.load(path)], task.train_data.get_split_names())
            except UserError:
                logger.warning(
                    f"{self.path} does not record its training images, and the conversion of "
                    f"{source} is missing or corrupt. They cannot be excluded from metrics."
                )
        return images

    def find_checkpoint(self, name: str) -> StoredCheckpoint:
        if name not in ("latest", "best"):
            raise UserError(f"--checkpoint must be latest or best; got {name}.")
        if name == "best" and (best := self.best.find_checkpoint()):
            return best
        if name == "best":
            raise UserError(f"{self.path} has no best checkpoint: only train_and_eval keeps one.")
        if not (steps := self.checkpoints.list_steps()):
            raise UserError(f"{self.path} holds no checkpoint yet.")
        return StoredCheckpoint(name, self.checkpoints, steps[-1])

    def read_score_threshold(
        self, checkpoint: StoredCheckpoint, input_size: Sequence[int], tile_scale: float = 0
    ) -> float | None:
        """Returns the best-F1 threshold of `checkpoint`, if an evaluation of it is recorded.

        An ad hoc evaluation is skipped if it includes training images, or if its input size and
        tile scale are neither the run's nor the given ones: its scores are distributed differently.
        """
        task = self.read().setup.config.task
        resolutions = [
            (task.model.input_size, task.model.tiling.scale),
            ([*input_size], tile_scale),
        ]
        for metrics in (self.results.read_metrics(), self.best.read_record()):
            if not (metrics and metrics.get("best_f1") and is_result_of(metrics, checkpoint)):
                continue
            data, recorded = metrics.get("data"), metrics.get("settings")
            resolution = recorded and (recorded[INPUT_SIZE_KEY], recorded.get(TILE_SCALE_KEY, 0))
            if (not resolution or resolution in resolutions) and not (
                data
                and data["included_training_images"]
                and data["split"] != task.validation_data.split
            ):
                return metrics["best_f1"]["threshold"]
        return None


def is_result_of(metrics: Metrics, checkpoint: StoredCheckpoint) -> bool:
    """Results of an earlier format record only the step."""
    if metrics["step"] != checkpoint.step:
        return False
    return metrics.get("weights") in (None, checkpoint.compute_digest())


def find_model_directory(prefix: Path) -> ModelDirectory | None:
    """Returns the directory of ctx-tf that holds the checkpoint `prefix`, if there is one."""
    parent = prefix.parent
    is_best = parent.name == layout.BEST_DIRECTORY and not layout.is_model_directory(parent)
    directory = ModelDirectory(parent.parent if is_best else parent)
    return directory if directory.contains_model() else None


def find_initial_checkpoint(request: Request) -> resolver.InitialCheckpoint | None:
    """Resolves `task.init_checkpoint`: a directory of checkpoints, a prefix or an index file."""
    if (path := request.get_init_checkpoint()) is None:
        return None
    if steps := Checkpoints(path).list_steps():
        prefix = Path(Checkpoints(path).get_prefix(steps[-1]))
    else:
        prefix = Path(str(path).removesuffix(".index"))
    if not Path(f"{prefix}.index").is_file():
        raise UserError(f"task.init_checkpoint: there is no checkpoint at {path}.")
    directory = find_model_directory(prefix)
    return resolver.InitialCheckpoint(prefix, directory.read().setup if directory else None)
