"""Evaluates a SavedModel on a Pascal VOC directory with TensorFlow and pycocotools alone.

python tools/score_saved_model.py export/1 path/to/voc val test

It does not import ctx_tf, so it is an independent check of both the export and `eval`.
"""

import argparse
import contextlib
import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import tensorflow as tf
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

BATCH_SIZE = 8

type Objects = list[dict[str, Any]]  # One image's, with COCO's keys and a class `name`.


def read_ground_truth(path: Path) -> Objects:
    objects = []
    for element in ElementTree.parse(path).iter("object"):
        left, top, right, bottom = (
            float(element.findtext(f"bndbox/{side}", ""))
            for side in ("xmin", "ymin", "xmax", "ymax")
        )
        width, height = right - left + 1, bottom - top + 1  # Corners are inclusive, from 1.
        objects.append(
            {
                "name": element.findtext("name"),
                "bbox": [left - 1, top - 1, width, height],
                "area": width * height,
                "iscrowd": int(element.findtext("difficult", "0")),
            }
        )
    return objects


def detect_objects(signature: Any, paths: Sequence[Path]) -> list[Objects]:
    outputs = signature(image_bytes=tf.constant([path.read_bytes() for path in paths]))
    keys = ("num_detections", "detection_boxes", "detection_scores", "detection_class_names")
    return [
        [
            {"name": name.decode(), "bbox": [x0, y0, x1 - x0, y1 - y0], "score": score}
            for (y0, x0, y1, x1), score, name in zip(boxes[:count], scores, names, strict=False)
        ]
        for count, boxes, scores, names in zip(
            *(outputs[key].numpy().tolist() for key in keys), strict=True
        )
    ]


def evaluate_split(signature: Any, root: Path, split: str) -> list[float]:
    """Returns AP, AP50 and AP75."""
    names = (root / "ImageSets" / "Main" / f"{split}.txt").read_text().split()
    paths = [root / "JPEGImages" / f"{name}.jpg" for name in names]
    ground_truth = [read_ground_truth(root / "Annotations" / f"{name}.xml") for name in names]
    batches = itertools.batched(paths, BATCH_SIZE, strict=False)
    detections = [objects for batch in batches for objects in detect_objects(signature, batch)]
    classes = sorted({entry["name"] for objects in ground_truth + detections for entry in objects})

    def create_annotations(images: list[Objects]) -> list[dict[str, Any]]:
        entries = [(index, entry) for index, objects in enumerate(images) for entry in objects]
        return [
            {"id": id, "image_id": image_id, "category_id": classes.index(entry["name"]), **entry}
            for id, (image_id, entry) in enumerate(entries, 1)
        ]

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": index} for index in range(len(names))],
            "categories": [{"id": index} for index in range(len(classes))],
            "annotations": create_annotations(ground_truth),
        }
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(create_annotations(detections)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return list(evaluation.stats[:3])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saved_model")
    parser.add_argument("voc", type=Path)
    parser.add_argument("splits", nargs="+")
    arguments = parser.parse_args()
    model = tf.saved_model.load(arguments.saved_model)
    for split in arguments.splits:
        metrics = evaluate_split(model.signatures["serving_default"], arguments.voc, split)
        print("{}: AP {:.4f}, AP50 {:.4f}, AP75 {:.4f}".format(split, *metrics))


if __name__ == "__main__":
    main()
