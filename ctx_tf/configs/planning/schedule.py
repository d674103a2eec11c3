"""The cost model of a run, and the length, views and validations that fit its time budget.

It uses no measurement of the machine, so a command gives the same plan everywhere.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from ctx_tf.configs import schema
from ctx_tf.configs.planning import rules
from ctx_tf.configs.planning.geometry import Geometry
from ctx_tf.configs.schema.data import TrainData

_LENGTH_CANDIDATES = 100


class Costs(NamedTuple):
    """Seconds on the reference machine."""

    view: float
    training: float  # Of one input, without `view`.
    evaluation: float  # Of one image, with all its tiles.
    max_views: int  # How many the cache holds. 0 if none is used.


class Schedule(NamedTuple):
    steps: int
    view_count: int


class Validation(NamedTuple):
    interval: int
    image_count: int  # In each validation during training.


def estimate_costs(
    preset: rules.Preset, geometry: Geometry, task: schema.Task, has_finer_level: bool
) -> Costs:
    size = geometry.compute_canvas_pixels() / rules.REFERENCE_PIXELS
    attention = rules.ATTENTION_SHARE if preset.view_seconds else 0
    forward_size = (1 - attention) * size + attention * size**2
    maps_size = size * (rules.FINER_LEVEL_FACTOR if has_finer_level else 1)
    fixed, masks = rules.FIXED_TRAINING_SHARE, rules.MASK_SECONDS * task.model.include_mask
    view_bytes = preset.view_megabytes * 1e6 * maps_size
    # The limit that a user sets changes the time only, so the plan assumes the default.
    cache_bytes = TrainData().feature_cache_gib * 2**30
    tile_count = geometry.count_tiles(task.model.tiling.overlap)
    return Costs(
        view=preset.view_seconds * forward_size,
        training=preset.training_seconds * (fixed + (1 - fixed) * maps_size) + masks,
        evaluation=(preset.evaluation_seconds * forward_size + masks) * tile_count,
        max_views=int(cache_bytes / view_bytes) if view_bytes else 0,
    )


@dataclasses.dataclass(frozen=True)
class Workload:
    costs: Costs
    budget_seconds: float  # Of the reference machine, so faster devices have more.
    image_count: int
    crops_per_image: float
    validation_image_count: int
    batch_size: int
    fixed_view_count: int | None  # None leaves it to the plan.

    def count_steps(self, epochs: float) -> int:
        return count_steps(epochs, self.image_count * self.crops_per_image, self.batch_size)

    def choose_schedule(self, min_steps: int, max_steps: int) -> Schedule:
        """Returns the longest schedule within the budget, or else a short and cheap one."""
        lengths = np.geomspace(max_steps, min_steps, _LENGTH_CANDIDATES).round().astype(int)
        for steps in dict.fromkeys(lengths.tolist()):
            if self.is_affordable(steps):
                return self.choose_views(steps)
        return Schedule(min_steps, self._limit_views(min_steps, self.crops_per_image))

    def choose_views(self, steps: int) -> Schedule:
        """Adds views to the usual share for as long as the budget allows."""
        usual = self._count_usual_views(steps)
        maximum = self._limit_views(steps, self._count_uses(steps) / rules.PREFERRED_VIEW_USES)
        schedules = (Schedule(steps, count) for count in range(maximum, usual, -1))
        return next(filter(self._fits_budget, schedules), Schedule(steps, usual))

    def is_affordable(self, steps: int) -> bool:
        return self._fits_budget(Schedule(steps, self._count_usual_views(steps)))

    def choose_validation(self, schedule: Schedule) -> Validation:
        # How many images could be evaluated in the time that training takes.
        capacity = self.estimate_training_seconds(schedule) / self.costs.evaluation
        image_count = self.validation_image_count
        count = int(rules.EXTRA_VALIDATION_SHARE * capacity / max(image_count, 1))
        count = min(max(count, rules.MIN_VALIDATIONS), rules.MAX_VALIDATIONS)
        # A part of the split is also validated at the last step.
        part = int(rules.MAX_VALIDATION_SHARE * capacity / (count + 1))
        part = max(part, math.ceil(rules.MIN_VALIDATION_CROPS / self.crops_per_image))
        if part * (count + 1) < image_count * count:
            image_count = part
        return Validation(compute_validation_interval(schedule.steps, count), image_count)

    def estimate_training_seconds(self, schedule: Schedule) -> float:
        input_count = computed = float(schedule.steps * self.batch_size)
        if view_total := schedule.view_count * self.image_count:
            # Views are drawn at random. Those that the cache cannot hold are computed every time.
            cached = min(view_total * -math.expm1(-input_count / view_total), self.costs.max_views)
            computed = cached + input_count * max(1 - self.costs.max_views / view_total, 0)
        return input_count * self.costs.training + computed * self.costs.view

    def estimate_evaluation_seconds(self, steps: int, validation: Validation) -> float:
        """Includes the final evaluation."""
        count = (steps - 1) // validation.interval
        count += count > 0 and validation.image_count < self.validation_image_count
        return (
            count * validation.image_count + self.validation_image_count
        ) * self.costs.evaluation

    def _fits_budget(self, schedule: Schedule) -> bool:
        seconds = self.estimate_evaluation_seconds(schedule.steps, self.choose_validation(schedule))
        # A costly final evaluation would otherwise leave no time for training.
        seconds = min(seconds, rules.MAX_EVALUATION_BUDGET_SHARE * self.budget_seconds)
        return seconds + self.estimate_training_seconds(schedule) <= self.budget_seconds

    def _count_uses(self, steps: int) -> float:
        """Returns how often each image is drawn."""
        return steps * self.batch_size / self.image_count

    def _count_usual_views(self, steps: int) -> int:
        view_seconds = self.costs.training * rules.VIEW_TIME_SHARE / (1 - rules.VIEW_TIME_SHARE)
        count = self._count_uses(steps) * view_seconds / (self.costs.view or math.inf)
        return self._limit_views(steps, max(count, rules.MIN_VIEWS * self.crops_per_image))

    def _limit_views(self, steps: int, view_count: float) -> int:
        """Returns 0 if the cached views would be seldom used, or would not cover the images."""
        if self.fixed_view_count is not None:
            return self.fixed_view_count
        count = min(round(view_count), self.costs.max_views // self.image_count)
        count = max(count, int(self._count_uses(steps) / rules.MAX_VIEW_USES))
        is_useful = self._count_uses(steps) >= rules.MIN_VIEW_USES * count
        return count if is_useful and count >= round(self.crops_per_image) else 0


def compute_validation_interval(steps: int, validation_count: int) -> int:
    return max(math.ceil(steps / (validation_count + 1)), rules.MIN_VALIDATION_INTERVAL)


def count_steps(epochs: float, inputs_per_epoch: float, batch_size: int) -> int:
    return math.ceil(epochs * (inputs_per_epoch / batch_size))
