"""Builders of small splits, explicit or random."""

import dataclasses

import numpy as np

from ctx_tf.data.records import Record
from ctx_tf.evaluation.scored_split import ScoredSplit
from ctx_tf.structures.detections import Detections
from ctx_tf.structures.masks import masks_to_rles


def build_record(
    boxes=(), labels=None, *, crowd=(), difficult=(), masked=(), image_id=1, size=(200, 200)
):
    """`crowd`, `difficult` and `masked` list indices. A mask fills its box."""
    objects = build_detections(boxes, labels=labels, masks=True)
    indices = np.arange(len(objects.boxes))
    rles = masks_to_rles(objects, *size)
    return Record(
        source_id=0,
        image_id=image_id,
        file_name=f"{image_id}.jpg",
        height=size[0],
        width=size[1],
        encoded=b"",
        boxes=objects.boxes,
        labels=objects.labels,
        areas=(objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1),
        crowd=np.isin(indices, crowd),
        difficult=np.isin(indices, difficult),
        masks=[rles[i] if i in masked else None for i in indices],
    )


def build_detections(boxes=(), scores=None, labels=None, *, masks=False):
    boxes = np.float32(boxes).reshape(-1, 4)
    return Detections(
        boxes,
        np.float32(np.linspace(0.9, 0.5, len(boxes)) if scores is None else scores),
        np.int32(np.ones(len(boxes)) if labels is None else labels),
        np.ones((len(boxes), 4, 4), np.float32) if masks else None,
    )


def build_split(*pairs, classes=("cat", "dog"), max_detections=100):
    """Pairs of a record and its detections, whose boxes also serve as proposals."""
    ground_truth, detections = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return ScoredSplit(
        ground_truth, detections, [d.boxes for d in detections], classes, max_detections
    )


def build_random_split(seed, image_count=8, *, masks=False, ties=True, noise=4):
    """Has crowds, difficult objects, empty images, ids out of order and a class with no object.

    The ground truth depends on the seed alone.
    """
    rng = np.random.default_rng(seed)
    pairs = []
    for image_id in rng.permutation(image_count).tolist():
        count = rng.integers(7) if pairs else 4
        corners = rng.integers(0, 80, (count, 2))
        boxes = np.hstack([corners, corners + rng.integers(20, 120, (count, 1))])
        labels = rng.integers(1, 3, count)
        crowd, difficult = (np.flatnonzero(rng.random(count) < 0.15) if pairs else [] for _ in "cd")
        ground_truth = build_record(
            boxes, labels, crowd=crowd, difficult=difficult, masked=range(count), image_id=image_id
        )
        jittered = np.vstack([boxes, boxes, [[5, 5, 60, 60]]])
        jittered = jittered + rng.integers(-noise, noise + 1, jittered.shape)
        predicted_labels = np.where(
            rng.random(len(jittered)) < 0.8, [*labels, *labels, 1], rng.integers(1, 4)
        )
        scores = np.sort(rng.random(len(jittered)))[::-1]
        detections = build_detections(
            jittered, scores.round(1) if ties else scores, predicted_labels
        )
        if masks:
            shapes = rng.random((len(jittered), 5, 5), np.float32) + 0.35
            detections = dataclasses.replace(detections, masks=shapes)
        pairs.append((ground_truth, detections))
    return build_split(*pairs, classes=("cat", "dog", "unicorn"))
