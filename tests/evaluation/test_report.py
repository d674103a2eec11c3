import dataclasses
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from ctx_tf.evaluation.metrics import compute_metrics
from ctx_tf.evaluation.report.writer import write_report
from ctx_tf.structures.detections import ContextTrace
from ctx_tf.utils.errors import UserError
from tests.evaluation.splits import build_detections, build_random_split, build_record, build_split

NAMES = ('<b>cat</b> & "dog"', "熊猫 $x_{1$", "{{ 7 * 7 }}")
BOX = [10, 10, 60, 60]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def list_attribute(self, attribute):
        return [attrs[attribute] for _, attrs in self.tags if attribute in attrs]


def render_page(directory, split, **changes):
    arguments = {
        "title": "<i>run</i>",
        "split": split,
        "metrics": compute_metrics(split),
        "load_images": lambda indices: {i: Image.new("RGB", (200, 200)) for i in indices},
        "curves": {},
        "traces": {},
    }
    write_report(directory / "report.html", **arguments | changes)
    return Page(directory / "report.html")


def test_write_report_is_self_contained_and_escapes_names(tmp_path):
    split = build_random_split(3, 20, masks=True)
    ground_truth = [dataclasses.replace(r, file_name='"><u>.jpg') for r in split.ground_truth]
    split = dataclasses.replace(split, classes=NAMES, ground_truth=ground_truth)
    boxes = np.float32([BOX, BOX])
    trace = ContextTrace(
        build_detections(), split.detections[0], boxes[0], boxes, np.float32([0.25, 0.75])
    )
    curves = {"$a_{_loss": [(1, 2.0), (2, np.nan)], "AP": [(2, 0.1)], "learning_rate": []}

    page = render_page(tmp_path, split, curves=curves, traces={0: trace})

    assert {*NAMES[:2], "<i>run</i>", '"><u>.jpg', "$a_{_loss", "75%"} <= set(page.texts)
    assert f"{100 * compute_metrics(split)['mask']['AP']:.1f}" in page.texts
    assert not {"u", "script", "link"} & {tag for tag, _ in page.tags}
    assert {source[:11] for source in page.list_attribute("src")} == {"data:image/"}
    assert page.list_attribute("href") == [f"#{section}" for section in page.list_attribute("id")]
    assert {"context", "training", "precision", "proposals"} <= set(page.list_attribute("id"))


@pytest.mark.parametrize(
    ("objects", "detections", "message"),
    [
        ([], [], "has no objects"),
        ([], [BOX], "has no objects"),
        ([BOX], [], "No detection is a true positive"),
        ([BOX], [BOX], "None at IoU 0.5"),
    ],
)
def test_write_report_describes_empty_and_perfect_splits(tmp_path, objects, detections, message):
    page = render_page(tmp_path, build_split((build_record(objects), build_detections(detections))))
    assert message in " ".join(page.texts)
    assert not {"context", "training"} & set(page.list_attribute("id"))


def test_write_report_lists_all_classes_and_merges_rare_ones_in_matrix(tmp_path):
    pairs = [
        (build_record([BOX], [k], image_id=k), build_detections([BOX], labels=[1]))
        for k in range(1, 1001)
    ]
    page = render_page(tmp_path, build_split(*pairs, classes=[f"c{k}" for k in range(1, 1001)]))
    assert {"980 other classes", "c1000"} <= set(page.texts)
    assert page.list_attribute("scope").count("row") == 22


def test_write_report_shows_provenance_as_text(tmp_path):
    split = build_split((build_record([BOX]), build_detections()))
    data = {"path": "<u>data", "split": "all", "digest": "abc123"}
    metrics = compute_metrics(split) | {
        "data": data | {"excluded_training_images": 1200, "included_training_images": 3},
        "settings": {"task.model.input_size": [64, 96]},
        "detection_limit": {"images_over_limit": 2, "max_objects": 195, "params_override": "a=195"},
    }
    page = render_page(tmp_path, split, metrics=metrics)
    assert {*data.values(), "[64, 96]", "--params_override=a=195"} <= set(page.texts)
    text = " ".join(page.texts)
    assert "trained on 3 of these" in text and "trained on them: 1,200" in text


def test_write_report_keeps_earlier_file_if_writing_fails(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("earlier")
    # The file size limit stops the write partway, as a full disk does.
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    split = build_split((build_record([BOX]), build_detections()))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises((OSError, UserError), match="File too large"):
            render_page(tmp_path, split)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
