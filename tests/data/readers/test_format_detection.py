import base64
import copy
import functools
import json
import math
import operator
import shutil
import tracemalloc

import numpy as np
import pytest

import ctx_tf
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.format_detection import read_labels
from ctx_tf.data.conversion.source import Source
from ctx_tf.utils.errors import UserError
from tests.data.sources import (
    A,
    B,
    C,
    D,
    Scene,
    convert_files,
    create_coco,
    create_expected_objects,
    create_flat_voc,
    create_images,
    create_yolo,
    edit_entry,
    encode_png,
    read_log_entries,
    read_objects_by_image,
    write_files,
)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no annotations in a supported format"),
        ({"l.json": '{"images": [{"id'}, "l.json: not valid JSON"),
        ({"annotations.json": ""}, "annotations.json: not valid JSON"),
        ({"l.json": '{"images":' + "[" * 10**5}, "l.json: nested too deeply"),
        (
            {"l.json": edit_entry(create_coco([A, B]), "images", 1, id=0)},
            "a.jpg and b.jpg share the id 0",
        ),
        (
            {"l.json": edit_entry(create_coco([A]), "annotations", 1, category_id=9)},
            "2: category_id 9",
        ),
        (
            {"l.json": edit_entry(create_coco([A]), "annotations", 0, bbox=[1, 2, "x", 4])},
            "'x' is not a",
        ),
        (
            {"l.json": edit_entry(create_coco([A]), "categories", 1, id=1)},
            "id 1 is both cat and dog",
        ),
        ({"l.json": create_coco([Scene("a", [("cat", 0.1, 0.1, 0.5, 0.5)])])}, "needs pixels"),
        (
            {
                "train.json": create_coco([A]),
                "val.json": create_coco([Scene("b", [("cat", 0.1, 0.1, 0.5, 1)])]),
            },
            "val.json: .*needs pixels",
        ),
        ({"l.json": create_coco([Scene("x/a"), Scene("y/a", B.objects)])}, "x/a.jpg and y/a.jpg"),
        (
            {"l.json": create_coco([A]), "m.json": create_coco([Scene("a")])},
            "m.json: l.json labels the same",
        ),
        (
            {"train.json": create_coco([C]), "val.json": create_coco([A])},
            "train.json: none of its 1 images",
        ),
        (
            {"train.json": create_coco([A]), "val.json": '{"info": {"year'},
            "val.json: not valid JSON",
        ),
        ({"a.json": A.to_labelme(), "b.json": b"\0" * 64}, "b.json: not valid JSON"),
        ({"l.json": json.dumps(create_coco([A])).encode().replace(b'cat"', b'\xe4"')}, "not UTF-8"),
        (
            {"train.json": create_coco([A]), "v.json": "// v2\n" + json.dumps(create_coco([B]))},
            "v.json: not valid",
        ),
        ({"a.xml": A.to_voc(), "b.xml": b"\0" * 4096}, "b.xml: "),
        ({"a.xml": A.to_voc()[:-20]}, "a.xml: "),
        ({"a.xml": A.to_voc().replace("xmax", "x2")}, "object 1: 'bndbox/xmax' is missing"),
        ({"a.xml": A.to_voc(size=(100, 100))}, "stated as 100x100, but is 64x48"),
        ({"x/a.xml": A.to_voc(), "y/a.xml": B.to_voc()}, "both describe a.jpg"),
        ({"a.txt": "0 32 24 10 10"}, "a.txt: line 1: 32 is not a fraction"),
        ({"a.txt": "0 .5 .5 .1 .1\n\n0 .5 .5"}, "a.txt: line 3: 3 values"),
        ({"a.txt": "2 .5 .5 .1 .1", "classes.txt": "cat\ndog"}, "class 2 is not in classes.txt"),
        ({"a.txt": A.to_yolo(), "data.yaml": "names: [cat, dog"}, "data.yaml: "),
        (
            {"a.txt": A.to_yolo(), "data.yaml": "names: [dog, cat]", "classes.txt": "cat\ndog"},
            "classes.txt: data.yaml has these classes in another order",
        ),
        ({"a.txt": A.to_yolo(), "a.png": B.encode_image("PNG")}, "could be a.jpg or a.png"),
        ({"train.record": b"not a record at all"}, "train.record: no "),
    ],
)
def test_convert_dataset_rejects_invalid_or_ambiguous_input(files, message, tmp_path):
    with pytest.raises(UserError, match=message):
        convert_files(tmp_path, {"a.jpg": A, "b.jpg": B} | files)
    assert [path.name for path in tmp_path.iterdir()] == ["raw"]


