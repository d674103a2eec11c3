"""`trainer.optimizer_config`."""

from dataclasses import dataclass

from official.modeling.optimization.configs import (
    learning_rate_config,
    optimization_config,
    optimizer_config,
)

from ctx_tf.configs.fields import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Constraint,
    Scope,
    one_of,
    section,
    setting,
    when,
)

_PEAK_RATE = "The rate after the warmup. Follows the experiment and the batch size."
_DECAY_STEPS = "Length of the decay. Follows `trainer.train_steps`."
_WARMUP_STEPS = "A twentieth of `trainer.train_steps` by default, and at most 500."
_RATES = Constraint("at least 0", lambda rates: all(map(NON_NEGATIVE.accepts, rates)))


@dataclass
class AdamW(optimizer_config.AdamWeightDecayConfig):
    weight_decay_rate: float = setting(0.0, "Decoupled weight decay.", NON_NEGATIVE)
    exclude_from_weight_decay: list[str] | None = setting(
        None, "Patterns of the variable names that have no weight decay."
    )


@dataclass
class SGD(optimizer_config.SGDConfig):
    momentum: float = setting(0.0, "The momentum.", FRACTION)
    global_clipnorm: float | None = setting(None, "Maximum norm of the gradient.", POSITIVE)


@dataclass
class Optimizer(optimization_config.OptimizerConfig):
    type: str = setting(None, "The optimizer.", one_of("adamw", "adam", "sgd"), scope=Scope.MODEL)
    adamw: AdamW = section(AdamW, passthrough=())
    adam: optimizer_config.AdamConfig = section(optimizer_config.AdamConfig, passthrough=())
    sgd: SGD = section(SGD, passthrough=())


@dataclass
class CosineSchedule(learning_rate_config.CosineLrConfig):
    initial_learning_rate: float | None = setting(None, _PEAK_RATE, NON_NEGATIVE, is_computed=True)
    decay_steps: int | None = setting(None, _DECAY_STEPS, POSITIVE, is_computed=True)


@dataclass
class PolynomialSchedule(learning_rate_config.PolynomialLrConfig):
    initial_learning_rate: float | None = setting(None, _PEAK_RATE, NON_NEGATIVE, is_computed=True)
    end_learning_rate: float = setting(1e-4, "The rate after the decay.", NON_NEGATIVE)
    decay_steps: int | None = setting(None, _DECAY_STEPS, POSITIVE, is_computed=True)


@dataclass
class ConstantSchedule(learning_rate_config.ConstantLrConfig):
    learning_rate: float = setting(0.1, _PEAK_RATE, NON_NEGATIVE, is_computed=True)


@dataclass
class StepwiseSchedule(learning_rate_config.StepwiseLrConfig):
    boundaries: list[int] | None = setting(
        None, "Steps at which the rate changes. `--epochs` rescales them."
    )
    values: list[float] | None = setting(
        None, "One rate more than boundaries. `--learning_rate` rescales them.", _RATES
    )


@dataclass
class LearningRate(optimization_config.LrConfig):
    type: str = setting(
        None,
        "The schedule.",
        one_of("cosine", "stepwise", "polynomial", "constant"),
        scope=Scope.MODEL,
    )
    cosine: CosineSchedule = section(CosineSchedule, passthrough=())
    stepwise: StepwiseSchedule = section(StepwiseSchedule, passthrough=())
    polynomial: PolynomialSchedule = section(PolynomialSchedule, passthrough=())
    constant: ConstantSchedule = section(ConstantSchedule, passthrough=())


@dataclass
class LinearWarmup(learning_rate_config.LinearWarmupConfig):
    warmup_steps: int | None = setting(None, _WARMUP_STEPS, POSITIVE, is_computed=True)
    warmup_learning_rate: float = setting(0, "The rate at step 0.", NON_NEGATIVE)


@dataclass
class PolynomialWarmup(learning_rate_config.PolynomialWarmupConfig):
    warmup_steps: int | None = setting(None, _WARMUP_STEPS, POSITIVE, is_computed=True)


@dataclass
class Warmup(optimization_config.WarmupConfig):
    type: str | None = setting(
        None, "`null` turns the warmup off.", one_of("linear", "polynomial"), scope=Scope.MODEL
    )
    linear: LinearWarmup = section(LinearWarmup, passthrough=())
    polynomial: PolynomialWarmup = section(PolynomialWarmup, passthrough=())


@dataclass
class MovingAverage(optimizer_config.EMAConfig):
    average_decay: float = setting(0.99, "The decay per step.", FRACTION)
    start_step: int = setting(0, "The step at which averaging starts.", NON_NEGATIVE)


@dataclass
class Optimization(optimization_config.OptimizationConfig):
    backbone_learning_rate_factor: float = setting(
        1.0,
        "Multiplies the rate of pretrained layers. 1 with random weights or stock layers.",
        NON_NEGATIVE,
        requires=[when("task.model.stock_layers", False)],
    )
    muon_rate_factor: float = setting(
        0.0,
        "Hidden kernels use Muon at this multiple of the rate. 0 turns Muon off; a resumed run "
        "cannot turn it on or off.",
        NON_NEGATIVE,
        requires=[when("trainer.optimizer_config.optimizer.type", "adamw")],
    )
    optimizer: Optimizer = section(Optimizer)
    learning_rate: LearningRate = section(LearningRate)
    warmup: Warmup = section(Warmup)
    ema: MovingAverage | None = section(
        lambda: None,
        "Setting a key here turns on an exponential moving average of the weights, which is then "
        "evaluated and exported. A resumed run cannot turn it on or off.",
    )
