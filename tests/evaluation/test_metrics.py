import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.evaluation.metrics import compute_box_ap, compute_metrics
from ctx_tf.utils.errors import UserError
from tests.evaluation.splits import build_detections, build_random_split, build_record, build_split
from tools.benchmark_scoring import COCO_METRICS, prepare_pycocotools

seeds = st.integers(0, 10_000)
A, B, C = [0, 0, 40, 40], [100, 100, 150, 150], [0, 120, 40, 160]


@given(seeds, st.sampled_from(["bbox", "segm"]))
def test_compute_metrics_equals_pycocotools(seed, variant):
    split = build_random_split(seed, masks=variant == "segm")
    expected = prepare_pycocotools(split, variant)()
    summary = compute_metrics(split)["mask"] if variant == "segm" else compute_metrics(split)
    values = [-1 if summary[name] is None else summary[name] for name in COCO_METRICS]
    assert values == pytest.approx(expected.stats, abs=1e-12)
    for k, row in enumerate(summary["per_class"].values()):
        ap = expected.eval["precision"][:, :, k, 0, -1].mean()
        assert row["AP"] == (pytest.approx(ap) if row["objects"] else None)


def test_compute_box_ap_equals_compute_metrics():
    split = build_random_split(0)
    assert list(compute_box_ap(split).items()) == list(compute_metrics(split).items())[:3]
    assert compute_box_ap(split)["AP"] == pytest.approx(
        prepare_pycocotools(split, "bbox")().stats[0], abs=1e-12
    )


def test_mask_ap_equals_pycocotools_over_several_batches():
    split = build_random_split(0, 150, masks=True)
    expected = prepare_pycocotools(split, "segm")().stats[0]
    assert compute_metrics(split)["mask"]["AP"] == pytest.approx(expected, abs=1e-12)


def test_compute_metrics_uses_detection_limit_above_100():
    boxes = [[y, x, y + 10, x + 10] for y in range(0, 150, 10) for x in range(0, 100, 10)]
    pair = build_record(boxes, masked=range(150)), build_detections(boxes, masks=True)
    split = build_split(pair, max_detections=150)
    metrics = compute_metrics(split)
    assert metrics["max_detections"] == 150
    assert [
        metrics["AP"],
        metrics["AR"],
        metrics["mask"]["AP"],
        compute_box_ap(split)["AP"],
    ] == pytest.approx([1] * 4)
    assert metrics["AR10"] == pytest.approx(10 / 150)


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize(
    ("objects", "detections"), [([], []), ([A], []), ([], [A]), ([A], [[5, 5, 5, 5]])]
)
def test_compute_metrics_without_matches_is_zero_and_strict_json(objects, detections, masks):
    split = build_split(
        (build_record(objects, masked=[0]), build_detections(detections, masks=masks))
    )
    metrics = compute_metrics(split)
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    assert compute_box_ap(split) == {"AP": 0, "AP50": 0, "AP75": 0}
    assert (metrics["AP"], metrics["best_f1"], metrics["per_class"]["dog"]["AP"]) == (0, None, None)
    assert ("mask" in metrics) == (masks and bool(objects))


def test_compute_metrics_of_empty_split_is_zero():
    assert compute_metrics(build_split())["AP"] == 0


def test_mask_metrics_ignore_objects_without_masks():
    larger_than_b = [92, 92, 158, 158]
    part_of_b = [110, 110, 120, 120]
    metrics = compute_metrics(
        build_split(
            (
                build_record([A, B], masked=[0]),
                build_detections([larger_than_b, part_of_b, A], masks=True),
            ),
            (build_record([A], image_id=2), build_detections([C, A], masks=True)),
        )
    )
    assert [metrics["mask"]["AP"], metrics["mask"]["AR"]] == pytest.approx([1, 1])
    assert metrics["mask"]["per_class"]["cat"]["objects"] == 1


def test_mask_metrics_count_background_detection_despite_objects_without_masks():
    metrics = compute_metrics(
        build_split((build_record([A, B], masked=[0]), build_detections([C, A], masks=True)))
    )
    assert metrics["mask"]["AP"] == pytest.approx(0.5)