def test_convert_dataset_reports_all_problems_together(tmp_path):
    files = create_flat_voc([A, B, C, D]) | {"a.xml": "", "b.xml": B.to_voc().replace("12", "nan")}
    with pytest.raises(UserError) as error:
        convert_files(tmp_path, files | {"c.xml": C.to_voc(size=(99, 99))})
    assert [line.split(":")[0] for line in str(error.value).splitlines()[1:]] == [
        f"  {name}.xml" for name in "abc"
    ]


CSV_OF_A = "file,label,xmin,ymin,xmax,ymax\na.jpg,cat,8,4,24,20\na.jpg,dog,30,10,60,40\n"
GROUND_TRUTH = {
    "coco": {"ground_truth.json": create_coco([A, B])},
    "voc": {f"ground_truth/{scene.name}.xml": scene.to_voc() for scene in (A, B)},
    "labelme": {f"ground_truth/{scene.name}.json": scene.to_labelme() for scene in (A, B)},
    "yolo": {f"labels/{s.name}.txt": s.to_yolo() for s in (A, B)} | {"classes.txt": "cat\ndog"},
}


def create_detections(format_name, scenes, directory="model"):
    """Returns the annotation files of `scenes` with a confidence on each object."""
    if format_name in ("coco", "coco results"):
        document = create_coco(scenes)
        for annotation in document["annotations"]:
            annotation["score"] = 0.7
        return {
            f"{directory}/l.json": document if format_name == "coco" else document["annotations"]
        }
    files = {}
    for scene in scenes:
        stem = f"{directory}/{scene.name}"
        if format_name == "voc":
            files[f"{stem}.xml"] = scene.to_voc().replace("</name>", "</name><score>0.7</score>")
        elif format_name == "labelme":
            document = scene.to_labelme()
            files[f"{stem}.json"] = document | {
                "shapes": [shape | {"score": 0.7} for shape in document["shapes"]]
            }
        else:
            text = scene.to_yolo(polygons=format_name == "yolo polygons")
            files[f"{stem}.txt"] = text.replace("\n", " 0.7\n")
            files["classes.txt"] = "cat\ndog"
    return files


@pytest.mark.parametrize("ground_truth_format", GROUND_TRUTH)
@pytest.mark.parametrize(
    "detection_format", ["coco", "coco results", "voc", "labelme", "yolo", "yolo polygons"]
)
def test_read_labels_skips_detections_beside_ground_truth(
    detection_format, ground_truth_format, tmp_path
):
    # The detections cover more images than the ground truth does.
    scenes = [Scene(name, [("dog", 1, 1, 9, 9)]) for name in "abc"]
    files = (
        create_images("images", A, B) | create_images("new", C) | GROUND_TRUTH[ground_truth_format]
    )
    dataset = convert_files(tmp_path, files | create_detections(detection_format, scenes))
    assert read_objects_by_image(dataset) == create_expected_objects(A, B)


@pytest.mark.parametrize("format_name", GROUND_TRUTH)
@pytest.mark.parametrize("has_val_labels", [False, True])
def test_read_labels_accepts_detections_as_only_train_labels(format_name, has_val_labels, tmp_path):
    files = create_images("train", A, B) | create_detections(format_name, [A, B], "train")
    dataset = convert_files(
        tmp_path, files | (create_flat_voc([C], "val/") if has_val_labels else {})
    )
    assert read_objects_by_image(dataset) == create_expected_objects(A, B, *[C] * has_val_labels)
    assert any("scored detections" in cause for cause, _ in read_log_entries(dataset, "repairs"))


@pytest.mark.parametrize("key", ["conf", "Confidence", "confidence_score", "probability"])
@pytest.mark.parametrize("format_name", ["coco", "voc", "labelme"])
def test_read_labels_skips_detections_under_any_score_name(format_name, key, tmp_path):
    files = create_images("images", A, B) | GROUND_TRUTH["yolo"]
    for name, content in create_detections(format_name, [Scene("a"), Scene("b")]).items():
        text = content if isinstance(content, str) else json.dumps(content)
        files[name] = text.replace("score", key)
    assert read_objects_by_image(convert_files(tmp_path, files)) == create_expected_objects(A, B)


