"""The merge of tiles, with a stub network that detects known rectangles clipped to its tile."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from ctx_tf.configs import schema
from ctx_tf.modeling.tiled_detection import detect_tiled
from ctx_tf.ops.preprocessing import Preprocessor
from ctx_tf.ops.tile_pyramid import TilePyramid
from ctx_tf.structures.boxes import pairwise_iou

INPUT_SIZE = [96, 128]
MIN_DETECTABLE_SIDE = 3  # In a tile's pixels, for the longer side of a box.


@functools.cache
def create_detector(scale=1.0, max_detections=200, border_gap=0.0):
    """Returns a function of an image's size and its objects. Object i has a mask of value i.

    The stub's box of a cut object ends `border_gap` pixels before the tile's border.
    """
    config = schema.Detector(
        input_size=INPUT_SIZE,
        detection_generator={"max_num_detections": max_detections},
        mask_roi_aligner={"crop_size": 2},
    )
    preprocessor = Preprocessor(INPUT_SIZE, tile_scale=scale)
    specs = [([2], tf.int32), ([None, 4], tf.float32), ([None], tf.int32), ([None], tf.float32)]

    @tf.function(input_signature=[tf.TensorSpec(*spec) for spec in specs], autograph=False)
    def detect_objects(size, objects, classes, scores):
        def detect(start, window_size, tile_size):
            start, extent, tile_size = (
                tf.tile(tf.cast(x, tf.float32), [2]) for x in (start, window_size, tile_size)
            )
            boxes = (objects - start) * tile_size / extent
            boxes = tf.where(boxes < -1e-3, border_gap, boxes)
            boxes = tf.where(boxes > tile_size + 1e-3, tile_size - border_gap, boxes)
            sides = boxes[:, 2:] - boxes[:, :2]
            is_detected = tf.reduce_all(sides > 0, 1) & tf.reduce_any(
                sides > MIN_DETECTABLE_SIDE, 1
            )
            indices = tf.range(tf.size(scores), dtype=tf.float32)
            return {
                "detection_boxes": boxes[None],
                "detection_scores": tf.where(is_detected, scores, 0.0)[None],
                "detection_classes": classes[None],
                "detection_masks": indices[None, :, None, None] * tf.ones([4, 4]),
                "proposal_boxes": tf.where(is_detected[:, None], boxes, 0.0)[None],
            }

        with pytest.MonkeyPatch.context() as patch:
            # The stub gets the tile's position in place of its pixels.
            patch.setattr(TilePyramid, "crop_tile", lambda _, tile: tile[:3])
            pixels = tf.zeros([size[0], size[1], 3], tf.uint8)
            return detect_tiled(detect, preprocessor, config, pixels, size, include_proposals=True)

    def run_detector(size, objects, classes=None, scores=None):
        classes = np.ones(len(objects)) if classes is None else classes
        scores = np.linspace(0.9, 0.5, len(objects)) if scores is None else scores
        outputs = detect_objects(size, np.float32(objects), np.int32(classes), np.float32(scores))
        return {name: values[0].numpy() for name, values in outputs.items()}

    return run_detector


def assert_detects_each_once(outputs, objects):
    """`objects` are in descending order of score."""
    count = len(objects)
    assert outputs["num_detections"] == count
    np.testing.assert_allclose(outputs["detection_boxes"][:count], objects, atol=0.01)
    np.testing.assert_array_equal(outputs["detection_masks"][:count, 0, 0], np.arange(count))
    for name in ("boxes", "scores", "classes", "masks"):
        assert not outputs[f"detection_{name}"][count:].any()


@pytest.mark.parametrize("scale", [0.4, 1.0])
@settings(max_examples=40)
@given(st.integers(130, 2000), st.integers(130, 2000), st.integers(0, 1000))
def test_detect_tiled_returns_every_object_once_with_its_box(scale, height, width, seed):
    generator, size = np.random.default_rng(seed), np.array([height, width])
    sides = np.exp(generator.uniform(np.log(4 / scale), np.log(size), (60, 2)))
    sides[:30] = generator.uniform(10, 30, (30, 2)) / scale  # Around the overlap.
    starts = generator.uniform(-0.05, 1.05, (60, 2)).clip(0, 1) * (size - sides)
    objects, classes = np.hstack([starts, starts + sides]), np.arange(60) + 1
    outputs = create_detector(scale)(size, objects, classes)
    assert_detects_each_once(outputs, objects)
    assert outputs["detection_classes"][:60].tolist() == classes.tolist()
    assert pairwise_iou(objects, outputs["proposal_boxes"]).max(axis=1).min() > 0.99


@pytest.mark.parametrize("side", [7, 15, 19, 26, 45])
def test_detect_tiled_keeps_dense_rows_of_touching_objects(side):
    corners = np.array(list(itertools.product(range(10), range(20)))) * side + 50
    objects = np.hstack([corners, corners + side])
    assert_detects_each_once(create_detector()([520, 990], objects), objects)


def test_detect_tiled_drops_fragments_that_stop_before_the_border_and_keeps_nested_objects():
    objects = [[30, 40, 270, 350], [120, 150, 130, 162], [5, 121, 15, 129], [280, 90, 292, 104]]
    assert_detects_each_once(create_detector(border_gap=12.0)([300, 400], objects), objects)


def test_detect_tiled_keeps_the_highest_scores_of_the_whole_image():
    corners = np.random.default_rng(0).permutation(list(itertools.product(range(12), repeat=2)))
    objects = np.hstack([corners * 40, corners * 40 + 10])
    assert_detects_each_once(create_detector(max_detections=5)([480, 480], objects), objects[:5])
