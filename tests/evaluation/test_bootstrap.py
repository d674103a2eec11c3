import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.evaluation.bootstrap import Gain, WeightedAP, ap_gain
from ctx_tf.evaluation.metrics import compute_box_ap
from tests.evaluation.splits import build_detections, build_random_split, build_record, build_split
from tools.benchmark_scoring import prepare_pycocotools


@given(st.integers(0, 10_000), st.lists(st.integers(0, 3), min_size=8, max_size=8))
def test_weighted_ap_equals_pycocotools_on_repeated_images(seed, image_weights):
    split = build_random_split(seed, ties=False)
    image_weights[split.argsort_images().index(0)] += (
        1  # that image has objects, which pycocotools needs
    )
    pairs = [
        (dataclasses.replace(split.ground_truth[index], image_id=n), split.detections[index])
        for n, index in enumerate(np.repeat(split.argsort_images(), image_weights))
    ]
    expected = prepare_pycocotools(build_split(*pairs, classes=split.classes), "bbox")().stats[0]
    assert WeightedAP(split)(np.array(image_weights)) == pytest.approx(expected, abs=1e-12)


def test_ap_gain_interval_excludes_zero_for_clear_gain():
    loose, tight = build_random_split(1, 60, noise=8), build_random_split(1, 60, noise=1)
    result = ap_gain(loose, tight, resamples=50)
    assert result.gain == pytest.approx(
        compute_box_ap(tight)["AP"] - compute_box_ap(loose)["AP"], abs=1e-12
    )
    assert 0 < result.low < result.gain < result.high


def test_ap_gain_interval_is_binomial_when_ap_equals_recall():
    box = [[0, 0, 50, 50]]
    no_detections, half = (
        build_split(
            *(
                (build_record(box, image_id=i), build_detections(box * (i < true_positives)))
                for i in range(100)
            )
        )
        for true_positives in (0, 50)
    )
    result = ap_gain(no_detections, half, resamples=1000)
    assert [result.low, result.high] == pytest.approx([0.4, 0.6], abs=0.016)


def test_ap_gain_pairs_images_in_any_order():
    split = build_random_split(2)
    pairs = list(zip(split.ground_truth, split.detections, strict=True))
    assert ap_gain(split, build_split(*pairs[::-1], classes=split.classes), resamples=20) == Gain(
        0, 0, 0
    )


def test_ap_gain_rejects_different_images():
    with pytest.raises(ValueError, match="same images"):
        ap_gain(build_random_split(0, 5), build_random_split(0, 6))
