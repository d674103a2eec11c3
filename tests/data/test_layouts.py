"""Directory layouts of each labelling tool."""

import numpy as np
import pytest

from tests.data.sources import (
    EMPTY,
    A,
    B,
    C,
    D,
    Scene,
    convert_files,
    create_coco,
    create_expected_contents,
    create_flat_voc,
    create_images,
    create_voc,
    create_yolo,
    encode_png,
    read_contents,
    read_log_entries,
    read_records,
)


def create_roboflow_coco(*scenes):
    document = create_coco(scenes)
    for category in document["categories"]:
        category["supercategory"] = "pets"
    document["categories"].insert(0, {"id": 0, "name": "pets", "supercategory": "none"})
    return document


LAYOUTS = {
    "COCO as published": {
        **create_images("train2017", A, B, EMPTY),
        **create_images("val2017", C),
        **create_images("test2017", D),
        "annotations/instances_train2017.json": create_coco([A, B, EMPTY]),
        "annotations/instances_val2017.json": create_coco([C]),
        "annotations/person_keypoints_val2017.json": create_coco([C], {"cat": 1, "person": 2}),
        "annotations/captions_val2017.json": create_coco([C])
        | {"annotations": [{"caption": "A cat"}]},
    },
    "COCO whole and in parts": {
        **create_images("images", A, B, C, EMPTY),
        "all.json": create_coco([A, B, C, EMPTY]),
        "train.json": create_coco([A, B, EMPTY]),
        "train copy.json": create_coco([A, B, EMPTY]),
        "val.json": create_coco([C], {"dog": 0, "cat": 5}),
        "results.json": [{"image_id": 0, "score": 1}],
    },
    "Roboflow COCO": {
        **create_images("train", A, B, EMPTY),
        **create_images("valid", C),
        "train/_annotations.coco.json": create_roboflow_coco(A, B, EMPTY),
        "valid/_annotations.coco.json": create_roboflow_coco(C),
        "README.roboflow.txt": "pets - v1 2024\n",
    },
    "Roboflow YOLO": {
        **create_yolo("train/images", "train/labels", A, B, EMPTY),
        **create_yolo("valid/images", "valid/labels", C),
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
        "nc: 2\nnames: ['cat', 'dog']\n",
    },
    "Roboflow Darknet": {
        **create_yolo("train", "train", A, B, EMPTY),
        **create_yolo("valid", "valid", C),
        "train/_darknet.labels": "cat\ndog",
        "valid/_darknet.labels": "cat\ndog",
    },
    "Roboflow VOC": create_flat_voc([A, B, EMPTY], "train/") | create_flat_voc([C], "valid/"),
    "CVAT COCO": {
        **create_images("images/Train", A, B, EMPTY),
        **create_images("images/Validation", C),
        "annotations/instances_Train.json": create_coco([A, B, EMPTY]),
        "annotations/instances_Validation.json": create_coco([C]),
    },
    "CVAT VOC": {
        **create_voc(".", A, B, C),
        **create_images("JPEGImages", EMPTY),
        "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:1,2,3::\n",
        "ImageSets/Main/Train.txt": "a\nb\nempty\n",
        "ImageSets/Main/Validation.txt": "c\n",
        "ImageSets/Action/Train.txt": "c\n",
    },
    "CVAT YOLO": {
        **create_yolo("obj_train_data", "obj_train_data", A, B, EMPTY),
        **create_yolo("obj_valid_data", "obj_valid_data", C),
        "obj.names": "cat\ndog\n",
        "obj.data": "classes = 2\nnames = data/obj.names\ntrain = data/train.txt\n",
        "train.txt": "".join(f"data/obj_train_data/{n}.jpg\n" for n in ("a", "b", "empty")),
    },
    "Darknet": {
        **create_yolo("data/obj", "data/obj", A, B, C, EMPTY),
        "data/coco.names": "person\nbicycle\n",
        "data/obj.names": "cat\r\ndog\r\n",
        "data/obj.data": "train=/content/train.txt\nvalid = data/test.txt\nnames=data/obj.names\n",
        "data/train.txt": "D:\\x\\obj\\a.jpg\r\nD:\\x\\obj\\b.jpg\r\nD:\\x\\obj\\empty.jpg\r\n",
        "data/test.txt": "data/obj/c.jpg",
    },
    "Ultralytics": {
        **create_yolo("images/monday", "labels/monday", A),
        **create_yolo("images/tuesday", "labels/tuesday", B),
        **create_yolo("images/test", "labels/test", C),
        **create_images("images/monday", EMPTY),
        **create_images("runs/detect/train", D),
        "runs/detect/train/args.yaml": "task: detect\n",
        "labels/monday.cache": b"\x93NUMPY",
        "pets.yaml": 'path: "C:\\Users\\me"\ntrain: [images/monday, images/tuesday]\n'
        "val: images/test  # held out\ntest:\nnames:\n  1: dog\n  0: cat\n",
    },
    "Ultralytics with lists": {
        **create_yolo("images", "labels", A, B, C, EMPTY),
        "data.yaml": "train: autosplit_train.txt\nval: autosplit_val.txt\nnames: [cat, dog]\n",
        "autosplit_train.txt": "./images/a.jpg\n./images/b.jpg\n./images/empty.jpg\n",
        "autosplit_val.txt": "./images/c.jpg\n",
    },
    "VOCdevkit": {
        **create_voc("VOCdevkit/VOC2007", A, C),
        **create_voc("VOCdevkit/VOC2012", B, D, EMPTY),
        "VOCdevkit/VOC2007/ImageSets/Main/train.txt": "a\n",
        "VOCdevkit/VOC2007/ImageSets/Main/val.txt": "c\n",
        "VOCdevkit/VOC2007/ImageSets/Main/trainval.txt": "a\nc\n",
        "VOCdevkit/VOC2007/ImageSets/Main/cat_val.txt": "a -1\nc  1\n",
        "VOCdevkit/VOC2007/ImageSets/Segmentation/val.txt": "a\n",
        "VOCdevkit/VOC2007/SegmentationClass/a.png": encode_png(np.zeros((48, 64), np.uint8)),
        "VOCdevkit/VOC2012/ImageSets/Main/trainval.txt": "b\nempty\n",
    },
    "VOC with lists of two columns": {
        **create_voc(".", A, B, C, EMPTY),
        "train_list.txt": "".join(f"JPEGImages/{n}.jpg Annotations/{n}.xml\n" for n in "ab")
        + "empty 1",
        "val_list.txt": "JPEGImages/c.jpg Annotations/c.xml",
    },
    "VOC with an export beside it": {
        **create_flat_voc([A, B, EMPTY], "images/train/"),
        **create_flat_voc([C], "images/val/"),
        "labels/train/a.txt": A.to_yolo(),
        "annotations/train.record": b"unread",
    },
    "Ultralytics with the names in a list": {
        **create_yolo("images/monday", "labels/monday", A, B, EMPTY),
        **create_yolo("images/tuesday", "labels/tuesday", C),
        "data.yaml": "train: images/monday\nval: images/tuesday\nnc: 2",
        "classes.txt": "cat\ndog",
    },
    "VOC with a BOM and a blank line": {
        **create_flat_voc([A, B, EMPTY], "train/"),
        **create_flat_voc([C], "val/"),
        "val/c.xml": '\ufeff\r\n<?xml version="1.0"?>' + C.to_voc(),
    },
    "COCO with lists": {
        **create_images("images", A, B, C, EMPTY),
        "labels.json": create_coco([A, B, C, EMPTY]),
        "train.txt": "a.jpg\nb.jpg\nempty.jpg",
        "val.txt": "c.jpg",
    },
    "Oxford Pets, with masks among the annotations": {
        **create_images("images", A, B, C, EMPTY),
        **{f"annotations/xmls/{s.name}.xml": s.to_voc() for s in (A, B, C, EMPTY)},
        **{f"annotations/trimaps/{n}.png": encode_png(np.ones((48, 64), np.uint8)) for n in "abc"},
        "annotations/trainval.txt": "a 1 1 1\nb 2 1 1\nempty 1 1 1",
        "annotations/val.txt": "c 1 1 1",
    },
    "directories of classes that are named like splits": {
        **create_flat_voc([A], "train/test_tubes/"),
        **create_flat_voc([B, EMPTY], "train/car/"),
        **create_flat_voc([C], "val/train/"),
    },
    "splits within a split's name": {
        **create_flat_voc([A, B, EMPTY], "training/train/"),
        **create_flat_voc([C], "training/val/"),
    },
    "Ultralytics after a run": {
        **create_yolo("images/train", "labels/train", A, B, EMPTY),
        **create_yolo("images/val", "labels/val", C),
        "labels.txt": "cat\ndog",
        "runs/detect/train/labels.jpg": D,
        "runs/detect/val/labels/c.txt": D.to_yolo(),
        "runs/detect/val/c.jpg": D,
        "venv/pyvenv.cfg": "",
        "venv/lib/ultralytics/coco8.yaml": "names: [person]",
    },
    "LabelImg, switched to YOLO halfway": {
        **create_flat_voc([A, EMPTY], "train/"),
        **create_flat_voc([C], "val/"),
        **create_yolo("train", "train", B),
        "train/classes.txt": "cat\ndog\n",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_convert_dataset_reads_layout(layout, tmp_path):
    dataset = convert_files(tmp_path, LAYOUTS[layout])
    assert read_contents(dataset) == create_expected_contents(train=[A, B, EMPTY], val=[C])
    assert dataset.classes == ("cat", "dog")
    assert {r.encoded for r in read_records(dataset)} == {
        s.encode_image() for s in (A, B, C, EMPTY)
    }


LAYOUTS_WITHOUT_SPLITS = {
    "Label Studio COCO": {
        "images/0a1b2c3d-a.jpg": A,
        "images/b 1.jpg": B,
        "result.json": create_coco(
            [A, Scene("b%201", B.objects)], {"cat": 0, "dog": 1}, "/up/0a1b2c3d-"
        ),
    },
    "Label Studio YOLO": {
        **create_yolo("images", "labels", A, B),
        "classes.txt": "cat\ndog\n",
        "notes.json": {"categories": [{"id": 0, "name": "cat"}], "info": {}},
    },
    "one directory for train and val": {
        **create_yolo("images/train2017", "labels/train2017", A, B),
        "coco8.yaml": "train: images/train2017\nval: images/train2017\nnames: [cat, dog]",
    },
    "images named like splits": {
        **create_yolo(".", ".", Scene("test", A.objects), Scene("train", B.objects)),
        "classes.txt": "cat\ndog\n",
    },
    "a project that is called a test": {
        **create_images("images", A, B),
        "labels_blood-test_2024.json": create_coco([A, B]),
    },
    "a directory for each class": create_flat_voc([A], "train/") | create_flat_voc([B], "bus/"),
    "a directory of test tubes": create_flat_voc([A], "test_tubes/")
    | create_flat_voc([B], "flasks/"),
    "names that keep the image's suffix": {
        **create_images("photos", A, B),
        "photos/a.jpg.xml": A.to_voc(),
        "photos/second.xml": B.to_voc(),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS_WITHOUT_SPLITS)
def test_convert_dataset_reads_layout_without_splits(layout, tmp_path):
    actual = read_contents(convert_files(tmp_path, LAYOUTS_WITHOUT_SPLITS[layout]))
    assert list(actual) == ["train", "val"]
    assert sorted(o for split in actual.values() for o in split.values()) == [A.objects, B.objects]


def test_convert_dataset_logs_listed_image_without_annotation(tmp_path):
    dataset = convert_files(tmp_path, LAYOUTS["CVAT VOC"])
    assert [file for _, file in read_log_entries(dataset, "repairs")] == ["JPEGImages/empty.jpg"]


@pytest.mark.parametrize("name", ["test.json", "instances_test2017.json", "test_images/l.json"])
def test_convert_dataset_keeps_single_test_split(name, tmp_path):
    dataset = convert_files(tmp_path, create_images("images", A, B) | {name: create_coco([A, B])})
    assert list(dataset.splits) == ["test"]
