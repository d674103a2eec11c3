import json

from pycocotools import mask as coco_mask

from ctx_tf.evaluation.coco_results import write_coco_results
from tests.evaluation.splits import build_detections, build_record, build_split


def test_write_coco_results_uses_source_ids_and_xywh(tmp_path):
    split = build_split(
        (build_record(image_id=3), build_detections(masks=True)),
        (
            build_record(image_id="a/7", size=(50, 80)),
            build_detections([[10, 20, 40, 25]], [0.5], [2], masks=True),
        ),
    )
    write_coco_results(tmp_path / "results.json", split, (17, 90))
    (entry,) = json.loads((tmp_path / "results.json").read_text())
    rle = entry.pop("segmentation")
    assert entry == {
        "image_id": "a/7",
        "category_name": "dog",
        "category_id": 90,
        "bbox": [20, 10, 5, 30],
        "score": 0.5,
    }
    assert (rle["size"], coco_mask.toBbox(rle).tolist()) == ([50, 80], [20, 10, 5, 30])


def test_write_coco_results_without_detections_is_empty_list(tmp_path):
    write_coco_results(
        tmp_path / "results.json", build_split((build_record(), build_detections())), (1, 2)
    )
    assert json.loads((tmp_path / "results.json").read_text()) == []
