import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from scipy import ndimage

from ctx_tf.structures.detections import Detections
from ctx_tf.structures.masks import masks_to_rles, paste_mask

corners = st.floats(-10, 50, width=32)
sides = st.integers(1, 40)


@st.composite
def generate_mask_and_box(draw):
    ys, xs = (sorted(draw(st.tuples(corners, corners))) for _ in "yx")
    mask_size = draw(st.sampled_from([1, 2, 7, 28]))
    mask = np.random.default_rng(draw(st.integers(0, 99))).random(
        (mask_size, mask_size), np.float32
    )
    return mask + draw(st.sampled_from([0, 0.3, 1])), np.float32([ys[0], xs[0], ys[1], xs[1]])


def encode_mask(mask, box, height, width):
    detections = Detections(box[None], np.ones(1), np.ones(1, int), mask[None])
    return masks_to_rles(detections, height, width)[0]


@settings(max_examples=200)
@given(generate_mask_and_box(), sides, sides)
def test_paste_mask_equals_bilinear_sampling_at_pixel_centers(case, height, width):
    mask, box = case
    y, x = np.mgrid[:height, :width] + 0.5
    ymin, xmin, ymax, xmax = box.tolist()
    inside = (y >= ymin) & (y < ymax) & (x >= xmin) & (x < xmax)
    cells = [
        (y[inside] - ymin) / (ymax - ymin) * len(mask) - 0.5,
        (x[inside] - xmin) / (xmax - xmin) * len(mask) - 0.5,
    ]
    sampled = np.zeros((height, width))
    sampled[inside] = ndimage.map_coordinates(mask, cells, order=1, mode="nearest")
    unambiguous = np.abs(sampled - 0.5) > 1e-4
    assert np.array_equal(
        paste_mask(mask, box, height, width)[unambiguous], sampled[unambiguous] > 0.5
    )


@settings(max_examples=200)
@given(generate_mask_and_box(), sides, sides)
def test_masks_to_rles_equals_pycocotools(case, height, width):
    expected = coco_mask.encode(np.asfortranarray(paste_mask(*case, height, width), np.uint8))
    assert encode_mask(*case, height, width) == {**expected, "counts": expected["counts"].decode()}


@pytest.mark.parametrize("dtype", [np.float16, np.float32, bool])
def test_paste_mask_is_identity_at_mask_resolution(dtype):
    mask = np.random.default_rng(0).random((6, 6)) > 0.5
    pasted = paste_mask(mask.astype(dtype), np.float32([2, 3, 8, 9]), 10, 12)
    assert np.array_equal(pasted, np.pad(mask, [(2, 2), (3, 3)]))


def test_masks_to_rles_does_not_allocate_full_image():
    rle = encode_mask(np.ones((28, 28)), np.float32([100, 200, 110, 230]), 60_000, 60_000)
    assert coco_mask.toBbox(rle).tolist() == [200, 100, 30, 10]
