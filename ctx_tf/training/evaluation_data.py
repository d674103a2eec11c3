"""Which images an evaluation uses: the split, without the images that the model was trained on."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctx_tf.data.dataset import ALL_SPLITS, Dataset
from ctx_tf.data.records import Record, read_split
from ctx_tf.structures.class_mapping import find_unmatched_classes
from ctx_tf.training.training_images import TrainingImages, compute_image_digest
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import DIGEST_LENGTH

_SPLITS_WITH_TRAINING_IMAGES = ("train", ALL_SPLITS)
_TRAIN_SAMPLE_SIZE = 32


@dataclasses.dataclass(frozen=True)
class EvaluationData:
    """An image's index is its position in `read_split(dataset, split)`."""

    source: Path  # The path that the user gave, raw or converted.
    dataset: Dataset
    split: str
    image_indices: list[int]  # The images to evaluate.
    is_training_image: np.ndarray  # bool, for every image of the split.
    record_digests: list[bytes]  # Of the image and its labels, for every image of the split.

    def read_ground_truth(self, masks: bool) -> list[Record]:
        """Returns the records to evaluate, without pixels. Each `source_id` is the image index."""
        records = list(read_split(self.dataset, self.split, images=False, masks=masks))
        return [dataclasses.replace(records[i], source_id=i) for i in self.image_indices]

    def read_images(self) -> Iterator[Record]:
        """Yields the records to evaluate, with pixels and without masks."""
        indices = set(self.image_indices)
        records = enumerate(read_split(self.dataset, self.split, masks=False))
        return (record for index, record in records if index in indices)

    def describe(self, image_indices: Collection[int] | None = None) -> dict[str, Any]:
        """Returns the `data` of metrics.json. Pass `image_indices` after a partial validation."""
        indices = list(self.image_indices if image_indices is None else image_indices)
        digest = hashlib.sha256(b"".join(sorted(self.record_digests[i] for i in indices)))
        return {
            "path": os.fsencode(self.source.resolve()).decode(errors="backslashreplace"),
            "split": self.split,
            "digest": digest.hexdigest()[:DIGEST_LENGTH],
            "images": len(indices),
            "excluded_training_images": len(self.record_digests) - len(self.image_indices),
            "included_training_images": int(self.is_training_image[indices].sum()),
        }


def select_split(
    source: Path, dataset: Dataset, split: str, training_images: TrainingImages
) -> EvaluationData:
    """Selects a split by name. Only `train` and `all` keep the training images."""
    keeps_training_images = split in _SPLITS_WITH_TRAINING_IMAGES
    return _check_selection(
        _select_images(source, dataset, split, training_images, keeps_training_images)
    )


def select_default_split(
    source: Path,
    dataset: Dataset,
    validation_split: str,
    training_images: TrainingImages,
    is_training_data: bool = False,
) -> EvaluationData:
    """Selects the model's `validation_split`, or every held-out image of data without splits.

    An automatic val split is an arbitrary part of a dataset, so it is selected only if the model
    is trained on the rest.
    """

    def is_trained_on() -> bool:
        return is_training_data or _is_trained_on(dataset, training_images)

    if dataset.has_own_splits:
        available = {*dataset.splits, ALL_SPLITS}
        if dataset.has_automatic_val and not is_trained_on():
            available.remove("val")
        split = next(name for name in (validation_split, "val", "test") if name in available)
        return select_split(source, dataset, split, training_images)
    if validation_split in dataset.splits and is_trained_on():
        keeps_training_images = validation_split in _SPLITS_WITH_TRAINING_IMAGES
        data = _select_images(
            source, dataset, validation_split, training_images, keeps_training_images
        )
        # Otherwise the automatic split differs from the one in training.
        if len(data.image_indices) == len(data.record_digests):
            return _check_selection(data)
    return _check_selection(_select_images(source, dataset, ALL_SPLITS, training_images, False))


def _is_trained_on(dataset: Dataset, training_images: TrainingImages) -> bool:
    """Tests a sample, which is random because conversion shuffles the train split."""
    records = itertools.islice(read_split(dataset, "train", masks=False), _TRAIN_SAMPLE_SIZE)
    return bool(training_images.find_copies(records).mean() > 0.5)


def _select_images(
    source: Path,
    dataset: Dataset,
    split: str,
    training_images: TrainingImages,
    keeps_training_images: bool,
) -> EvaluationData:
    digests = []

    def read_records() -> Iterator[Record]:
        for record in read_split(dataset, split):
            digests.append(_compute_record_digest(record, dataset.classes))
            yield record

    is_training_image = training_images.find_copies(read_records())
    indices = np.flatnonzero(~is_training_image | keeps_training_images).tolist()
    return EvaluationData(source, dataset, split, indices, is_training_image, digests)


def _compute_record_digest(record: Record, classes: Sequence[str]) -> bytes:
    """Independent of the file name, the ids, and the order of objects and classes."""
    columns = (
        [classes[label - 1] for label in record.labels],
        *(x.tolist() for x in (record.boxes, record.areas, record.crowd, record.difficult)),
        record.masks,
    )
    objects = sorted(json.dumps(row, default=bytes.decode) for row in zip(*columns, strict=True))
    return hashlib.sha256(compute_image_digest(record) + "".join(objects).encode()).digest()


def _check_selection(data: EvaluationData) -> EvaluationData:
    """Rejects an empty selection, and logs how many training images the split has."""
    total, training_count = len(data.record_digests), int(data.is_training_image.sum())
    subject = f"{data.source} (split {data.split})"
    if not data.image_indices:
        raise UserError(
            f"The model is trained on all {total:,} images of {subject}, so none is held out. "
            "Evaluate another split or dataset, or train with --mode=train. To evaluate training "
            "images, pass --split=train or --split=all to --mode=eval."
        )
    if training_count:
        action = "included" if len(data.image_indices) == total else "excluded from the metrics"
        logger.warning(
            f"The model is trained on {training_count:,} of the {total:,} images of {subject}. "
            f"They are {action}."
        )
    return data


def check_classes(model_classes: Sequence[str], data: EvaluationData) -> None:
    """Rejects data without any of the model's classes, and logs the classes that it lacks."""
    unknown = find_unmatched_classes(data.dataset.classes, model_classes)
    if len(unknown) == len(data.dataset.classes):
        raise UserError(
            f"{data.source} has none of the model's classes ({', '.join(model_classes)}), "
            f"only {', '.join(unknown)}."
        )
    if unknown:
        logger.info(f"The model does not know {', '.join(unknown)}; those count as missed.")


@contextlib.contextmanager
def use_temporary_conversion() -> Iterator[Path]:
    """Yields a path for a conversion that is not kept."""
    with tempfile.TemporaryDirectory(prefix="ctx-tf-") as directory:
        yield Path(directory, "data")
