"""Resolves a command's options into a complete config.

`parse_request` comes first. Each case then has one entry point, which needs no data, so that an
invalid request fails before anything is converted:

    resolve_new_model     training in a directory without a checkpoint
    resolve_resumed_run   training in a directory with one
    resolve_stored_model  evaluation, export or prediction

The first two return a `TrainingPlan`, which `fitting.fit_to_data` completes from the datasets and
devices.

From the lowest precedence to the highest, values come from the experiment (or the stored config),
the initial checkpoint, the context, the data and devices, config files, `params_override`, and the
shorthand options.
"""

import copy
import dataclasses
import itertools
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from official.vision.configs import maskrcnn

from ctx_tf.configs import experiments, names, schema, settings, validation
from ctx_tf.configs.fields import Scope
from ctx_tf.configs.keys import get_key, index_keys
from ctx_tf.configs.names import INPUT_SIZE_KEY, MAX_DETECTIONS_KEY
from ctx_tf.configs.option_names import check_option_names
from ctx_tf.configs.schema.backbone import list_backbone_types
from ctx_tf.configs.settings import Settings, format_value
from ctx_tf.data.dataset import ALL_SPLITS
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.output_files import PARAMS_FILE
from ctx_tf.utils.stored_formats import report_corruption
from ctx_tf.utils.yaml_loading import read_yaml_file

OPTIMIZATION_PREFIX = "trainer.optimizer_config."
STEPWISE_PREFIX = f"{OPTIMIZATION_PREFIX}learning_rate.stepwise."
INIT_CHECKPOINT_KEY = "task.init_checkpoint"
TRAIN_BATCH_KEY = "task.train_data.global_batch_size"
VALIDATION_BATCH_KEY = "task.validation_data.global_batch_size"
VALIDATION_SPLIT_KEY = "task.validation_data.split"
LEARNING_RATE_KEYS = {
    "cosine": f"{OPTIMIZATION_PREFIX}learning_rate.cosine.initial_learning_rate",
    "polynomial": f"{OPTIMIZATION_PREFIX}learning_rate.polynomial.initial_learning_rate",
    "constant": f"{OPTIMIZATION_PREFIX}learning_rate.constant.learning_rate",
}


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of one command. None means that an option was not given."""

    experiment: str | None
    context: str | None
    overrides: Settings
    epochs: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None

    def get_init_checkpoint(self) -> Path | None:
        path = self.overrides.get(INIT_CHECKPOINT_KEY)
        return Path(path).expanduser().resolve() if path else None


@dataclasses.dataclass(frozen=True)
class Setup:
    """A config, with the names of the experiment and the context that it was built from."""

    experiment: str
    context: str
    config: schema.Experiment

    def __str__(self) -> str:
        matching = (
            name
            for name, switches in names.CONTEXTS.items()
            if all(settings.has_setting(self.config, *switch) for switch in switches.items())
        )
        return f"{self.experiment}, context {next(matching, 'custom')}"


class InitialCheckpoint(NamedTuple):
    """The checkpoint that `task.init_checkpoint` names."""

    prefix: Path
    setup: Setup | None  # None for a checkpoint of the Model Garden's own detector.


class StoredRun(NamedTuple):
    directory: Path
    setup: Setup
    completed_steps: int


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    """A valid setup that still lacks what follows from the datasets and devices."""

    setup: Setup
    overrides: Settings  # With the shorthands expanded.
    epochs: float | None
    resumed: StoredRun | None = None
    experiment_reason: str = ""  # Why a new model has its experiment.


# Options


def parse_request(**options: Any) -> Request:
    """Reads the config files and overrides, and checks every name and type.

    A config file may also name its `experiment` and `context`, as the recipes do.
    """
    check_option_names(options)
    options = {name: value for name, value in options.items() if value is not None}

    overrides: Settings = {}
    for file in _wrap_in_list(options.get("config_file", [])):
        overrides |= settings.read_file(file)
    for override in _wrap_in_list(options.get("params_override", [])):
        overrides |= settings.parse_override(override)
    if "seed" in options:
        overrides["task.train_data.seed"] = options["seed"]
    if "precision" in options:
        overrides["task.serving_dtype"] = options["precision"]
    if "image_size" in options:
        overrides[INPUT_SIZE_KEY] = _parse_image_size(options["image_size"])

    file_experiment, file_context = (
        overrides.pop("experiment", None),
        overrides.pop("context", None),
    )
    if options.get("context") and file_context:
        raise UserError("The config file sets its own context. Leave out --context.")
    experiment = options.get("experiment") or file_experiment
    context = options.get("context") or file_context
    if experiment not in (None, *names.EXPERIMENTS):
        choices = ", ".join(names.EXPERIMENTS)
        raise UserError(f"Unknown experiment {experiment}. Choose from {choices}.")
    if context not in (None, *names.CONTEXTS):
        raise UserError(f"Unknown context {context}. Choose from {', '.join(names.CONTEXTS)}.")
    validation.check_types(overrides)
    return Request(
        experiment,
        context,
        overrides,
        epochs=_parse_positive_number(options, "epochs", float),
        batch_size=_parse_positive_number(options, "batch_size", int),
        learning_rate=_parse_positive_number(options, "learning_rate", float),
    )


def _wrap_in_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _parse_image_size(image_size: Any) -> list[int]:
    """Accepts 512, (480, 640), "512", "480x640" and "480,640"."""
    text = "x".join(map(str, _wrap_in_list(image_size)))
    if not (
        match := re.fullmatch(r"\[?(\d{1,9})(?:\s*[x,]\s*(\d{1,9}))?\]?", text.strip().lower())
    ):
        raise UserError(
            f"--image_size must be one or two integers, as in 512 or 480x640; got {image_size!r}."
        )
    return [int(match[1]), int(match[2] or match[1])]


def _parse_positive_number(options: Mapping[str, Any], name: str, number_type: type) -> Any:
    if (value := options.get(name)) is None:
        return None
    is_number = isinstance(value, numbers.Integral if number_type is int else numbers.Real)
    if isinstance(value, bool) or not (is_number and 0 < value < math.inf):
        expected = "an integer" if number_type is int else "a number"
        raise UserError(f"--{name} must be {expected} above 0; got {value!r}.")
    return number_type(value)


def _expand_shorthands(request: Request, config: schema.Experiment, batch_key: str) -> Settings:
    """Returns the request's overrides, with the keys that `batch_size` and `learning_rate` set."""
    overrides = dict(request.overrides)
    if request.batch_size is not None:
        overrides[batch_key] = request.batch_size
    if (rate := request.learning_rate) is not None:
        schedule = config.trainer.optimizer_config.learning_rate
        schedule_type = overrides.get(f"{OPTIMIZATION_PREFIX}learning_rate.type", schedule.type)
        if schedule_type in LEARNING_RATE_KEYS:
            overrides[LEARNING_RATE_KEYS[schedule_type]] = rate
        elif rates := overrides.get(f"{STEPWISE_PREFIX}values", schedule.stepwise.values):
            peak = max(rates)
            overrides[f"{STEPWISE_PREFIX}values"] = [
                rate if value == peak else value * rate / (peak or 1) for value in rates
            ]
    return overrides


