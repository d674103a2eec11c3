import numpy as np
import pytest
from hotcoco import mask as coco_mask
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from ctx_tf.structures.masks import paste_mask
from ctx_tf.structures.polygons import compute_area, extend_to_box, join_polygons, trace_polygons

XYXY = np.array([20.5, 10.25, 290, 180])


def rasterize(polygons):
    rles = coco_mask.frPyObjects([polygon.ravel().tolist() for polygon in polygons], 200, 300)
    return coco_mask.decode(coco_mask.merge(rles)).astype(bool)


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@given(st.integers(0, 1000))
def test_polygons_match_pasted_mask_and_box(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(28, 28)), 2.5)
    mask = 1 / (1 + np.exp(-40 * (noise - np.median(noise))))
    expected = paste_mask(mask, XYXY[[1, 0, 3, 2]], 200, 300)
    polygons = trace_polygons(mask, XYXY)
    assert compute_iou(rasterize(polygons), expected) > 0.95
    assert sum(map(compute_area, polygons)) == pytest.approx(expected.sum(), rel=0.04)

    joined = join_polygons(extend_to_box(polygons, XYXY))
    assert [*joined.min(axis=0), *joined.max(axis=0)] == pytest.approx(XYXY)
    assert compute_iou(rasterize([joined]), expected) > 0.93


def test_trace_polygons_keeps_holes_and_parts():
    mask = np.zeros((28, 28), np.float32)
    mask[2:18, 2:18] = mask[22:, 22:] = 1
    mask[6:14, 6:14] = 0
    polygons = trace_polygons(mask, XYXY)
    assert len(polygons) == 2
    assert compute_iou(rasterize(polygons), paste_mask(mask, XYXY[[1, 0, 3, 2]], 200, 300)) > 0.95
    assert trace_polygons(np.zeros((28, 28), np.float32), XYXY) == []
