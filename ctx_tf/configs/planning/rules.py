"""The constants of the training plan.

Times are seconds on the reference machine, 2 AVX2 cores, for one image of `REFERENCE_PIXELS`.
Object sizes are pixels of the detector's input. A side is the long side of a 4:3 input.
"""

from typing import NamedTuple


class Preset(NamedTuple):
    """The limits and costs of the experiments whose names end alike."""

    budget_minutes: float
    min_epochs: int  # A large dataset gets these, even over the budget.
    default_side: int
    budget_side: int  # The budget alone does not shrink the input below it.
    max_side: int
    view_seconds: float  # The frozen features of one view.
    training_seconds: float  # The rest of a training step.
    evaluation_seconds: float
    view_megabytes: float = 0.0  # In the feature cache.
    max_epochs: int = 30


PRESETS = {
    "small": Preset(40, 6, 384, 384, 768, 0.0, 0.35, 0.14),
    "medium": Preset(40, 4, 512, 384, 768, 0.56, 0.15, 0.6, view_megabytes=2.6),
    "base": Preset(135, 6, 640, 512, 896, 0.56, 0.15, 0.6, view_megabytes=2.6),
    "r50": Preset(135, 12, 640, 640, 1024, 0.0, 1.7, 0.5),
}
# The papers' detectors keep their input and anchors. Only the ratio of these costs is used.
PAPER_PRESET = Preset(0, 0, 0, 0, 0, 0.0, 9.0, 3.0)
# The epochs of a detector whose costs are unknown, and the minimum on a GPU.
STANDARD_EPOCHS = 12

# Costs

REFERENCE_PIXELS = 512 * 384
STARTUP_SECONDS = 90  # Tracing the graphs, and writing the report.
FIXED_TRAINING_SHARE = 0.45  # The RoI heads and the optimizer do not grow with the input.
ATTENTION_SHARE = 0.2  # Of a transformer's time; it grows with the square of the pixels.
FINER_LEVEL_FACTOR = 3.0  # On the share that grows with the input, and on a view's bytes.
MASK_SECONDS = 0.04
GPU_SPEEDUP = 20  # An assumption, which only sizes the plan.

# Input size

MIN_SIDE, SIDE_STEP = 256, 32
MAX_UPSCALING = 2.0
SMALL_OBJECT_QUANTILE = 0.2  # The size of "the small objects".
TARGET_OBJECT_SIZE = 16  # The input grows, and then is tiled, until the small objects have it.
MIN_OBJECT_SIZE = 12  # The budget does not shrink them below it, and a fixed size warns.
LARGE_OBJECT_SIZE = 96  # The input shrinks while the small objects keep it.
USEFUL_EPOCHS = 12  # An input size is affordable if these fit the budget.

# Tiling

TILED_MEDIAN_SIZE = 28
MAX_TILE_SCALE = 1.0
MIN_TILING_GAIN = 1.4  # How much larger tiles must make the small objects.

# Anchors

FINER_LEVEL_MEDIAN_SIZE = 14  # A smaller median object adds FPN level 2.
MIN_ANCHOR_COVERAGE = 0.5  # Of the smallest anchor's side, which the small objects must reach.
MAX_RATIO_MISMATCH = 2.5  # An object further from every anchor's aspect ratio is uncovered.
MAX_UNCOVERED_SHARE = 0.15
MAX_ASPECT_RATIOS = 5

# Schedule

MIN_STEPS, MAX_EPOCHS_FOR_MIN_STEPS = 1000, 150  # A small dataset trains until either is reached.
VIEW_TIME_SHARE = 0.45
MIN_VIEWS = 2  # For each tile-sized part of an image. It is 1 if the budget does not allow it.
PREFERRED_VIEW_USES = 4  # Within the budget, views are added until each is used only this often.
MAX_VIEW_USES = 12  # Views are added to stay near it, even if the cache cannot hold them.
MIN_VIEW_USES = 1.5  # With fewer, a cache saves too little.

# Validation, during training. The final evaluation follows it.

MIN_VALIDATIONS, MAX_VALIDATIONS = 3, 9
MIN_VALIDATION_INTERVAL = 50
EXTRA_VALIDATION_SHARE = 0.05  # Of the training time. Validations past the minimum stay within it.
MAX_VALIDATION_SHARE = 0.15  # Past it, validations use a part of the split.
MIN_VALIDATION_CROPS = 32  # The area of that part, in inputs.
MAX_EVALUATION_BUDGET_SHARE = 0.3  # Evaluation time beyond it does not count against the budget.
