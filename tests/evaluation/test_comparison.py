import json

import pytest

from ctx_tf.evaluation.comparison import ModelResult, compare_results, log_comparison
from ctx_tf.utils.errors import UserError
from tests.evaluation.splits import build_detections, build_random_split, build_record, build_split
from tools.benchmark_scoring import prepare_pycocotools


def build_result(split, image_indices, **settings):
    return ModelResult("model", settings, split.select_images(image_indices), image_indices)


def test_compare_results_equals_pycocotools_on_common_images():
    loose, tight = build_random_split(1, 40, noise=8), build_random_split(1, 40, noise=1)
    results = [
        build_result(loose, range(30), seed=0, size=[64, 64]),
        build_result(tight, range(10, 40), seed=0, size=[96, 96], ema=0.9),
    ]

    comparison = compare_results(results)

    expected = [
        prepare_pycocotools(x.select_images(range(10, 30)), "bbox")() for x in (loose, tight)
    ]
    (gain,) = comparison.gains
    assert gain.gain == pytest.approx(expected[1].stats[0] - expected[0].stats[0])
    assert 0 < gain.low < gain.gain < gain.high
    assert comparison.per_class == {
        name: pytest.approx([x.eval["precision"][:, :, index, 0, -1].mean() for x in expected])
        for index, name in enumerate(["cat", "dog"])
    }
    assert comparison.settings == {"size": [[64, 64], [96, 96]], "ema": [None, 0.9]}
    document = json.loads(json.dumps(comparison.to_json(), allow_nan=False))
    assert document["gains"] == [{"gain": gain.gain, "low": gain.low, "high": gain.high}]
    assert [metrics["pictures"] for metrics in document["metrics"]] == [20, 20]


def test_compare_results_rejects_disjoint_images():
    split = build_random_split(0)
    with pytest.raises(UserError, match="held out from all of model, model"):
        compare_results([build_result(split, [0]), build_result(split, [1])])


def test_log_comparison_shows_settings_classes_and_conclusions(capsys):
    box = [[0, 0, 50, 50]]
    splits = [
        build_split(
            *((build_record(box, image_id=i), build_detections(box * detects)) for i in range(5)),
            classes=["[b]cat"],
        )
        for detects in (True, False, True)
    ]
    results = [build_result(x, range(5), key=key) for x, key in zip(splits, (1, 2, 1), strict=True)]
    log_comparison(compare_results(results), str)
    text = capsys.readouterr().out
    rows = [line.split() for line in text.splitlines()]
    assert ["key", "1", "2", "1"] in rows
    assert ["[b]cat", "5", "100.0", "0.0", "100.0", "-100.0", "+0.0"] in rows
    assert "from -100.0 to -100.0; #1 is better" in text
    assert "#3 - #1: +0.0 box AP on 5 images" in text and "not significant" in text