def _apply_overrides(config: schema.Experiment, overrides: Settings) -> None:
    """An override that repeats the current value needs no effect, so a params.yaml is valid."""
    changed = {
        k: value for k, value in overrides.items() if not settings.has_setting(config, k, value)
    }
    settings.apply_settings(config, changed)
    validation.check_overrides(config, changed)


# A new model

_STOCK_EXPERIMENT = "ctx_fasterrcnn_r50"
_RESNET_EXPERIMENT = "ctx_fasterrcnn_small"
# Settings of a convolutional backbone that trains, which the default experiment does not have.
_RESNET_SETTINGS = (
    *(f"task.model.{name}" for name in ("backbone.", "frozen_stages", "stock_layers")),
    *(f"task.model.{name}.type" for name in ("decoder", "detection_head")),
    f"{OPTIMIZATION_PREFIX}backbone_learning_rate_factor",
)
# The parts of `task.model` that a new model does not take from a checkpoint of ctx-tf.
_NOT_INHERITED = ("num_classes", "include_mask", "context", "backbone_weights", "pixel_format")
# The parts of `task.model` that a stock checkpoint's weights depend on.
_STOCK_ARCHITECTURE = (
    *("input_size", "min_level", "max_level", "anchor", "backbone", "decoder", "norm_activation"),
    *("rpn_head", "detection_head", "roi_aligner", "mask_head", "mask_roi_aligner"),
)


