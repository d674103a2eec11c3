from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.evaluation.error_analysis import BACKGROUND_LABEL, ErrorType, analyze_errors
from ctx_tf.evaluation.matching import classify_matches, match_split
from tests.evaluation.splits import build_detections, build_random_split, build_record, build_split


def test_analyze_errors_distinguishes_each_error_type():
    cat, dog, missed, difficult = ([0, x, 40, x + 40] for x in (0, 50, 100, 150))
    boxes = [cat, cat, dog, [0, 0, 15, 40], [100, 100, 140, 140], difficult, missed]
    split = build_split(
        (build_record(image_id=2), build_detections()),
        (
            build_record([cat, dog, missed, difficult], [1, 2, 1, 1], difficult=[3]),
            build_detections(boxes, [0.9, 0.8, 0.7, 0.6, 0.5, 0.5, 0.4]),
        ),
    )
    analysis = analyze_errors(split, classify_matches(match_split(split)), 0.5)
    assert [
        (x.type, x.image_index, x.detection_index, x.object_index) for x in analysis.errors
    ] == [
        (ErrorType.DUPLICATE, 1, 1, 0),
        (ErrorType.CLASSIFICATION, 1, 2, 1),
        (ErrorType.LOCALIZATION, 1, 3, 0),
        (ErrorType.BACKGROUND, 1, 4, None),
        (ErrorType.MISSED, 1, None, 2),
    ]
    assert analysis.confusion == {
        (1, 1): 1,
        (2, 1): 1,
        (BACKGROUND_LABEL, 1): 3,
        (1, BACKGROUND_LABEL): 1,
    }


@given(st.integers(0, 10_000), st.floats(0, 1))
def test_analyze_errors_counts_each_object_and_detection_once(seed, threshold):
    split = build_random_split(seed)
    classified = classify_matches(match_split(split))
    confusion = analyze_errors(split, classified, threshold).confusion
    kept = classified.matches["label"][classified.matches["score"] >= threshold]
    for label, objects in enumerate(split.count_objects(), 1):
        assert sum(n for (true, _), n in confusion.items() if true == label) == objects
        assert (
            sum(n for (_, predicted), n in confusion.items() if predicted == label)
            == (kept == label).sum()
        )