def create_prelabels(directory):
    """Returns what `predict --labels=yolo` writes for the image of `A`."""
    files = create_yolo(f"{directory}/labels/images", f"{directory}/labels/labels", Scene("a"))
    return files | {
        f"{directory}/.ctx-tf-predict.json": {"predictions.json": ""},
        f"{directory}/predictions.json": [],
        f"{directory}/labels/.ctx-tf-labels": "",
        f"{directory}/labels/data.yaml": "train: images\nval: images\nnames: [cat, dog]",
    }


def test_read_labels_skips_prelabels_in_output_directory_of_predict(tmp_path):
    dataset = convert_files(tmp_path, create_flat_voc([A, B]) | create_prelabels("new"))
    assert read_objects_by_image(dataset) == create_expected_objects(A, B)
    assert [file for _, file in read_log_entries(dataset, "omissions")] == ["new/labels"]


def test_read_labels_reads_prelabels_that_are_alone_or_moved(tmp_path):
    expected = create_expected_objects(Scene("a"))
    files = create_prelabels("new")
    assert read_objects_by_image(convert_files(tmp_path / "alone", files)) == expected
    files = {name: content for name, content in files.items() if name.startswith("new/labels/")}
    dataset = convert_files(tmp_path / "moved", files | {"README.txt": "Corrected."})
    assert read_objects_by_image(dataset) == expected


@pytest.mark.parametrize("has_val", [False, True])
def test_convert_dataset_adds_moved_prelabels_to_train(has_val, tmp_path):
    files = {name: x for name, x in create_prelabels("new").items() if "/labels/" in name}
    files |= create_flat_voc([B], "train/" * has_val) | create_flat_voc([C], "val/" * has_val)
    dataset = convert_files(tmp_path, files)
    assert read_objects_by_image(dataset) == create_expected_objects(Scene("a"), B, C)
    assert dataset.splits["train"].pictures == 2


def test_convert_dataset_skips_prelabels_in_archive(tmp_path):
    raw = write_files(tmp_path / "raw", create_flat_voc([A, B]) | create_prelabels("new"))
    dataset = ctx_tf.convert(shutil.make_archive(tmp_path / "data", "zip", raw), tmp_path / "out")
    assert read_objects_by_image(dataset) == create_expected_objects(A, B)


def test_read_labels_prefers_classes_to_table_without_classes(tmp_path):
    crops = "file,x,y,w,h\n" + "".join(f"{name}.jpg,0,0,20,20\n" for name in "abc")
    files = create_flat_voc([A, B]) | {"c.jpg": C, "crops.csv": crops}
    assert read_objects_by_image(convert_files(tmp_path, files)) == create_expected_objects(A, B)


def test_read_labels_ignores_table_of_statistics_beside_table_of_boxes(tmp_path):
    files = {"a.jpg": A, "boxes.csv": CSV_OF_A, "train_stats.csv": "file,a,b,c,d\na.jpg,1,2,3,4"}
    assert read_objects_by_image(convert_files(tmp_path, files)) == create_expected_objects(A)


def test_read_labels_does_not_replace_corrupt_ground_truth_with_detections(tmp_path):
    files = create_images("images", A, B) | {
        "ground_truth.json": json.dumps(create_coco([A, B]))[:-9]
    }
    with pytest.raises(UserError, match=r"ground_truth\.json: not valid JSON"):
        convert_files(tmp_path, files | create_detections("yolo", [A, B]))


def test_read_labels_does_not_replace_corrupt_ground_truth_with_stray_label(tmp_path):
    files = create_images(".", A, B, C) | {
        "ground_truth.json": json.dumps(create_coco([A, B, C]))[:-9]
    }
    with pytest.raises(UserError, match=r"ground_truth\.json: not valid JSON"):
        convert_files(tmp_path, files | {"a.xml": A.to_voc()})