def resolve_new_model(request: Request, initial: InitialCheckpoint | None = None) -> TrainingPlan:
    """`initial` is the checkpoint at `request.get_init_checkpoint()`, if there is one."""
    experiment, reason = _select_experiment(request, initial)
    context = request.context or names.DEFAULT_CONTEXT
    inherited: Settings = {}
    if initial is not None and initial.setup is not None:
        inherited = _inherit_architecture(initial.setup, experiment, initial.prefix)
    elif initial is not None:
        inherited = _inherit_stock_architecture(initial.prefix.parent)

    layer_normalization = _resolve_layer_normalization(request, inherited)
    config = experiments.build_experiment(experiment, layer_normalization)
    settings.apply_settings(config, inherited | names.CONTEXTS[context])
    if request.overrides.get("task.model.backbone_weights") == "random" and initial is None:
        config.task.model.frozen_stages = 0
        config.task.model.backbone.dinov2.trainable_blocks = 12
        config.trainer.optimizer_config.backbone_learning_rate_factor = 1.0
    if request.overrides.get("task.model.stock_layers", config.task.model.stock_layers):
        # A stock backbone trains at the full rate.
        config.trainer.optimizer_config.backbone_learning_rate_factor = 1.0

    overrides = _expand_shorthands(request, config, TRAIN_BATCH_KEY)
    if initial is not None:
        overrides[INIT_CHECKPOINT_KEY] = str(initial.prefix)
    _apply_overrides(config, overrides)
    task = config.task
    has_weights = task.init_checkpoint or task.model.backbone_weights == "random"
    if task.model.stock_layers and not has_weights:
        raise UserError(
            f"task.model.stock_layers needs a stock checkpoint as {INIT_CHECKPOINT_KEY}."
        )
    setup = Setup(experiment, context, config)
    return TrainingPlan(setup, overrides, request.epochs, experiment_reason=reason)


def _select_experiment(request: Request, initial: InitialCheckpoint | None) -> tuple[str, str]:
    """Returns a new model's experiment, and the reason for it."""
    if request.experiment:
        return request.experiment, "set explicitly"
    if initial is not None:
        experiment = initial.setup.experiment if initial.setup else _STOCK_EXPERIMENT
        return experiment, f"from {INIT_CHECKPOINT_KEY}"
    if key := _find_resnet_setting(request.overrides):
        return _RESNET_EXPERIMENT, f"{key} is set"
    return names.DEFAULT_EXPERIMENT, "the default"


def _find_resnet_setting(overrides: Settings) -> str | None:
    """Returns a key that asks for a detector without the default experiment's transformer."""
    has_transformer_key = any(key.startswith("task.model.backbone.dinov2") for key in overrides)
    backbone = overrides.get("task.model.backbone.type", "dinov2" if has_transformer_key else None)
    if backbone == "dinov2":
        return None
    weights_key = "task.model.backbone_weights"
    if (weights := overrides.get(weights_key, "imagenet")) != "imagenet":
        # The default backbone reads two files from a directory.
        files = Path(weights).expanduser().rglob("*.safetensors")
        if len(list(itertools.islice(files, 2))) < 2:
            return weights_key
    return next((key for key in overrides if key.startswith(_RESNET_SETTINGS)), None)


def _inherit_architecture(source: Setup, experiment: str, prefix: Path) -> Settings:
    task = source.config.task
    if not task.model.stock_layers and _get_family(experiment) != _get_family(source.experiment):
        raise UserError(f"{prefix} holds {source.experiment}, which cannot start {experiment}.")
    model = {key: value for key, value in task.model.as_dict().items() if key not in _NOT_INHERITED}
    if task.model.context.second_stage.type == "repooled":
        model["context.second_stage.rivals"] = task.model.context.second_stage.rivals
    return settings.flatten_settings({"classes": task.classes, "model": model}, "task.")


def _get_family(experiment: str) -> str:
    """Experiments of one family have the same layers, except for the mask head."""
    if experiment.endswith("_r101"):
        return experiment
    return experiment.replace("maskrcnn", "fasterrcnn").replace("_base", "_medium")


