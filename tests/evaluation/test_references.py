"""Metrics of published detections against their published values."""

import dataclasses
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hotcoco import mask as coco_mask
from pycocotools.coco import COCO

from ctx_tf.evaluation.matching import classify_matches, match_split
from ctx_tf.evaluation.metrics import compute_metrics
from ctx_tf.evaluation.voc import compute_voc_ap
from tests.evaluation.splits import build_detections, build_record, build_split
from tools.benchmark_scoring import COCO_METRICS


def convert_boxes(entries):
    return [[y, x, y + h, x + w] for x, y, w, h in (entry["bbox"] for entry in entries)]


def convert_results(entries, labels):
    scores = [entry["score"] for entry in entries]
    if not entries or "bbox" in entries[0]:
        return build_detections(convert_boxes(entries), scores, labels, masks=not entries)
    # A square mask with one cell per pixel reproduces the published mask exactly.
    pixels = coco_mask.decode([entry["segmentation"] for entry in entries]).transpose(2, 0, 1)
    side = max(pixels.shape[1:])
    masks = np.pad(pixels, [(0, 0), (0, side - pixels.shape[1]), (0, side - pixels.shape[2])])
    return dataclasses.replace(
        build_detections([[0, 0, side, side]] * len(entries), scores, labels), masks=masks
    )


@pytest.mark.parametrize(("iou_type", "ap"), [("bbox", 0.5045806987), ("segm", 0.3195452759)])
def test_coco_metrics_equal_published_values(shared_data, iou_type, ap):
    directory = shared_data / "scoring" / "coco"
    source = COCO(directory / "instances_val2014_100.json")
    results = json.loads(
        (directory / f"instances_val2014_fake{iou_type}100_results.json").read_text()
    )
    label = {category: i for i, category in enumerate(source.cats, 1)}
    pairs = []
    for image_id, image in source.imgs.items():
        objects = source.imgToAnns[image_id]
        ground_truth = dataclasses.replace(
            build_record(
                convert_boxes(objects),
                [label[entry["category_id"]] for entry in objects],
                crowd=np.flatnonzero([entry["iscrowd"] for entry in objects]),
                image_id=image_id,
                size=(image["height"], image["width"]),
            ),
            areas=np.float32([entry["area"] for entry in objects]),
            masks=[source.annToRLE(entry) for entry in objects],
        )
        entries = [entry for entry in results if entry["image_id"] == image_id]
        entries.sort(key=lambda entry: -entry["score"])
        pairs.append(
            (ground_truth, convert_results(entries, [label[e["category_id"]] for e in entries]))
        )

    metrics = compute_metrics(
        build_split(*pairs, classes=[entry["name"] for entry in source.cats.values()])
    )

    summary = metrics["mask"] if iou_type == "segm" else metrics
    text = (directory / "val2014_fake_eval_res.txt").read_text().split(f"type={iou_type}")[1]
    assert summary["AP"] == pytest.approx(ap, abs=1e-9)
    assert [f"{summary[name]:.3f}" for name in COCO_METRICS] == re.findall(r"\] = (\S+)", text)[:12]


def test_voc_ap_equals_published_values(shared_data):

    def convert_inclusive_box(xmin, ymin, xmax, ymax):
        return [float(ymin) - 1, float(xmin) - 1, float(ymax), float(xmax)]

    directory = shared_data / "scoring" / "voc"
    pairs = []
    for path in sorted((directory / "gts_vocpascal_format").iterdir()):
        boxes = [
            convert_inclusive_box(
                *(box.findtext(side) for side in ("xmin", "ymin", "xmax", "ymax"))
            )
            for box in ElementTree.parse(path).findall("object/bndbox")
        ]
        text = (directory / "dets_classname_abs_xyx2y2" / f"{path.stem}.txt").read_text()
        rows = [line.split() for line in text.splitlines()]
        detections = build_detections(
            [convert_inclusive_box(*row[2:]) for row in rows], [row[1] for row in rows]
        )
        pairs.append((build_record(boxes, image_id=path.stem), detections))
    split = build_split(*pairs)

    loose = compute_metrics(split)["voc"]["0.5"]
    strict = compute_voc_ap(
        classify_matches(match_split(split), 0.75), split.classes, split.count_objects()
    )

    summary = [ap[form] for ap in (loose, strict) for form in ("11_point", "all_point")]
    assert summary == pytest.approx([0.8864, 0.8958, 0.4924, 0.5097], abs=5e-5)
