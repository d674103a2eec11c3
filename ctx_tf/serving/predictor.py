"""Runs a backend on images of any supported type."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import overload

import numpy as np
from PIL import Image

from ctx_tf.images import decoding
from ctx_tf.images.loading import load_upright_rgb, read_image_bytes
from ctx_tf.serving.backends import Backend, RawOutputs, load_backend
from ctx_tf.serving.export.layout import find_version
from ctx_tf.serving.prediction import ImageSource, Prediction, check_min_score
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError

DEFAULT_SCORE_THRESHOLD = 0.3
# A second image in the model uses the cores that the first leaves idle. More only cost memory.
MAX_CONCURRENT_IMAGES = 2

ImageInput = str | os.PathLike | bytes | Image.Image | np.ndarray


class Predictor:
    """Detects objects in one image or in several. Threads may share an instance.

    An image is a path, encoded bytes, a PIL image, or a uint8 array: gray [h, w], RGB [h, w, 3] or
    RGBA [h, w, 4].

    Attributes:
        classes: Label i is `classes[i - 1]`.
        category_ids: The training data's id of each class.
        score_threshold: The model's best-F1 threshold, or `DEFAULT_SCORE_THRESHOLD` without one.
        min_score: Detections that score lower are dropped. None keeps all.
    """

    def __init__(self, backend: Backend, min_score: float | None = None) -> None:
        check_min_score(min_score)
        self.backend = backend
        self.min_score = min_score
        self.classes = backend.metadata.classes
        self.category_ids = backend.metadata.category_ids
        threshold = backend.metadata.score_threshold
        self.score_threshold = DEFAULT_SCORE_THRESHOLD if threshold is None else threshold
        self._has_warned_of_limit = False

    @classmethod
    def load(cls, path: str | Path, min_score: float | None = None) -> Predictor:
        """Loads one version of an export, or the newest in the directory that holds them."""
        version_directory = find_version(Path(path)) or path
        backend = load_backend(version_directory)
        step = backend.metadata.step
        of_step = "" if step is None else f", of step {step:,}"
        logger.info(f"Using the export {version_directory}{of_step}.")
        return cls(backend, min_score)

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, image: ImageInput, /, *, min_score: float | None = None
    ) -> Prediction: ...

    @overload
    def __call__(
        self, images: Iterable[ImageInput], /, *, min_score: float | None = None
    ) -> list[Prediction]: ...

    def __call__(
        self, images: ImageInput | Iterable[ImageInput], /, *, min_score: float | None = None
    ) -> Prediction | list[Prediction]:
        """`min_score` replaces the predictor's for this call. Warns once of a reached limit."""
        if isinstance(images, ImageInput) or not isinstance(images, Iterable):
            return self._detect_and_warn(images, min_score, "the image")
        return [
            self._detect_and_warn(image, min_score, f"images[{index}]")
            for index, image in enumerate(images)
        ]

    def _detect_and_warn(self, image: ImageInput, min_score: float | None, name: str) -> Prediction:
        prediction = self.detect(image, min_score, name)
        if prediction.reached_limit and not self._has_warned_of_limit:
            self._has_warned_of_limit = True
            logger.warning(self.describe_limit("An image"))
        return prediction

    def detect(
        self, image: ImageInput, min_score: float | None = None, name: str = "the image"
    ) -> Prediction:
        """Runs on one image, and logs nothing. Errors call an image that is not a path `name`."""
        check_min_score(min_score)
        if not isinstance(image, ImageInput):
            raise UserError(
                f"Cannot read {name}: it must be a path, bytes, a PIL image or a NumPy array; "
                f"got {type(image).__name__}."
            )
        min_score = self.min_score if min_score is None else min_score
        if isinstance(image, np.ndarray | Image.Image):
            pixels = self._convert_to_pixels(image, name)
            outputs = self.backend.detect_pixels(pixels)
            return self._create_prediction(outputs, pixels, pixels.shape[:2], min_score)
        source: ImageSource
        if isinstance(image, bytes):
            source = encoded = image
        else:  # The result keeps the path, so that many results do not hold their files in memory.
            name, source = os.fspath(image), Path(image).absolute()
            encoded = read_image_bytes(Path(image))
        outputs = self.backend.detect_encoded(encoded, name)
        return self._create_prediction(outputs, source, _read_image_size(encoded, name), min_score)

    def describe_limit(self, subject: str) -> str:
        """Returns the warning that `subject` reached the detection limit."""
        return (
            f"{subject} reached the limit of {self.backend.metadata.max_detections:,} detections, "
            "so objects may be missing. Raise it with "
            "--params_override=task.model.detection_generator.max_num_detections=N when you "
            "predict or export from the model directory."
        )

    def _convert_to_pixels(self, image: np.ndarray | Image.Image, name: str) -> np.ndarray:
        """Returns upright RGB, uint8 [h, w, 3]."""
        pixel_format = self.backend.metadata.pixel_format
        if isinstance(image, Image.Image):
            image = np.asarray(load_upright_rgb(image, name, pixel_format))
        pixels = image[..., None] if image.ndim == 2 else image
        if image.dtype != np.uint8 or pixels.shape[2:] not in [(1,), (3,), (4,)] or not image.size:
            raise UserError(
                f"Cannot read {name}: pixels must be uint8 of shape [h, w], [h, w, 3] or "
                f"[h, w, 4], not {image.dtype} of shape {list(image.shape)}."
            )
        if pixels.shape[2] == 4:
            return np.asarray(load_upright_rgb(Image.fromarray(pixels), name, pixel_format))
        return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels

    def _create_prediction(
        self,
        outputs: RawOutputs,
        source: ImageSource,
        image_size: tuple[int, int],
        min_score: float | None,
    ) -> Prediction:
        scores = outputs["detection_scores"]
        rows = np.flatnonzero(scores[: outputs["num_detections"]] >= (min_score or 0))
        # Excluded detections score at most as high as the last row.
        confident_score = min(self.score_threshold, DEFAULT_SCORE_THRESHOLD)
        last_is_confident = scores[-1] >= (confident_score if min_score is None else min_score)
        return Prediction(
            outputs["detection_boxes"][rows],
            scores[rows],
            outputs["detection_classes"][rows],
            outputs["detection_masks"][rows] if "detection_masks" in outputs else None,
            image_size=image_size,
            score_threshold=self.score_threshold if min_score is None else min_score,
            reached_limit=bool(len(rows) == len(scores) and last_is_confident),
            metadata=self.backend.metadata,
            image_source=source,
        )


def _read_image_size(encoded: bytes, name: str) -> tuple[int, int]:
    """Returns the upright height and width, from the header where that suffices."""
    try:
        with decoding.translate_decoder_errors():
            image = decoding.open_image(encoded)
            if image.format == "PNG" and b"eXIf" in encoded:  # This chunk may follow the pixels.
                image.load()
    except (decoding.CorruptImageError, decoding.ImageTooLargeError) as error:
        raise UserError(f"Cannot read {name}: {error}.") from error
    is_transposed = decoding.read_exif_orientation(image) >= 5
    return image.size if is_transposed else (image.height, image.width)
