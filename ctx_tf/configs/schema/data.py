"""`task.train_data` and `task.validation_data`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from official.vision.configs import maskrcnn

from ctx_tf.configs.fields import (
    FRACTION,
    FRACTION_BELOW_ONE,
    NON_NEGATIVE,
    POSITIVE,
    Constraint,
    Scope,
    at_least,
    section,
    setting,
    when_listed,
)
from ctx_tf.configs.schema.detector import HAS_MASKS

_AUGMENTATIONS = "task.train_data.parser.augmentations"
_HAS_SCALE_JITTER = when_listed(_AUGMENTATIONS, "scale_jitter")


@dataclass
class Parser(maskrcnn.Parser):
    augmentations: list[str] = setting(
        ["scale_jitter", "vertical_flip", "horizontal_flip", "crop", "color_jitter"],
        "Names of registered augmentations, in the order of application.",
    )
    aug_rand_hflip: bool = setting(
        False,
        "Random horizontal flips. Follows the dataset.",
        requires=[when_listed(_AUGMENTATIONS, "horizontal_flip")],
        is_computed=True,
    )
    aug_rand_vflip: bool = setting(
        False,
        "Random vertical flips. Follows the dataset.",
        requires=[when_listed(_AUGMENTATIONS, "vertical_flip")],
        is_computed=True,
    )
    aug_scale_min: float = setting(1.0, "Minimum scale.", POSITIVE, requires=[_HAS_SCALE_JITTER])
    aug_scale_max: float = setting(1.0, "Maximum scale.", POSITIVE, requires=[_HAS_SCALE_JITTER])
    aug_color_jitter: float = setting(
        0.0,
        "Brightness, contrast and saturation each change by up to this fraction.",
        FRACTION_BELOW_ONE,
        requires=[when_listed(_AUGMENTATIONS, "color_jitter")],
    )
    rpn_match_threshold: float = setting(0.7, "Minimum IoU of a positive anchor.", FRACTION)
    rpn_unmatched_threshold: float = setting(0.3, "A negative anchor's IoU is below it.", FRACTION)
    rpn_batch_size_per_im: int = setting(256, "Sampled anchors per image.", POSITIVE)
    rpn_fg_fraction: float = setting(0.5, "Maximum fraction of positives among them.", FRACTION)
    mask_crop_size: int = setting(
        112, "Side of a ground-truth mask, cropped to its box.", at_least(2), requires=[HAS_MASKS]
    )


@dataclass
class Data(maskrcnn.DataConfig):
    """`input_path` lists converted datasets, and `split` names the splits to read from them."""

    input_path: Sequence[str] | str = ""
    split: str = "train"
    dtype: str = "float32"
    parser: Parser = field(default_factory=Parser)
    pad_to_input_size: bool = False

    def get_split_names(self) -> list[str]:
        return self.split.split("+")


@dataclass
class TrainData(Data):
    is_training: bool = True
    split: str = setting("train", "The training split. `train+val` joins two.")
    global_batch_size: int = setting(
        0,
        "Images per step over all replicas. Shorthand: `--batch_size`.",
        POSITIVE,
        is_computed=True,
    )
    seed: int | None = setting(
        None,
        "Seeds initialization, shuffling, augmentation and sampling. Shorthand: `--seed`.",
        Constraint("in [0, 2^32)", lambda seed: 0 <= seed < 2**32),
    )
    shuffle_buffer_size: int = setting(
        10000, "Records to shuffle. Lowered to fit in 512 MiB.", POSITIVE, scope=Scope.MACHINE
    )
    pad_to_input_size: bool = setting(
        False,
        "Pads batches to `task.model.input_size`, so that cuDNN tunes few shapes. True on GPUs.",
        scope=Scope.MACHINE,
        is_computed=True,
    )
    view_count: int = setting(
        0,
        "Fixed augmentations of each image, whose frozen features are cached. 0 draws a new one "
        "every time.",
        NON_NEGATIVE,
        is_computed=True,
    )
    feature_cache_gib: float = setting(
        16.0,
        "Maximum disk space of that cache. Features that do not fit are computed again.",
        NON_NEGATIVE,
        scope=Scope.MACHINE,
    )
    parser: Parser = section(Parser)


@dataclass
class ValidationData(Data):
    drop_remainder: bool = False
    split: str = setting("val", "The split that is evaluated.", scope=Scope.INFERENCE)
    global_batch_size: int = setting(
        0,
        "Images per evaluation step over all replicas.",
        POSITIVE,
        scope=Scope.MACHINE,
        is_computed=True,
    )
