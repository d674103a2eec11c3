"""Times context fusion against naive implementations of the same equations, interleaved.

    python tools/benchmark_fusion.py [--regions 2000 6000] [--width 64] [--objects 8] [--backward]

The regions imitate an RPN's top proposals before NMS: pyramid anchors, scored by their overlap
with random objects and moved towards them. All are of one class, so no pair is skipped by label.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import ctx_tf  # noqa: F401  It chooses the CPU kernels, which must precede TensorFlow.

# isort: split
import numpy as np
import tensorflow as tf

from ctx_tf.layers.context_refinement import ContextFusion
from ctx_tf.ops.boxes import pairwise_iou

TAU = 0.5
IMAGE_SIZE = 640

type Fusion = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]


def generate_anchors() -> np.ndarray:
    anchors = []
    for stride, aspect in itertools.product((4, 8, 16, 32, 64), (0.5, 1, 2)):
        steps = np.arange(stride / 2, IMAGE_SIZE, stride)
        centers = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
        half = 4 * stride * np.sqrt([aspect, 1 / aspect])
        anchors.append(np.hstack([centers - half, centers + half]))
    return np.concatenate(anchors).astype(np.float32)


def generate_proposals(count: int, objects: int, width: int, seed: int) -> list[tf.Tensor]:
    """Features [1, count, width], boxes [1, count, 4] and scores [1, count, 1]."""
    random = np.random.default_rng(seed)
    sizes = np.exp(random.uniform(3.2, 5.8, (objects, 1)) + random.normal(0, 0.25, (objects, 2)))
    corners = random.uniform(size=(objects, 2)) * (IMAGE_SIZE - sizes)
    ground_truth = np.hstack([corners, corners + sizes]).astype(np.float32)
    anchors = generate_anchors()
    overlaps = pairwise_iou(anchors, ground_truth).numpy()
    overlap = overlaps.max(1, keepdims=True)
    scores = 1 / (1 + np.exp(7 - 14 * overlap + random.normal(size=overlap.shape)))
    attraction = np.clip(2 * overlap - 0.2, 0, 0.9)
    boxes = anchors + attraction * (ground_truth[overlaps.argmax(1)] - anchors)
    boxes += random.normal(0, 0.06, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    best = np.argsort(-scores[:, 0])[:count]
    parts = random.normal(size=(count, width)), boxes[best].clip(0, IMAGE_SIZE), scores[best]
    return [tf.constant(part[None], tf.float32) for part in parts]


def build_fused_vector(means: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """Turns the means of features, box and score into the fused vector."""
    features, mean_boxes, scores = tf.split(means, [-1, 4, 1], -1)
    size = tf.tile(boxes[..., 2:] - boxes[..., :2], [1, 1, 2])
    return tf.concat([features, (mean_boxes - boxes) / size, scores], -1)


def fuse_dense(features: tf.Tensor, boxes: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """One M x M matrix of weights, and one product with it."""
    iou = pairwise_iou(boxes, boxes)
    weights = iou * tf.cast(iou > TAU, tf.float32) * tf.linalg.matrix_transpose(scores)
    sums = weights @ tf.concat([features, boxes, scores], -1)
    return build_fused_vector(sums / tf.reduce_sum(weights, -1, keepdims=True), boxes)


def fuse_pairwise(features: tf.Tensor, boxes: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """The layer's own search, then a gathered row for every pair."""
    indices, weights = ContextFusion(TAU).neighbourhoods(boxes, scores)
    rows = tf.gather(tf.concat([features, boxes, scores], -1)[0], indices.flat_values)
    means = tf.math.segment_sum(rows * weights.flat_values[:, None], indices.values.value_rowids())
    return build_fused_vector(means[None], boxes)


def wrap_with_gradient(fuse: Fusion) -> Fusion:
    def compute_gradient(features: tf.Tensor, boxes: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        loss = tf.nn.l2_loss(fuse(features, boxes, scores))
        return tf.convert_to_tensor(tf.gradients(loss, features)[0])

    return compute_gradient


def measure_median_times(
    implementations: dict[str, Fusion], images: list[list[tf.Tensor]], rounds: int
) -> dict[str, float]:
    """Milliseconds per image for each implementation, after checking that they agree."""
    for implementation in implementations.values():
        # Rounding can move a rare pair across tau, so compare the mean.
        error = np.abs(implementation(*images[0]) - implementations["dense"](*images[0])).mean()
        np.testing.assert_array_less(error, 1e-4)
    times: dict[str, list[float]] = {name: [] for name in implementations}
    for _, (name, implementation) in itertools.product(range(rounds), implementations.items()):
        start = time.perf_counter()
        for image in images:
            np.asarray(implementation(*image))
        times[name].append((time.perf_counter() - start) * 1000 / len(images))
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--regions", type=int, nargs="+", default=[2000, 6000])
    parser.add_argument("--width", type=int, default=64, help="channels of a region's feature")
    parser.add_argument("--objects", type=int, default=8, help="objects in an image")
    parser.add_argument("--backward", action="store_true", help="time the gradient too")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    wrap = wrap_with_gradient if options.backward else lambda fuse: fuse
    first_time = None
    for count in options.regions:
        images = [
            generate_proposals(count, options.objects, options.width, seed) for seed in range(4)
        ]
        implementations = {
            "ctx-tf": tf.function(wrap(ContextFusion(TAU).call)),
            "dense": tf.function(wrap(fuse_dense)),
            "dense, XLA": tf.function(wrap(fuse_dense), jit_compile=True),
            "pair by pair": tf.function(wrap(fuse_pairwise)),
        }
        times = measure_median_times(implementations, images, options.rounds)
        layer_time = times["ctx-tf"]
        first_time = first_time or layer_time
        pairs = [tf.math.count_nonzero(pairwise_iou(b, b) > TAU) for _, b, _ in images]
        print(
            f"{count} regions, {np.mean(pairs) / count:.0f} neighbors each: "
            f"{layer_time / first_time:.1f}x the time of {options.regions[0]} regions"
        )
        for name, milliseconds in times.items():
            print(f"  {name:<14}{milliseconds:8.2f} ms{milliseconds / layer_time:7.1f}x")


if __name__ == "__main__":
    main()