def test_read_labels_accepts_partly_scored_labels(tmp_path):
    files = create_yolo("images", "labels", A) | create_detections("yolo", [B], "labels")
    dataset = convert_files(tmp_path, files | create_images("images", B))
    assert read_objects_by_image(dataset) == create_expected_objects(A, B)


@pytest.mark.parametrize(
    "named_files",
    [
        {"l.json": create_coco([A], {"dog": 1, "cat": 2})},
        {"l.json": create_coco([B], {"cat": 1, "dog": 2})},
        {"l.json": create_coco([B], {"cat": 0, "dog": 1})},
        {"xml/a.xml": A.to_voc()},
        {"xml/b.xml": B.to_voc(size=(0, 0)), "xml/c.xml": C.to_voc(size=(0, 0))},
        {"json/a.json": A.to_labelme()},
        {"boxes.csv": CSV_OF_A},
    ],
)
def test_read_labels_takes_class_names_from_other_format(named_files, tmp_path):
    dataset = convert_files(tmp_path, create_yolo("images", "labels", A, B, C) | named_files)
    assert read_objects_by_image(dataset) == create_expected_objects(A, B, C)
    assert dataset.classes == ("cat", "dog")


def test_read_labels_prefers_class_names_to_priority(tmp_path):
    files = create_flat_voc([A, B]) | {"l.json": create_coco([A, B]) | {"categories": []}}
    assert convert_files(tmp_path, files).classes == ("cat", "dog")


def test_read_labels_names_numbers_of_format_without_class_table(tmp_path):
    files = create_flat_voc([A, B]) | {"l.json": create_coco([A])}
    for name in ("a.xml", "b.xml"):
        files[name] = files[name].replace("cat", "0").replace("dog", "1")
    assert read_objects_by_image(convert_files(tmp_path, files)) == create_expected_objects(A, B)


def test_read_labels_rejects_mix_of_names_and_unmatched_numbers(tmp_path):
    with pytest.raises(UserError, match=r"class 1 matches no class.*classes\.txt"):
        convert_files(tmp_path, create_flat_voc([A]) | create_yolo(".", ".", B))


UNRELATED_FILES = {
    "camera.json": '{"images": 4, "note": "Größe"}'.encode("cp1252"),
    "counts.json": '{"images": 2, "annotations": 3, "note": "Größe"}'.encode("cp1252"),
    "summary.json": {"images": ["a.jpg"], "categories": ["cat"], "annotations": [{"cat": 1}]},
    "regions.json": {"shapes": [{"points": [1, 2]}]},
    "train_log.json": '{"epoch": 1, "loss": 0.',
    "train.json": '{"images": 8, "annotations": 1}\n{"images": 8, "annotations": 2}\n',
    "deep.json": "[" * 10**4 + "]" * 10**4,
    "README.txt": "Größe".encode("cp1252"),
    "train.txt": "Epoche 1: Größe 64\n".encode("cp1252"),
    "captions/a.txt": "A cat and a dog.",
    "captions/b.txt": "Ein Hündchen".encode("cp1252"),
    "exif/a.xml": "<xmp>Größe".encode("cp1252"),
    "exif/a.json": '{"lens": "Größe"}'.encode("cp1252"),
    "deploy.yaml": "namespace: [\nspec:\n  names: {{ template }\n".encode("utf-16"),
    "weights.data": bytes(range(256)),
    "labels.cache": b"\x93NUMPY",
}


@pytest.mark.parametrize("format_name", GROUND_TRUTH)
def test_read_labels_ignores_unrelated_files(format_name, tmp_path):
    files = create_images("images", A, B) | GROUND_TRUTH[format_name] | UNRELATED_FILES
    assert read_objects_by_image(convert_files(tmp_path, files)) == create_expected_objects(A, B)


@pytest.mark.parametrize("format_name", GROUND_TRUTH)
def test_read_labels_does_not_load_large_unrelated_files(format_name, tmp_path):
    heads = {
        "server.txt": "GET /images 200\n",
        "train.txt": "loading images/a.jpg\nepoch 1\nloss 0.5\n",
        "events.json": '{"events": [{"id": 1, "images": 3},',
        "val.json": '{"step": 1}\n{"step": 2}\n',
        "dump.xml": "<log><line/>",
        "dump.yaml": "steps:\n",
        "model.data": "weights",
        "table.csv": "time,value\n1,2\n",
    }
    files = create_images("images", A, B) | GROUND_TRUTH[format_name]
    write_files(tmp_path, files | {name: head * 2000 for name, head in heads.items()})
    for name in heads:
        with (tmp_path / name).open("r+b") as file:
            file.truncate(2**27)  # sparse
    source = Source(tmp_path)
    log = ConversionLog(source.root)
    tracemalloc.start()
    try:
        _, labels = read_labels(source, log)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(labels.samples), log.problems) == (2, [])
    assert peak_bytes < 2**25


