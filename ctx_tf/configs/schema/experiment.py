"""The root of the config, with `trainer` and `runtime`."""

from dataclasses import dataclass

from official.core import config_definitions

from ctx_tf.configs import names
from ctx_tf.configs.fields import (
    NON_NEGATIVE,
    POSITIVE,
    Constraint,
    Scope,
    one_of,
    section,
    setting,
    when,
)
from ctx_tf.configs.schema.optimization import Optimization
from ctx_tf.configs.schema.task import Task


@dataclass
class Trainer(config_definitions.TrainerConfig):
    train_steps: int = setting(
        0,
        "Optimizer steps. Follows `--epochs` or the dataset.",
        POSITIVE,
        scope=Scope.TRAINING,
        is_computed=True,
    )
    steps_per_loop: int = setting(1000, "Steps between log entries and signal checks.", POSITIVE)
    validation_interval: int = setting(
        1000, "Steps between validations. Follows the dataset.", POSITIVE, is_computed=True
    )
    validation_steps: int = setting(
        -1,
        "Batches in each validation during training.",
        Constraint("-1 (all) or above 0", lambda steps: steps == -1 or steps > 0),
        scope=Scope.RUN,
    )
    checkpoint_interval: int = setting(1000, "Maximum steps between checkpoints.", POSITIVE)
    checkpoint_seconds: int = setting(120, "Maximum seconds between checkpoints.", POSITIVE)
    max_to_keep: int = setting(5, "Latest checkpoints that are kept.", POSITIVE)
    summary_interval: int = setting(1000, "Steps between summaries, under `train_lib`.", POSITIVE)
    loss_upper_bound: float = setting(1e6, "A higher loss stops training as diverged.")
    train_tf_function: bool = setting(True, "If false, training steps run eagerly.")
    train_tf_while_loop: bool = setting(True, "Runs each loop of steps as one graph.")
    optimizer_config: Optimization = section(Optimization, scope=Scope.TRAINING)
    # If true, a cluster of workers polls a cloud metadata address.
    preemption_on_demand_checkpoint: bool = False


@dataclass
class Runtime(config_definitions.RuntimeConfig):
    distribution_strategy: str = setting(
        "mirrored",
        "`one_device` and `off` use the first device. `TF_CONFIG` implies `multi_worker_mirrored`.",
        one_of("mirrored", "multi_worker_mirrored", "one_device", "off"),
    )
    num_gpus: int = setting(0, "GPUs to use. 0 uses all.", NON_NEGATIVE)
    mixed_precision_dtype: str | None = setting(
        None,
        "Compute dtype of training. `null` selects the fastest that the devices support.",
        one_of(*names.PRECISIONS),
    )
    loss_scale: str | float | None = setting(
        None,
        "The loss scale.",
        Constraint(
            "dynamic or above 0",
            lambda scale: scale == "dynamic" if isinstance(scale, str) else POSITIVE.accepts(scale),
        ),
        requires=[when("runtime.mixed_precision_dtype", "float16")],
    )


@dataclass
class Experiment(config_definitions.ExperimentConfig):
    task: Task = section(Task, scope=Scope.MODEL)
    trainer: Trainer = section(Trainer, scope=Scope.MACHINE)
    runtime: Runtime = section(Runtime, scope=Scope.MACHINE)