def _inherit_stock_architecture(directory: Path) -> Settings:
    """Reads the params.yaml that the Model Garden writes, or else uses its defaults."""
    stored = settings.flatten_settings(maskrcnn.MaskRCNN().as_dict(), "task.model.")
    if (directory / PARAMS_FILE).is_file():
        stored |= settings.read_file(directory / PARAMS_FILE)
    if stored.get("task.model.roi_sampler.cascade_iou_thresholds"):
        raise UserError(f"{directory} holds a Cascade R-CNN, which ctx-tf cannot start from.")
    sections = tuple(f"task.model.{name}." for name in _STOCK_ARCHITECTURE)
    inherited = {
        key: value[:2] if key == INPUT_SIZE_KEY else value
        for key, value in stored.items()
        if f"{key}.".startswith(sections) and value not in (None, [])
    }
    implied = {"stock_layers": True, "standardised": False, "roi_aligner.canonical_size": 224}
    return inherited | settings.flatten_settings(implied, "task.model.")


def _resolve_layer_normalization(request: Request, inherited: Settings) -> bool:
    """Layer normalization selects a group of defaults, so it is resolved before the experiment."""
    key = "task.model.standardised"
    has_fpn = request.overrides.get("task.model.decoder.type") != "identity"
    is_enabled = request.overrides.get(key, inherited.get(key, has_fpn))
    if is_enabled != inherited.get(key, is_enabled):
        raise UserError(f"{key} follows from {INIT_CHECKPOINT_KEY}. Leave it out.")
    return is_enabled


# A resumed run, and a stored model

_DEFAULT_DEVICES = {"runtime.distribution_strategy": "mirrored", "runtime.num_gpus": 0}
# Turning one of these on or off changes which optimizer slots a checkpoint has.
_SLOT_SWITCHES = (f"{OPTIMIZATION_PREFIX}ema", f"{OPTIMIZATION_PREFIX}muon_rate_factor")
_NEW_DIRECTORY_ADVICE = "Leave that out, or train in a new --model_dir."
# The minimum of each limit, per object of the most crowded image or tile.
_LIMITS_PER_OBJECT = {
    MAX_DETECTIONS_KEY: 1,
    "task.model.detection_generator.pre_nms_top_k": 4,
    "task.model.roi_generator.num_proposals": 2,
    "task.model.roi_generator.test_num_proposals": 2,
    "task.model.roi_generator.pre_nms_top_k": 8,
    "task.model.roi_generator.test_pre_nms_top_k": 8,
}


def read_stored_config(path: Path) -> schema.Experiment:
    """Reads a model directory's params.yaml."""
    config = schema.Experiment()
    with report_corruption(path):
        document = read_yaml_file(path)
        backbone = document["task"]["model"]["backbone"]["type"]
        if backbone not in list_backbone_types(stock_layers=False) + list_backbone_types(True):
            raise UserError(
                f"{path} uses the backbone {backbone!r}. Import the module that registers it first."
            )
        try:
            config.override(document)
        except KeyError as error:
            raise ValueError(error.args[0].partition(" in <class")[0]) from error
    return config


def resolve_resumed_run(request: Request, run: StoredRun) -> TrainingPlan:
    """Rejects any setting that would change the meaning of the run's weights or results."""
    overrides = _expand_shorthands(request, run.setup.config, TRAIN_BATCH_KEY)
    stored = run.setup.config
    for key in (INIT_CHECKPOINT_KEY, "task.model.backbone_weights"):
        if _names_same_weights(overrides.get(key), settings.get_setting(stored, key)):
            del overrides[key]
    config = _override_stored_config(request, overrides, run.setup, run.directory)
    differences = diff_scopes(stored, config, Scope.RUN, Scope.INFERENCE)
    if is_validation_split_trained_on(stored.task.validation_data.split, config):
        differences.pop(VALIDATION_SPLIT_KEY, None)  # The run cannot validate on the stored split.
    if differences:
        advice = _NEW_DIRECTORY_ADVICE
        if diff_scopes(stored, config, Scope.INFERENCE):
            advice += " To evaluate its weights with that setting, use --mode=eval."
        reject_differences(f"{run.directory} holds a run with other settings", differences, advice)
    setup = dataclasses.replace(run.setup, config=config)
    return TrainingPlan(setup, overrides, request.epochs, run)


