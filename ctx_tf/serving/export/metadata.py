"""What an export records about its detector, and the JSON that stores it."""

import dataclasses
from pathlib import Path
from typing import Any

from ctx_tf.images.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import write_json
from ctx_tf.utils.stored_formats import read_versioned_json, report_corruption

FORMAT_VERSION = 1
METADATA_PATH = Path("assets.extra", "ctx_tf.json")
DEFAULT_FORMAT = "saved_model"


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """A field is None if it is unknown. Exports of 0.4.0 store only the first two."""

    classes: tuple[str, ...]  # Label i is classes[i - 1].
    category_ids: tuple[int | str, ...]  # The training data's id of each class.
    pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT
    score_threshold: float | None = None  # The threshold of the best F1 in validation.
    max_detections: int | None = None
    input_size: tuple[int, ...] | None = None  # The height and width that images are fitted into.
    tile_scale: float = 0.0  # `task.model.tiling.scale`
    experiment: str | None = None
    step: int | None = None
    precision: str | None = None
    format: str = DEFAULT_FORMAT
    passes: tuple[str, ...] | None = None  # The graph passes that were applied.
    # Base64 of a short hash of each training image, so that `eval` can recognize those images.
    training_digests: str | None = dataclasses.field(default=None, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "format": self.format,
            "classes": self.classes,
            "category_ids": self.category_ids,
            "pixel_format": self.pixel_format.to_json(),
            "score_threshold": self.score_threshold,
            "max_detections": self.max_detections,
            "input_size": self.input_size,
            "tile_scale": self.tile_scale,
            "experiment": self.experiment,
            "step": self.step,
            "precision": self.precision,
            "passes": self.passes,
            "training_digests": self.training_digests,
        }


def write_metadata(version_directory: Path, metadata: ModelMetadata) -> None:
    write_json(version_directory / METADATA_PATH, metadata.to_json())


def read_metadata(version_directory: Path) -> ModelMetadata:
    path = version_directory / METADATA_PATH
    if not path.is_file():
        raise UserError(f"{version_directory} is not a ctx-tf export: it has no {METADATA_PATH}.")
    stored = read_versioned_json(path, FORMAT_VERSION)
    with report_corruption(path):
        input_size, passes = stored.get("input_size"), stored.get("passes")
        return ModelMetadata(
            classes=tuple(stored["classes"]),
            category_ids=tuple(stored["category_ids"]),
            pixel_format=PixelFormat.from_json(stored.get("pixel_format")),
            score_threshold=stored.get("score_threshold"),
            max_detections=stored.get("max_detections"),
            input_size=input_size and tuple(input_size),
            tile_scale=float(stored.get("tile_scale", 0)),
            experiment=stored.get("experiment"),
            step=stored.get("step"),
            precision=stored.get("precision"),
            format=stored.get("format", DEFAULT_FORMAT),
            passes=None if passes is None else tuple(passes),
            training_digests=stored.get("training_digests"),
        )
