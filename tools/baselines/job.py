"""The input of a worker. It must be unpickled without ctx-tf and its dependencies."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# The timed function. For serving, it maps JPEG images to their detection counts. For training, it
# takes a step count.
type Workload = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Job:
    experiment: str
    context: str = "full"
    precision: str = "float32"  # The serving precision of ctx-tf.
    is_matched: bool = False  # True for `--settings matched`.
    # The `task.model` of ctx-tf, from which a baseline copies its architecture.
    model_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    batch_size: int | None = None  # None if it varies.

    class_count: int = 0
    images: Sequence[bytes] = ()
    region_count: int = 0  # The mean number of regions per image that pass the score threshold.
    export_path: Path = Path()

    dataset_path: Path | None = None
    shard_paths: Sequence[str] = ()
    batches_path: Path = Path()  # For torch: pickled batches of (image, boxes, labels).