def resolve_stored_model(request: Request, stored: Setup, directory: Path) -> Setup:
    """Applies the inference and machine settings. The data never changes the detector."""
    overrides = _expand_shorthands(request, stored.config, VALIDATION_BATCH_KEY)
    requested = _override_stored_config(request, overrides, stored, directory)
    max_detections = settings.get_setting(requested, MAX_DETECTIONS_KEY)
    if max_detections > settings.get_setting(stored.config, MAX_DETECTIONS_KEY):
        raise_limits(requested, overrides, max_detections, max_detections)
    config = copy.deepcopy(stored.config)
    applied = diff_scopes(config, requested, Scope.INFERENCE, Scope.MACHINE)
    settings.apply_settings(config, {key: value for key, (_, value) in applied.items()})
    if ignored := sorted(diff_scopes(config, requested, Scope.TRAINING).keys() & overrides):
        logger.info(f"Ignoring settings that affect only training: {', '.join(ignored)}.")
    return dataclasses.replace(stored, config=config)


def get_inference_settings(config: schema.Experiment) -> Settings:
    """Returns the settings that decide the detections of given weights."""
    # Results of a model without tiling stay comparable with those that were stored without it.
    is_tiled = config.task.model.tiling.scale > 0
    return {
        key.name: settings.get_setting(config, key.name)
        for key in index_keys().values()
        if key.scope is Scope.INFERENCE
        and key.is_used
        and not key.is_section
        and key.name != VALIDATION_SPLIT_KEY
        and (is_tiled or not key.name.startswith("task.model.tiling."))
    }


def raise_limits(
    config: schema.Experiment, overrides: Settings, image_objects: int, tile_objects: int
) -> None:
    """Raises each limit without an override to suit the most objects in an image and in a tile."""
    for key, factor in _LIMITS_PER_OBJECT.items():
        minimum = factor * (image_objects if key == MAX_DETECTIONS_KEY else tile_objects)
        if key not in overrides and settings.get_setting(config, key) < minimum:
            settings.apply_settings(config, {key: minimum})


def is_validation_split_trained_on(split: str, config: schema.Experiment) -> bool:
    """False if both keys name the same split, which is a deliberate test of overfitting."""
    train_data = config.task.train_data
    train_splits = train_data.get_split_names()
    return split != train_data.split and (
        split in train_splits or ALL_SPLITS in (split, *train_splits)
    )


def _names_same_weights(requested: str | None, stored: str | None) -> bool:
    """Compares names only: the stored path may end in a checkpoint's prefix, and may have moved."""
    if not requested or not stored:
        return False
    name = Path(requested).expanduser().resolve().name.removesuffix(".index")
    return requested == stored or name in Path(stored).parts[-2:]


def _override_stored_config(
    request: Request, overrides: Settings, stored: Setup, directory: Path
) -> schema.Experiment:
    """Returns a copy of the stored config with `overrides`, which must fit its checkpoints."""
    if request.experiment not in (None, stored.experiment):
        raise UserError(
            f"{directory} holds {stored.experiment}, not --experiment={request.experiment}. "
            f"{_NEW_DIRECTORY_ADVICE}"
        )
    config = copy.deepcopy(stored.config)
    settings.apply_settings(config, _DEFAULT_DEVICES)
    if request.context is not None and request.context != stored.context:
        settings.apply_settings(config, names.CONTEXTS[request.context])
    _apply_overrides(config, overrides)

    differences = diff_scopes(stored.config, config, Scope.MODEL)
    for key in _SLOT_SWITCHES:
        states = [
            "off" if settings.get_setting(x, key) in (None, 0) else "on"
            for x in (stored.config, config)
        ]
        if states[0] != states[1]:
            differences[key] = (states[0], states[1])
    if differences:
        reject_differences(f"{directory} holds another detector", differences)
    return config


def diff_scopes(
    stored: schema.Experiment, requested: schema.Experiment, *scopes: Scope
) -> dict[str, tuple[Any, Any]]:
    differences = settings.diff_configs(stored, requested)
    return {name: values for name, values in differences.items() if get_key(name).scope in scopes}


def reject_differences(
    summary: str, differences: Mapping[str, tuple[Any, Any]], advice: str = _NEW_DIRECTORY_ADVICE
) -> NoReturn:
    details = "; ".join(
        f"{key} is {format_value(stored)}, not {format_value(requested)}"
        for key, (stored, requested) in differences.items()
    )
    raise UserError(f"{summary}: {details}. {advice}")
