"""Random regions, and the paper's equations as plain loops in float64."""

import numpy as np


def generate_regions(seed, batch, count, channels=3, classes=2, objects=3):
    """Features, boxes, class scores and validity, with the boxes clustered around a few objects."""
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 400, (objects, 2))
    sizes = random.uniform(20, 200, (objects, 2))
    object_indices = random.integers(objects, size=(batch, count))
    noise = random.normal(0, 0.12, (batch, count, 4)) * np.tile(sizes[object_indices], 2)
    boxes = np.hstack([corners, corners + sizes])[object_indices] + noise
    features = random.normal(size=(batch, count, channels))
    scores = random.uniform(0.01, 1, (batch, count, classes))
    valid = random.uniform(size=(batch, count)) < 0.85
    return *(x.astype(np.float32) for x in (features, boxes, scores)), valid


def iou(box, others):
    """IoU of one box [4] with others [N, 4]."""
    box, others = np.float64(box), np.float64(others)
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    intersection = sides.clip(0).prod(1)
    union = np.prod(box[2:] - box[:2]) + (others[:, 2:] - others[:, :2]).prod(1) - intersection
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=intersection > 0)


def iterate_contexts(boxes, scores, valid, tau=0.5):
    """Yields the image, region, neighbors and their IoUs for each valid region."""
    labels = scores.argmax(-1)
    for b, i in np.argwhere(valid):
        overlaps = iou(boxes[b, i], boxes[b])
        overlaps[i] = 1
        (neighbors,) = np.nonzero((overlaps > tau) & (labels[b] == labels[b, i]) & valid[b])
        yield b, i, neighbors, overlaps[neighbors]


def fuse_context(features, boxes, scores, valid, tau=0.5):
    """The fused vectors [B, M, C + 4 + K] and the statistics [B, M, 7]."""
    fused = np.zeros((*valid.shape, features.shape[-1] + 4 + scores.shape[-1]))
    statistics = np.zeros((*valid.shape, 7))
    best = np.float64(scores.max(-1))
    for b, i, neighbors, overlaps in iterate_contexts(boxes, scores, valid, tau):
        weights = best[b, neighbors] * overlaps
        box = np.float64(boxes[b, i])
        offsets = (boxes[b, neighbors] - box) / np.tile(box[2:] - box[:2], 2)
        vectors = np.hstack([features[b, neighbors], offsets, scores[b, neighbors]])
        fused[b, i] = weights @ vectors / weights.sum()
        variance = weights @ (offsets - weights @ offsets / weights.sum()) ** 2 / weights.sum()
        statistics[b, i] = [
            *10 * np.sqrt(variance),
            np.log(len(neighbors)) / 2,
            np.log1p(weights.sum()) / 2,
            overlaps[best[b, neighbors] > best[b, i]].max(initial=0),
        ]
    return fused, statistics


def randomize_weights(layer, seed=0):
    """Replaces training. New layers are zero, which would hide most errors."""
    random = np.random.default_rng(seed)
    layer.set_weights([random.normal(0, 0.4, weight.shape) for weight in layer.get_weights()])