def compute_reference_iou(a, b):
    intersection = np.prod(
        (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0), dtype=float
    )
    return intersection / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - intersection)


def compute_reference_voc_ap(split, label, threshold):
    """The development kit's procedure, one detection at a time."""
    ranked = [
        (value, ground_truth, box)
        for ground_truth, d in zip(split.ground_truth, split.detections, strict=True)
        for box, value in zip(d.boxes[d.labels == label], d.scores[d.labels == label], strict=True)
    ]
    objects = sum(((r.labels == label) & ~r.difficult).sum() for r in split.ground_truth)
    matched, points = set(), []
    for _, ground_truth, box in sorted(ranked, key=lambda entry: -entry[0]):
        ious = [compute_reference_iou(box, other) for other in ground_truth.boxes] * (
            ground_truth.labels == label
        )
        if ious.max(initial=0) >= threshold:
            if ground_truth.difficult[ious.argmax()]:
                continue
            matched.add((ground_truth.image_id, ious.argmax()))
        points.append((len(matched), len(matched) / (len(points) + 1)))

    def get_max_precision(minimum):
        return max(
            (precision for true_positives, precision in points if true_positives >= minimum),
            default=0,
        )

    return {
        "11_point": np.mean([get_max_precision(tenth * objects / 10) for tenth in range(11)]),
        "all_point": np.mean(
            [get_max_precision(true_positives + 1) for true_positives in range(objects)]
        ),
    }


@given(seeds, st.sampled_from([0.5, 0.7, 0.8]))
def test_voc_ap_equals_reference_implementation(seed, iou):
    split = build_random_split(seed, ties=False)
    ground_truth = [dataclasses.replace(r, crowd=r.difficult) for r in split.ground_truth]
    split = dataclasses.replace(split, ground_truth=ground_truth)
    voc = compute_metrics(split)["voc"][str(iou)]
    expected = {
        name: compute_reference_voc_ap(split, split.classes.index(name) + 1, iou)
        for name in voc["per_class"]
    }
    assert voc["per_class"] == {name: pytest.approx(ap) for name, ap in expected.items()}
    assert voc["11_point"] == pytest.approx(np.mean([ap["11_point"] for ap in expected.values()]))


@pytest.mark.parametrize(("variant", "ap"), [("crowd", 1), ("difficult", 0.5)])
def test_voc_ap_ignores_small_box_in_crowd_but_not_in_difficult_object(variant, ap):
    split = build_split(
        (build_record([A, B], **{variant: [1]}), build_detections([[110, 110, 120, 120], A]))
    )
    assert compute_metrics(split)["voc"]["0.5"]["all_point"] == ap


def test_best_f1_never_separates_equal_scores():
    detections = build_detections([A, B, C, C, C, C], [0.9, 0.5, 0.5, 0.5, 0.5, 0.1])
    assert compute_metrics(build_split((build_record([A, B]), detections)))[
        "best_f1"
    ] == pytest.approx({"threshold": 0.7, "precision": 1, "recall": 0.5, "f1": 2 / 3})


def test_proposal_recall_by_count_and_iou():
    seven_tenths_of_b = [100, 100, 135, 150]
    proposals = [A] * 10 + [seven_tenths_of_b] * 15
    pairs = (
        (build_record([A, B, C], [1, 2, 1], difficult=[2]), build_detections(proposals)),
        (build_record(), build_detections()),
    )
    recall = compute_metrics(build_split(*pairs))["proposal_recall"]
    assert list(recall) == ["10", "20", "25"]
    assert set(recall["10"].values()) == {0.5}
    assert [recall["20"][iou] for iou in ("0.5", "0.7", "0.75", "0.95")] == [1, 1, 0.5, 0.5]


@pytest.mark.parametrize(
    "detections", [build_detections([A], [np.nan]), build_detections([[0, 0, np.inf, 5]])]
)
def test_scored_split_rejects_non_finite_detections(detections):
    with pytest.raises(UserError, match=r"1\.jpg.*not finite"):
        build_split((build_record([A]), detections))


def test_evaluation_does_not_import_tensorflow():
    code = "import sys, ctx_tf.evaluation.report.writer; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
