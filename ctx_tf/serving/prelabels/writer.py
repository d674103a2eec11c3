"""Writes a pre-labelled dataset: its images, and its annotations in a `LabelFormat`."""

import collections
import contextlib
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from ctx_tf.images.decoding import CorruptImageError
from ctx_tf.images.inspection import encode_for_storage, inspect_image
from ctx_tf.images.pixel_format import PixelFormat
from ctx_tf.serving.export.metadata import ModelMetadata
from ctx_tf.serving.file_names import UniqueNames, split_relative_path, truncate_stem
from ctx_tf.serving.prediction import Prediction
from ctx_tf.serving.prelabels.formats import LabelFormat, LabelledImage, LabelledObject
from ctx_tf.structures.polygons import trace_polygons
from ctx_tf.utils.directory_walk import LABELS_MARKER
from ctx_tf.utils.files import write_atomically

# Characters that XML, a list of names or Windows cannot hold, and the dot that hides a file.
_UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff<>:"|?*]|^[.\s]|\s$')
_MIN_BOX_SIDE = 0.05  # In pixels. A smaller box loses its area when coordinates are rounded.


class LabelWriter:
    """Writes all images into one directory, because most labelling tools do not recurse.

    Attributes:
        images: The results of `write_image` to annotate, in the order of the annotations.
    """

    def __init__(self, image_directory: Path, file_names: Iterable[str]) -> None:
        self.images: list[LabelledImage] = []
        self._image_directory = image_directory
        self._unique_stems = UniqueNames()
        self._stem_counts = collections.Counter(_split_stem(x)[1].casefold() for x in file_names)

    def allocate_stem(self, file_name: str, frame_index: int | None) -> str:
        """Returns the input's stem, prefixed with its directories if another input shares it."""
        directories, stem = _split_stem(file_name)
        if self._stem_counts[stem.casefold()] > 1:
            stem = "_".join([*directories, stem])
        stem = truncate_stem(_UNSAFE_CHARACTERS.sub("_", stem))
        frame_suffix = "" if frame_index is None else f"_{frame_index:06d}"
        return self._unique_stems.allocate(stem + frame_suffix)

    def write_image(
        self, stem: str, image: Image.Image, encoded: bytes | None, prediction: Prediction
    ) -> LabelledImage:
        """Thread-safe. `image` is the upright RGB of `encoded`, which is None for a video frame."""
        data = _encode_portably(image, encoded, prediction.metadata.pixel_format)
        path = self._image_directory / (stem + (".png" if data.startswith(b"\x89PNG") else ".jpg"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        objects = _create_objects(prediction)
        return LabelledImage(path, *prediction.image_size, objects, prediction.masks is not None)


@contextlib.contextmanager
def open_label_writer(
    directory: Path, label_format: LabelFormat, metadata: ModelMetadata, file_names: Iterable[str]
) -> Iterator[LabelWriter]:
    """The dataset appears in `directory`, complete, when the block ends without an error."""
    with write_atomically(directory) as stage:
        stage.mkdir()
        writer = LabelWriter(stage / label_format.image_directory, file_names)
        yield writer
        if writer.images:
            label_format.write_annotations(stage, writer.images, metadata)
            (stage / LABELS_MARKER).touch()
        with contextlib.suppress(FileNotFoundError):
            directory.rmdir()  # Windows cannot rename onto an empty directory.


def _split_stem(file_name: str) -> tuple[list[str], str]:
    *directories, name = split_relative_path(file_name)
    return directories, PurePosixPath(name).stem


def _encode_portably(image: Image.Image, encoded: bytes | None, pixel_format: PixelFormat) -> bytes:
    """Returns an upright 8-bit JPEG or PNG, because tools differ on EXIF, depth and alpha."""
    if encoded is not None:
        with contextlib.suppress(CorruptImageError):  # Pillow has decoded it nevertheless.
            return encode_for_storage(encoded, inspect_image(encoded), pixel_format)
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=95, subsampling=0)
    return jpeg.getvalue()


def _create_objects(prediction: Prediction) -> list[LabelledObject]:
    objects = []
    for index, xyxy in enumerate(prediction.xyxy.astype(np.float64)):
        if (xyxy[2:] - xyxy[:2]).min() >= _MIN_BOX_SIDE:
            masks = prediction.masks
            polygons = [] if masks is None else trace_polygons(masks[index], xyxy)
            objects.append(LabelledObject(int(prediction.labels[index]) - 1, xyxy, polygons))
    return objects
