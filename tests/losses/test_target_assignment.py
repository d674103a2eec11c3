import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from official.vision.configs.maskrcnn import ROISampler

from ctx_tf.losses import target_assignment
from ctx_tf.losses.target_assignment import GroundTruth, compute_overlaps, match_greedily
from tests.losses.oracles import build_ground_truth


def test_compute_overlaps_ignores_crowds_and_padding_and_flags_boxes_in_crowds():
    ground_truth = build_ground_truth(
        [[0, 0, 10, 10], [50, 50, 90, 90], [20, 20, 30, 30]], [1, 2, 0], [0, 1, 0]
    )
    boxes = tf.constant([[[0.0, 0, 10, 20], [55, 55, 60, 60], [20, 20, 30, 30], [86, 50, 96, 60]]])
    _, max_iou, in_crowd = compute_overlaps(boxes, ground_truth)
    np.testing.assert_allclose(max_iou[0], [0.5, 0, 0, 0])
    assert in_crowd[0].numpy().tolist() == [False, True, False, False]


def test_label_rois_ignores_crowds_padding_and_invalid_rois():
    ground_truth = build_ground_truth(
        [[0, 0, 10, 10], [50, 50, 90, 90], [20, 20, 30, 30]], [1, 2, 0], [0, 1, 0]
    )
    rois = [[0.0, 0, 10, 20], [0, 0, 10, 21], [50, 50, 90, 90], [20, 20, 30, 30], [0, 0, 10, 10]]
    valid = tf.constant([[True] * 4 + [False]])
    masks = target_assignment.label_rois(tf.constant([rois]), valid, ground_truth, ROISampler())
    np.testing.assert_array_equal(masks, [[[1, 0, 0, 0, 0]], [[0, 1, 0, 1, 0]]])


def generate_boxes(rng, *shape):
    corners = rng.uniform(0, 30, (*shape, 2))
    return np.float32(np.concatenate([corners, corners + rng.uniform(5, 30, corners.shape)], -1))


@given(st.integers(0, 1000), st.sampled_from([1, 100, 10_000]), st.booleans())
def test_label_anchors_equals_loop_over_objects(seed, pairs_per_chunk, shares_anchors):
    rng = np.random.default_rng(seed)
    anchors, boxes = generate_boxes(rng, 1 if shares_anchors else 3, 40), generate_boxes(rng, 3, 5)
    labels, valid = rng.integers(0, 3, (3, 5)) * [[1], [0], [1]], rng.random((3, 40)) < 0.8
    crowd = (labels > 0) & (rng.random((3, 5)) < 0.3)
    positive, ignored = np.zeros_like(valid), np.zeros_like(valid)
    for image, index in np.argwhere(labels):
        own, box = anchors[image % len(anchors)], boxes[image, index]
        sides = np.minimum(own[:, 2:], box[2:]) - np.maximum(own[:, :2], box[:2])
        intersection, areas = sides.clip(0).prod(1), (own[:, 2:] - own[:, :2]).prod(1)
        if crowd[image, index]:
            ignored[image] |= intersection > areas / 2
            continue
        iou = intersection / (areas + (box[2:] - box[:2]).prod() - intersection) * valid[image]
        closest = (iou >= np.sort(iou)[-3]) & (iou >= iou.max() / 2) & (iou > 0)
        positive[image] |= closest | (iou >= 0.5)
        ignored[image] |= iou >= 0.3
    ground_truth = GroundTruth(*map(tf.constant, (boxes, labels, crowd)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target_assignment, "_PAIRS_PER_CHUNK", pairs_per_chunk)
        actual = target_assignment.label_anchors(
            tf.constant(anchors), tf.constant(valid), ground_truth, 0.5, 0.3, top_k=3
        )
    np.testing.assert_array_equal(actual, [positive, valid & ~positive & ~ignored])


@given(st.integers(0, 1000), st.integers(1, 6), st.integers(1, 12))
def test_match_greedily_equals_loop_over_detections(seed, object_count, detection_count):
    rng = np.random.default_rng(seed)
    iou = rng.random((3, object_count, detection_count), np.float32)
    iou[iou < 0.6] = 0
    scores = rng.random((3, detection_count), np.float32)
    expected = np.zeros_like(scores, bool)
    for row, unmatched in enumerate(iou.copy()):
        for detection in np.argsort(-scores[row]):
            if unmatched[:, detection].any():
                expected[row, detection] = True
                unmatched[unmatched[:, detection].argmax()] = 0
    np.testing.assert_array_equal(match_greedily(tf.constant(iou), tf.constant(scores)), expected)
