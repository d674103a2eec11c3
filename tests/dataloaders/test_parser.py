import colorsys
import io

import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from ctx_tf.configs import schema
from ctx_tf.data.records import Record, encode_record
from ctx_tf.dataloaders.augmentations import LabelledImage, jitter_color
from ctx_tf.dataloaders.parser import parse_training_example
from ctx_tf.ops.preprocessing import Preprocessor
from ctx_tf.structures.masks import paste_mask

SETTINGS = {
    "aug_rand_hflip": True,
    "aug_rand_vflip": True,
    "aug_scale_min": 0.7,
    "aug_scale_max": 1.4,
}
L_SHAPE = np.zeros((90, 120), bool)
L_SHAPE[25:60, 35:50] = L_SHAPE[25:37, 35:90] = True
BOX = [25, 35, 60, 90]


def parse_shape(shape, boxes, masks, seed=0, view_index=None, tile_scale=0, **settings):
    """`shape` [h, w] is drawn white on black."""
    encoded = io.BytesIO()
    Image.fromarray(shape).convert("RGB").save(encoded, "png")
    ones = np.ones(len(boxes), int)
    objects = np.reshape(boxes, (-1, 4)), ones, ones, ones < 0, ones < 0, masks
    record = Record(1, 1, "a.png", *shape.shape, encoded.getvalue(), *objects)
    example = parse_training_example(
        encode_record(record, ["a"]),
        [0, 7],
        tf.constant([seed, 8], tf.int64),
        Preprocessor([96, 128], tile_scale=tile_scale),
        schema.Parser(**SETTINGS | settings),
        True,
        None if view_index is None else tf.constant(view_index, tf.int64),
    )
    return {name: value.numpy() for name, value in example.items()}


@given(st.integers(0, 1000))
def test_parse_training_example_keeps_boxes_and_masks_on_their_object(seed):
    rle = coco_mask.encode(np.asfortranarray(L_SHAPE, np.uint8))
    example = parse_shape(L_SHAPE, [BOX], [rle], seed)
    white = example["image"][..., 0] > 0.1
    rows, columns = np.nonzero(white)
    extent = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
    np.testing.assert_allclose(example["boxes"][0], extent, atol=1)
    pasted = paste_mask(example["masks"][0] / 255, example["mask_boxes"][0], *white.shape)
    assert (pasted & white).sum() / (pasted | white).sum() > 0.9
    assert example["labels"].tolist() == [7, 0] and example["has_mask"].tolist() == [True, False]
    assert (example["size"] <= [96, 128]).all()


def test_parse_training_example_seeds_each_augmentation_by_its_name():
    def find_flips(*names):
        """Whether each of 16 seeds moves the box away from its top and its left edge."""
        examples = [parse_shape(L_SHAPE, [BOX], [None], x, augmentations=names) for x in range(16)]
        corners = np.array([example["boxes"][0, :2] for example in examples])
        return ~np.isclose(corners, np.array(BOX[:2]) * 128 / 120).T

    vertical, horizontal = find_flips("vertical_flip", "horizontal_flip")
    assert 0 < horizontal.sum() < 16 and vertical.tolist() != horizontal.tolist()
    assert find_flips("horizontal_flip").tolist() == [[False] * 16, horizontal.tolist()]


def test_parse_training_example_keeps_the_box_of_an_object_without_a_mask():
    example = parse_shape(L_SHAPE, [BOX], [None])
    assert example["labels"].tolist() == [7, 0] and not example["has_mask"].any()


def test_parse_training_example_pads_an_image_without_objects():
    example = parse_shape(np.zeros((90, 120), bool), [], [])
    assert example["labels"].tolist() == [0] and example["masks"].shape == (1, 112, 112)


def test_parse_training_example_gives_four_views_every_combination_of_flips():
    flips = {"augmentations": ["vertical_flip", "horizontal_flip"]}
    views = [parse_shape(L_SHAPE, [BOX], [None], view_index=x, **flips) for x in range(4)]
    corners = np.array([view["boxes"][0, :2] for view in views]) * 120 / 128
    np.testing.assert_allclose(corners, [[25, 35], [30, 30], [30, 35], [25, 30]], atol=0.01)


def test_parse_training_example_samples_tiles_around_objects_and_sometimes_the_whole_image():
    shape = np.zeros((480, 640), bool)
    shape[300:320, 200:240] = True
    widths = []
    for seed in range(40):
        example = parse_shape(
            shape, [[300, 200, 320, 240]], [None], seed, tile_scale=0.5, augmentations=[]
        )
        assert example["size"].tolist() == [96, 128]
        if example["labels"][0] and not example["crowd"][0]:
            rows, columns = np.nonzero(example["image"][..., 0] > 0.1)
            extent = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
            np.testing.assert_allclose(example["boxes"][0], extent, atol=1)
            widths.append(round(example["boxes"][0, 3] - example["boxes"][0, 1]))
    assert widths.count(20) >= 15 and 1 <= widths.count(8) <= 10 and len(widths) < 38


@given(st.integers(0, 1000))
def test_jitter_color_keeps_the_hue_and_bounds_the_brightness(seed):
    pixels = np.tile(np.uint8([150, 110, 70]), [4, 6, 1])
    image = LabelledImage(tf.constant(pixels), *[None] * 6)
    config = schema.Parser(aug_color_jitter=0.3)
    color = jitter_color(image, tf.constant([seed, 0], tf.int64), config).pixels.numpy()[0, 0]
    hue = colorsys.rgb_to_hsv(*color / 255)[0]
    assert abs(hue - 30 / 360) < 0.01 and 0.65 < color.mean() / 110 < 1.35
    assert color.tolist() != [150, 110, 70]