@pytest.mark.parametrize(
    "row",
    ["Car 0.0 0 -1.5 8 4 24 20 1.6 1.6 3.6", "684,8,273,116,0,4,0,0", "A cat.", "0 8 4 24 20"],
)
def test_read_labels_reports_unknown_format_in_one_line(row, tmp_path):
    files = {f"images/{n}.jpg": b"" for n in range(40)} | {
        f"labels/{n}.txt": row for n in range(40)
    }
    with pytest.raises(UserError) as error:
        convert_files(tmp_path, files)
    message = str(error.value)
    assert "\n" not in message
    assert "labels/0.txt" in message
    if row.startswith("0 "):
        assert "24 is not a fraction" in message
    else:
        assert all(text in message for text in ["40 .txt files", row, "coco", "voc", "--format"])


def read_source(directory, format_name):
    source = Source(directory)
    return read_labels(source, ConversionLog(source.root), format_name)


def test_read_labels_runs_only_selected_format(tmp_path):
    write_files(
        tmp_path, create_flat_voc([A]) | create_images(".", B) | {"l.json": create_coco([A, B])}
    )
    display_name, labels = read_source(tmp_path, "VOC")
    assert (display_name, [sample.image.name for sample in labels.samples]) == (
        "Pascal VOC",
        ["a.jpg"],
    )
    with pytest.raises(UserError, match="no annotations in LabelMe"):
        read_source(tmp_path, "labelme")
    with pytest.raises(UserError, match=r"Unknown format 'kitti'.*coco"):
        read_source(tmp_path, "kitti")


def test_read_labels_reports_why_selected_format_does_not_match(tmp_path):
    write_files(tmp_path, {"a.jpg": A, "a.txt": "cat .5 .5 .1 .1"})
    with pytest.raises(UserError, match=r"a\.txt: line 1: 'cat' is not"):
        read_source(tmp_path, "yolo")


def iterate_json_paths(value, path=()):
    children = value.items() if isinstance(value, dict) else ()
    for key, child in enumerate(value) if isinstance(value, list) else children:
        yield (*path, key)
        yield from iterate_json_paths(child, (*path, key))


def create_valid_document(format_name):
    if format_name == "coco":
        document = edit_entry(
            create_coco([A]), "annotations", 0, segmentation=[[8, 4, 24, 4, 9, 20]]
        )
        rle = {"size": [48, 64], "counts": [50, 2]}
        edit_entry(document, "categories", 0, supercategory="none")
        return edit_entry(document, "annotations", 1, segmentation=rle, area=1, bbox_mode=1)
    document = A.to_labelme(imageData=None)
    patch = base64.b64encode(encode_png(np.ones((2, 2), np.uint8))).decode()
    return edit_entry(document, "shapes", 0, shape_type="mask", mask=patch, group_id=1, flags={})


@pytest.mark.parametrize("format_name", ["coco", "labelme"])
@pytest.mark.parametrize(
    "value", [None, "x/\0", -1, 10**400, math.nan, [[1]], {"a": []}], ids=range(7)
)
def test_read_labels_raises_only_user_error_for_wrong_json_types(format_name, value, tmp_path):
    valid_document = create_valid_document(format_name)
    write_files(tmp_path, {"a.jpg": b""})
    messages = []
    for *parents, key in iterate_json_paths(valid_document):
        document = copy.deepcopy(valid_document)
        functools.reduce(operator.getitem, parents, document)[key] = value
        source = Source(write_files(tmp_path, {"a.json": document}))
        log = ConversionLog(source.root)
        try:
            read_labels(source, log, format_name)
            log.raise_problems()
        except UserError as error:
            messages.append(str(error))
    assert any("a.json: " in message for message in messages)
