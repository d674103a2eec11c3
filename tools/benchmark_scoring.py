"""Times evaluation against pycocotools on a generated split the size of COCO's val2017.

    python tools/benchmark_scoring.py [--masks] [--classes 1000]

Both sides start from data in memory, and each runs in a process of its own. With --masks, the
time of ctx-tf includes pasting and encoding the masks, while pycocotools receives them encoded.
Exits with 1 if a metric differs by more than 1e-6.
"""

import argparse
import concurrent.futures
import contextlib
import io
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ctx_tf.data.records import Record
from ctx_tf.evaluation import coco
from ctx_tf.evaluation.coco_results import build_result_entries
from ctx_tf.evaluation.metrics import compute_box_ap, compute_metrics
from ctx_tf.evaluation.scored_split import ScoredSplit
from ctx_tf.structures.boxes import to_xywh
from ctx_tf.structures.detections import Detections
from ctx_tf.structures.masks import masks_to_rles

HEIGHT, WIDTH = 480, 640
COCO_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR", "ARs", "ARm", "ARl")


def generate_split(
    image_count: int, class_count: int, *, masks: bool, seed: int = 0
) -> ScoredSplit:
    """About 7 objects and 100 detections per image, with every type of error."""
    rng = np.random.default_rng(seed)
    radius = np.hypot(*np.mgrid[-1:1:28j, -1:1:28j])
    disc = (1.5 - radius).clip(0, 1).astype(np.float32)

    def sample_boxes(count: int) -> np.ndarray:
        sizes = np.exp(rng.uniform(2, 5.7, (count, 1)) + rng.uniform(-0.4, 0.4, (count, 2)))
        corners = rng.random((count, 2)) * ([HEIGHT, WIDTH] - sizes)
        return np.hstack([corners, corners + sizes]).astype(np.float32)

    def build_detections(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Detections:
        discs = np.broadcast_to(disc, (len(boxes), 28, 28)) if masks else None
        return Detections(boxes.astype(np.float32), scores.astype(np.float32), labels, discs)

    ground_truth, detections, proposals = [], [], []
    for index in range(image_count):
        count = rng.geometric(1 / 7.3)
        labels = rng.choice(rng.integers(1, class_count + 1, 4), count)
        objects = build_detections(sample_boxes(count), np.ones(count), labels)
        sizes = to_xywh(objects.boxes)[:, [3, 2, 3, 2]]
        ground_truth.append(
            Record(
                source_id=index + 1,
                image_id=index + 1,
                file_name=f"{index}.jpg",
                height=HEIGHT,
                width=WIDTH,
                encoded=b"",
                boxes=objects.boxes,
                labels=labels,
                areas=sizes[:, 0] * sizes[:, 1] * 0.75,
                crowd=rng.random(count) < 0.02,
                difficult=np.zeros(count, bool),
                masks=[*masks_to_rles(objects, HEIGHT, WIDTH)] if masks else [None] * count,
            )
        )
        source, error = rng.integers(count, size=60), np.sort(rng.uniform(0, 0.45, 60))
        jittered = objects.boxes[source] + sizes[source] * error[:, None] * rng.uniform(
            -1, 1, (60, 4)
        )
        predicted_labels = rng.integers(1, class_count + 1, 100)
        predicted_labels[:60] = np.where(
            rng.random(60) < 0.6, labels[source], predicted_labels[:60]
        )
        scores = np.sort(rng.random(100) ** 6)[::-1]
        detections.append(
            build_detections(np.vstack([jittered, sample_boxes(40)]), scores, predicted_labels)
        )
        proposals.append(np.vstack([detections[-1].boxes, sample_boxes(200)]))
    return ScoredSplit(
        ground_truth, detections, proposals, [f"class {k}" for k in range(class_count)], 100
    )


def prepare_pycocotools(split: ScoredSplit, iou_type: str) -> Callable[[], COCOeval]:
    """Prepares pycocotools' inputs and returns the call that evaluates them."""
    ids = range(1, len(split.classes) + 1)
    unused = "bbox" if iou_type == "segm" else "segmentation"
    objects: list[dict[str, Any]] = []
    results = []
    for record, detections in zip(split.ground_truth, split.detections, strict=True):
        for index, (top, left, bottom, right) in enumerate(record.boxes.tolist()):
            objects.append(
                {
                    "id": len(objects) + 1,
                    "image_id": record.image_id,
                    "category_id": int(record.labels[index]),
                    "bbox": [left, top, right - left, bottom - top],
                    "area": float(record.areas[index]),
                    "iscrowd": int(record.crowd[index] or record.difficult[index]),
                    "segmentation": record.masks[index],
                }
            )
        for entry in build_result_entries(
            detections, record.height, record.width, split.classes, ids
        ):
            entry.pop(unused, None)
            results.append({"image_id": record.image_id, **entry})
    images = [{"id": r.image_id, "height": r.height, "width": r.width} for r in split.ground_truth]

    def run_evaluation() -> COCOeval:
        with contextlib.redirect_stdout(io.StringIO()):
            ground_truth = COCO()
            ground_truth.dataset = {
                "info": {},
                "images": images,
                "annotations": objects,
                "categories": [{"id": label} for label in ids],
            }
            ground_truth.createIndex()
            evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), iou_type)
            evaluation.params.maxDets = [1, 10, max(split.max_detections, 100)]
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return evaluation

    return run_evaluation


def measure_evaluator(
    name: str, options: argparse.Namespace
) -> tuple[dict[str, Any], float, float, float]:
    """Returns the metrics, the wall and CPU seconds, and this process's peak memory in MB."""
    split = generate_split(options.images, options.classes, masks=options.masks)
    if name == "pycocotools":
        run_baseline = prepare_pycocotools(split, "segm" if options.masks else "bbox")
    runs: dict[str, Callable[[], Any]] = {
        "pycocotools": lambda: dict(zip(COCO_METRICS, run_baseline().stats, strict=True)),
        "COCO metrics": lambda: (
            coco.compute_mask_metrics if options.masks else coco.compute_box_metrics
        )(split),
        "all metrics": lambda: compute_metrics(split),
        "box AP": lambda: compute_box_ap(split),
    }
    wall, cpu = time.perf_counter(), time.process_time()
    metrics = runs[name]()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        metrics.get("mask", metrics),
        wall,
        cpu,
        peak / (2**20 if sys.platform == "darwin" else 2**10),
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", "--pictures", type=int, default=5000)
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument("--masks", action="store_true")
    options = parser.parse_args()

    rows = {}
    for name in ["pycocotools", "COCO metrics", "all metrics"] + (
        [] if options.masks else ["box AP"]
    ):
        with concurrent.futures.ProcessPoolExecutor(1) as process:
            rows[name] = process.submit(measure_evaluator, name, options).result()
    expected, baseline_wall, baseline_cpu, _ = rows["pycocotools"]
    print(
        f"{'':16}{'wall s':>8}{'ratio':>8}{'CPU s':>8}{'ratio':>8}{'peak MB':>9}{'difference':>12}"
    )
    max_difference = 0.0
    for name, (metrics, wall, cpu, peak) in rows.items():
        difference = max(
            abs(metrics[key] - expected[key])
            for key in COCO_METRICS
            if metrics.get(key) is not None
        )
        max_difference = max(max_difference, difference)
        print(
            f"{name:16}{wall:8.2f}{baseline_wall / wall:8.1f}{cpu:8.2f}{baseline_cpu / cpu:8.1f}"
            f"{peak:9.0f}{difference:12.1e}"
        )
    return int(max_difference > 1e-6)


if __name__ == "__main__":
    sys.exit(main())
