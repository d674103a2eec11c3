"""Applies the rules to a new model's config, and records each decision with its reason."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ctx_tf.configs import experiments, settings
from ctx_tf.configs.names import INPUT_SIZE_KEY, TILE_SCALE_KEY
from ctx_tf.configs.planning import anchors, resolution, rules
from ctx_tf.configs.planning.geometry import Geometry
from ctx_tf.configs.planning.schedule import Schedule, Validation, Workload, estimate_costs
from ctx_tf.configs.resolver import TrainingPlan
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.descriptors import describe_records
from ctx_tf.data.flips import choose_flips
from ctx_tf.data.records import Record
from ctx_tf.data.sampling import sample_records
from ctx_tf.data.statistics import DatasetStatistics
from ctx_tf.runtime.devices import Devices
from ctx_tf.utils.console import logger

_MIN_LEVEL_KEY = "task.model.min_level"
_ANCHOR_SIZE_KEY, _ASPECT_RATIOS_KEY = (
    f"task.model.anchor.{name}" for name in ("anchor_size", "aspect_ratios")
)
_VIEW_COUNT_KEY = "task.train_data.view_count"
_MAX_SCALE_KEY = "task.train_data.parser.aug_scale_max"
_STEPS_KEY = "trainer.train_steps"
_INTERVAL_KEY, _VALIDATION_STEPS_KEY = "trainer.validation_interval", "trainer.validation_steps"
_EXPLICIT, _INHERITED = "set explicitly", "from task.init_checkpoint"


class Decision(NamedTuple):
    subject: str
    value: str
    reason: str


class PlanSummary(NamedTuple):
    decisions: list[Decision]
    validation: Decision
    # On the reference machine. None on a GPU, and for a detector whose costs are unknown.
    training_seconds: float | None
    evaluation_seconds: float


class Planner:
    """Call `fit_detector`, `fit_flips` and `fit_schedule` in this order, after the batch is set."""

    def __init__(
        self, plan: TrainingPlan, datasets: Sequence[Dataset], image_count: int, devices: Devices
    ) -> None:
        self._plan, self._datasets, self._devices = plan, datasets, devices
        self._config = plan.setup.config
        self._model = model = self._config.task.model
        self._image_count = image_count
        self._decisions: list[Decision] = []
        self._statistics = DatasetStatistics.from_records(self._sample_records())
        self.geometry = Geometry.from_config(self._statistics, model)

        default = experiments.build_experiment(plan.setup.experiment).task.model
        self._default_min_level = default.min_level
        preset = rules.PRESETS.get(plan.setup.experiment.rpartition("_")[2])
        self._is_paper_detector = preset is None
        self._has_known_costs = (
            preset is not None
            and model.backbone.as_dict() == default.backbone.as_dict()
            and (model.frozen_stages, model.stock_layers) == (default.frozen_stages, False)
        )
        self._preset = preset or rules.PAPER_PRESET
        if not self._has_known_costs:
            epochs = rules.STANDARD_EPOCHS
            self._preset = self._preset._replace(min_epochs=epochs, max_epochs=epochs)
        if not self._has_known_costs or self._has_explicit_length():
            self._preset = self._preset._replace(budget_side=self._preset.default_side)

    def fit_detector(self) -> None:
        """Sets the input size, the tiling, the finest level and the anchors."""
        sizes = sorted(self._statistics.image_sizes.tolist(), key=math.prod)
        images = f"{self._image_count:,} images, typically {_format_size(sizes[len(sizes) // 2])}"
        class_count = len(self._config.task.classes)
        classes = f"{class_count:,} class{'es' * (class_count > 1)}"
        object_count = len(self._statistics.labels) / len(self._statistics.image_sizes)
        self._record_decision(
            "Data", f"{images}, {classes}", f"{object_count:.3g} objects per image"
        )
        self._record_decision(
            "Experiment", self._plan.setup.experiment, self._plan.experiment_reason
        )
        if not len(self._statistics.labels):  # The sample has crowds at most.
            return
        self._fit_resolution()
        self._fit_anchors()

    def fit_flips(self) -> None:
        task = self._config.task
        parser = task.train_data.parser
        keys = {
            direction: f"task.train_data.parser.aug_rand_{direction[0]}flip"
            for direction in ("horizontal", "vertical")
            if f"{direction}_flip" in parser.augmentations
        }
        if self._is_paper_detector:
            keys.pop("vertical", None)
        descriptors = None
        if not all(map(self._is_explicit, keys.values())):
            descriptors = describe_records(self._sample_records(), len(task.classes))
        horizontal, vertical = choose_flips(descriptors, task.classes)
        for direction, key in keys.items():
            flip = vertical if direction == "vertical" else horizontal
            if direction == "vertical" and flip.is_enabled and not parser.aug_rand_hflip:
                flip = flip._replace(is_enabled=False, reason="the horizontal flip is off")
            is_enabled, reason = self._set_default(key, *flip)
            self._record_decision(
                f"{direction.capitalize()} flip", "on" if is_enabled else "off", reason
            )

    def fit_schedule(self) -> PlanSummary:
        """Sets the steps, unless they are set already, and the views and validations."""
        trainer, workload = self._config.trainer, self._build_workload(self.geometry)
        if self._has_explicit_length():
            schedule, reason = workload.choose_views(trainer.train_steps), _EXPLICIT
        else:
            min_steps, max_steps = self._compute_step_range(workload)
            schedule = workload.choose_schedule(min_steps, max_steps)
            trainer.train_steps = schedule.steps
            reason = self._explain_length(schedule.steps, workload)
        epochs = schedule.steps * workload.batch_size / self._image_count / workload.crops_per_image
        inputs = f"{workload.batch_size} {'crops' if self.geometry.tile_scale else 'images'}"
        self._record_decision(
            "Schedule", f"{schedule.steps:,} steps of {inputs}, {epochs:.3g} epochs", reason
        )
        self._fit_views(schedule)
        validation, decision = self._fit_validation(schedule, workload)
        is_timed = self._has_known_costs and self._devices.device_type == "CPU"
        return PlanSummary(
            self._decisions,
            decision,
            workload.estimate_training_seconds(schedule) if is_timed else None,
            workload.estimate_evaluation_seconds(schedule.steps, validation),
        )

    def _fit_resolution(self) -> None:
        task, geometry = self._config.task, self.geometry
        size_reason = self._explain_fixed(INPUT_SIZE_KEY)
        tile_size, largest = geometry.input_size, Geometry(self._statistics, geometry.input_size)
        if size_reason is None:
            largest, _ = resolution.choose_input_size(
                self._statistics, self._preset, lambda _: True
            )
            tile_size = resolution.get_tile_size(self._preset)
            geometry, size_reason = resolution.choose_input_size(
                self._statistics, self._preset, self._is_affordable
            )
        tiling_reason = _EXPLICIT
        if self._is_explicit(TILE_SCALE_KEY):
            scale = self._model.tiling.scale
            geometry = Geometry(self._statistics, tile_size, scale) if scale else geometry
        elif not (
            self._is_explicit(INPUT_SIZE_KEY) or self._is_paper_detector or task.freeze_detector
        ):
            whole = Geometry(self._statistics, geometry.input_size)
            # Tiles cost more than a larger input, so the budget is never a reason for them.
            needs_tiles = resolution.choose_tiling(largest, tile_size) is not None
            geometry = (needs_tiles and resolution.choose_tiling(whole, tile_size)) or whole
            tiling_reason = (
                f"whole images would leave small objects {whole.small_object_size:.0f} px"
            )
        else:
            tiling_reason = _INHERITED

        self.geometry, self._model.tiling.scale = geometry, geometry.tile_scale
        if not self._explain_fixed(INPUT_SIZE_KEY):
            self._model.input_size = list(geometry.input_size)
            size_reason = "the size of a tile" if geometry.tile_scale else size_reason
        objects = (
            f"the median object has {geometry.median_object_size:.0f} px and small ones "
            f"{geometry.small_object_size:.0f} px"
        )
        self._record_decision(
            "Input size", _format_size(geometry.input_size), f"{size_reason}; {objects}"
        )
        if geometry.tile_scale:
            tile_count = geometry.count_tiles(self._model.tiling.overlap)
            value = f"scale {geometry.tile_scale:g}, about {tile_count:.0f} tiles per image"
            self._record_decision("Tiling", value, tiling_reason)
        elif geometry.small_object_size < rules.MIN_OBJECT_SIZE:
            tiled = resolution.choose_tiling(geometry, geometry.input_size)
            tiles = tiled and f", or --params_override={TILE_SCALE_KEY}={tiled.tile_scale:g}"
            logger.warning(
                f"At an input size of {_format_size(geometry.input_size)}, {objects}, which is too "
                f"small to detect them well. Use a larger --image_size{tiles or ''}."
            )

    def _fit_anchors(self) -> None:
        model, geometry = self._model, self.geometry
        level = self._choose_min_level(geometry)
        size = anchors.choose_anchor_size(geometry, level, model.anchor.anchor_size)
        ratios = anchors.choose_aspect_ratios(geometry, model.anchor.aspect_ratios)
        for subject, key, value, reason in [
            ("Finest FPN level", _MIN_LEVEL_KEY, level, "most objects are tiny"),
            ("Anchor size", _ANCHOR_SIZE_KEY, size, "many objects are below the usual anchors"),
            ("Anchor aspect ratios", _ASPECT_RATIOS_KEY, ratios, "many objects are long and thin"),
        ]:
            if not (self._explain_fixed(key) or settings.has_setting(self._config, key, value)):
                settings.apply_settings(self._config, {key: value})
                self._record_decision(subject, settings.format_value(value), reason)

    def _fit_views(self, schedule: Schedule) -> None:
        reason = "the frozen features of each are computed once"
        view_count, reason = self._set_default(_VIEW_COUNT_KEY, schedule.view_count, reason)
        if view_count == 1 and not self.geometry.tile_scale:
            # An enlarged view is cropped, so the rest of its image would never be seen.
            parser = self._config.task.train_data.parser
            self._set_default(_MAX_SCALE_KEY, max(parser.aug_scale_min, 1.0))
        if view_count:
            self._record_decision("Augmented views", f"{view_count:,} per image", reason)

    def _fit_validation(
        self, schedule: Schedule, workload: Workload
    ) -> tuple[Validation, Decision]:
        validation, total = workload.choose_validation(schedule), workload.validation_image_count
        batch_size = self._config.task.validation_data.global_batch_size
        if self.geometry.tile_scale:
            batch_size = self._devices.replica_count
        batch_count = math.ceil(validation.image_count / batch_size)
        # An explicit interval leaves the cost of validation to the user.
        is_partial = batch_count * batch_size < total and not self._is_explicit(_INTERVAL_KEY)
        batch_count, _ = self._set_default(_VALIDATION_STEPS_KEY, batch_count if is_partial else -1)
        interval, reason = self._set_default(
            _INTERVAL_KEY, validation.interval, "the final evaluation uses every image"
        )
        image_count = min(batch_count * batch_size, total) if batch_count > 0 else total
        value = f"every {interval:,} steps, on {image_count:,} of {total:,} images"
        if interval >= schedule.steps:
            value = "at the end"
        return Validation(interval, image_count), Decision("Validation", value, reason)

    def _choose_min_level(self, geometry: Geometry) -> int:
        model = self._model
        has_level = model.decoder.type == "fpn" and model.backbone.type in ("resnet", "dinov2")
        if self._explain_fixed(_MIN_LEVEL_KEY) or not (has_level and len(self._statistics.labels)):
            return model.min_level
        return anchors.choose_min_level(geometry, model.min_level)

    def _build_workload(self, geometry: Geometry) -> Workload:
        task, (replica_count, device_type) = self._config.task, self._devices
        has_finer_level = self._choose_min_level(geometry) < self._default_min_level
        speedup = replica_count * (rules.GPU_SPEEDUP if device_type == "GPU" else 1)
        backbone = self._model.backbone
        is_frozen = backbone.type == "dinov2" and not backbone.dinov2.trainable_blocks
        is_planned = is_frozen and device_type == "CPU" and not self._is_explicit(_VIEW_COUNT_KEY)
        split = self._datasets[0].splits.get(task.validation_data.split)
        return Workload(
            costs=estimate_costs(self._preset, geometry, task, has_finer_level),
            budget_seconds=(self._preset.budget_minutes * 60 - rules.STARTUP_SECONDS) * speedup,
            image_count=self._image_count,
            crops_per_image=geometry.count_crops(),
            validation_image_count=split.pictures if split else 0,
            batch_size=task.train_data.global_batch_size,
            fixed_view_count=None if is_planned else task.train_data.view_count,
        )

    def _is_affordable(self, geometry: Geometry) -> bool:
        workload = self._build_workload(geometry)
        min_steps, _ = self._compute_step_range(workload)
        return workload.is_affordable(max(min_steps, workload.count_steps(rules.USEFUL_EPOCHS)))

    def _compute_step_range(self, workload: Workload) -> tuple[int, int]:
        """The minimum counts images and not crops, of which large images have hundreds."""
        min_epochs, batch_size = self._preset.min_epochs, workload.batch_size
        if self._devices.device_type == "GPU":  # A small dataset needs as many steps as on one CPU.
            min_epochs = max(min_epochs, rules.STANDARD_EPOCHS)
            batch_size = min(batch_size, experiments.get_batch_size(self._plan.setup.experiment))
        epochs = rules.MAX_EPOCHS_FOR_MIN_STEPS * workload.batch_size / batch_size
        min_steps = max(
            min(rules.MIN_STEPS, workload.count_steps(epochs)),
            workload.count_steps(min_epochs / workload.crops_per_image),
        )
        return min_steps, max(min_steps, workload.count_steps(self._preset.max_epochs))

    def _explain_length(self, steps: int, workload: Workload) -> str:
        min_steps, max_steps = self._compute_step_range(workload)
        if not self._has_known_costs or (steps == max_steps and workload.is_affordable(steps)):
            return "the usual length for a dataset of this size"
        budget = f"the budget of {self._preset.budget_minutes:g} minutes on 2 CPU cores"
        if self._devices != Devices():
            budget = "the time budget"
        if steps > min_steps or workload.is_affordable(steps):
            return f"it fills {budget}; --epochs sets another length"
        return f"the shortest useful length, which may exceed {budget}"

    def _sample_records(self) -> Iterator[Record]:
        task = self._config.task
        return sample_records(self._datasets, task.train_data.get_split_names(), task.classes)

    def _has_explicit_length(self) -> bool:
        return self._plan.epochs is not None or bool(self._plan.overrides.get(_STEPS_KEY))

    def _is_explicit(self, key: str) -> bool:
        return key in self._plan.overrides

    def _explain_fixed(self, key: str) -> str | None:
        """Returns why a setting of the detector does not follow from the data, if it does not."""
        if self._is_explicit(key):
            return _EXPLICIT
        if self._config.task.init_checkpoint:
            return _INHERITED
        return "as in the paper" if self._is_paper_detector else None

    def _set_default(self, key: str, value: Any, reason: str = "") -> tuple[Any, str]:
        """Returns the value that `key` then has, and the reason."""
        if self._is_explicit(key):
            return settings.get_setting(self._config, key), _EXPLICIT
        settings.apply_settings(self._config, {key: value})
        return value, reason

    def _record_decision(self, subject: str, value: str, reason: str) -> None:
        self._decisions.append(Decision(subject, value, reason))


def _format_size(size: Sequence[int]) -> str:
    return f"{size[0]}x{size[1]}"
