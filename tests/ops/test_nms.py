import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from ctx_tf.ops.nms import apply_batched_nms


def apply_greedy_nms(boxes, scores, groups, valid, threshold):
    xywh = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)
    iou = coco_mask.iou(xywh, xywh, [0] * len(boxes))
    kept = []
    for index in np.argsort(-scores):
        same_group = [other for other in kept if groups[other] == groups[index]]
        if valid[index] and all(iou[index, other] <= threshold for other in same_group):
            kept.append(index)
    return kept


@given(st.integers(0, 1000), st.integers(1, 2), st.integers(1, 40), st.integers(1, 50))
def test_apply_batched_nms_equals_loop_within_each_group(seed, batch_size, count, max_count):
    rng, shape = np.random.default_rng(seed), (batch_size, count)
    corners = rng.uniform(1290, 1300, (*shape, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(4, 30, corners.shape)], -1)
    scores = rng.normal(size=shape).astype(np.float32)
    groups = rng.choice([1, 33, 999, 1000], shape).astype(np.int32)
    valid, image_sizes = rng.random(shape) < 0.8, tf.fill([batch_size, 2], 1333.0)
    indices, kept = apply_batched_nms(
        tf.constant(boxes, tf.float32), scores, groups, valid, image_sizes, 0.4, max_count
    )
    for row in range(batch_size):
        expected = apply_greedy_nms(boxes[row], scores[row], groups[row], valid[row], 0.4)
        assert indices[row][kept[row]].numpy().tolist() == expected[:max_count]
