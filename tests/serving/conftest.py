"""A fake detector with known outputs, and a real one with the export that 0.4.0 wrote of it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from ctx_tf.data.dataset import Dataset
from ctx_tf.data.records import read_split
from ctx_tf.ops.preprocessing import Preprocessor
from ctx_tf.serving.backends import load_backend
from ctx_tf.serving.export.exporter import export_model
from ctx_tf.serving.export.metadata import ModelMetadata
from ctx_tf.serving.predictor import Predictor


class PatchFinder:
    """Detects a red patch at 0.9 and a green one at 0.2. A mask is the left half of its box."""

    preprocessor = Preprocessor([96, 128])
    max_detections = 3

    def __init__(self, include_mask=True):
        self.include_mask = include_mask
        self.kernel = tf.Variable([[1.0, -1.0], [-1.0, 1.0], [0.0, 0.0]])
        self.scale = tf.Variable([0.5, 0.5])
        self.scores = tf.Variable([0.9, 0.2])
        self.trace_count = 0

    def detect(self, images, image_sizes):
        self.trace_count += 1
        inside = tf.einsum("hwc,ck->khw", images[0], self.kernel * self.scale) > 1.1

        def find_span(hits):
            indices = tf.range(tf.shape(hits)[1], dtype=tf.float32)
            low = tf.reduce_min(tf.where(hits, indices, 1e4), 1)
            return low, tf.reduce_max(tf.where(hits, indices + 1, 0), 1)

        (top, bottom), (left, right) = (find_span(tf.reduce_any(inside, axis)) for axis in (2, 1))
        is_detected = tf.reduce_any(inside, [1, 2])
        count = tf.reduce_sum(tf.cast(is_detected, tf.int32))

        def pad_rows(values):
            values = tf.convert_to_tensor(values)
            paddings = [[0, self.max_detections - count]] + [[0, 0]] * (values.shape.rank - 1)
            padded = tf.pad(tf.boolean_mask(values, is_detected), paddings)
            return tf.ensure_shape(padded, [None, *values.shape[1:]])[None]

        # Like a real detector's, a box at the edge may reach past the image.
        right = tf.where(right >= image_sizes[0, 1], right + 9, right)
        return {
            "detection_boxes": pad_rows(tf.stack([top, left, bottom, right], 1)),
            "detection_scores": pad_rows(self.scores),
            "detection_classes": pad_rows([1, 2]),
            "detection_masks": pad_rows(np.tile(np.float32([1, 1, 0, 0]), (2, 4, 1))),
            "num_detections": count[None],
            "proposal_boxes": tf.zeros([1, 5, 4]),
        }


def paint_patches(height, width, red=None, green=None):
    pixels = np.full((height, width, 3), 120, np.uint8)
    for box, color in ((red, (255, 0, 0)), (green, (0, 255, 0))):
        if box:
            pixels[box[0] : box[2], box[1] : box[3]] = color
    return Image.fromarray(pixels)


@pytest.fixture(scope="session")
def paint():
    """Creates a gray image with patches at the given ymin, xmin, ymax, xmax."""
    return paint_patches


@pytest.fixture(scope="session")
def patch_finder():
    return PatchFinder


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    output = tmp_path_factory.mktemp("exports") / "模型 1"
    return export_model(PatchFinder(), ModelMetadata(("red", "绿 <b>"), (7, "g")), output)


@pytest.fixture(scope="session")
def predictor(exported):
    return Predictor.load(exported.parent)


def unpack_archive(tmp_path_factory, relative_path):
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).parents[1] / relative_path, directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def stored_run(tmp_path_factory):
    """A directory with a small trained mask `model`, and the `records` that it was trained on."""
    return unpack_archive(tmp_path_factory, "training/format_3.tar.xz")


@pytest.fixture(scope="session")
def stored_export(tmp_path_factory):
    """A directory with the `export` of `stored_run`, and `detections.npz` for its first image."""
    return unpack_archive(tmp_path_factory, "serving/export_format_1.tar.xz")


@pytest.fixture(scope="session")
def stored_backend(stored_export):
    return load_backend(stored_export / "export")


@pytest.fixture(scope="session")
def stored_images(stored_run):
    """The encoded training images of `stored_run`."""
    return [x.encoded for x in read_split(Dataset.load(stored_run / "records"), "train")]
