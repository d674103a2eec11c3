import io

import numpy as np
import pytest
from PIL import Image

from ctx_tf.data.conversion import automatic_split
from ctx_tf.data.conversion.converter import prepare_dataset
from ctx_tf.data.conversion.splits import SplitNames, infer_split
from ctx_tf.data.records import read_split
from tests.data.sources import (
    Scene,
    convert_files,
    create_flat_voc,
    read_contents,
    read_log_entries,
    write_files,
)
from tests.images.encoders import encode_image

SCENES = [Scene(f"p{index:03d}") for index in range(120)]


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("instances_val2017", "val"),
        ("Validation/images", "val"),
        ("obj_train_data", "train"),
        ("training_demo/images/test", "test"),
        ("test-dev2017", "test"),
        ("trainImages", "train"),
        ("train_val/oval/contest/trains", None),
    ],
)
def test_infer_split_recognizes_names(path, split):
    assert infer_split(path.split("/")) == split


def test_automatic_split_moves_no_image_when_others_are_added(tmp_path):
    before = read_contents(convert_files(tmp_path / "before", create_flat_voc(SCENES[:60])))
    after = read_contents(convert_files(tmp_path / "after", create_flat_voc(SCENES)))
    assert all(before[split].keys() < after[split].keys() for split in ("train", "val"))
    assert 12 <= len(after["val"]) <= 36
    assert len(after["train"]) + len(after["val"]) == 120


@pytest.mark.parametrize("start", range(0, 16, 2))
def test_automatic_split_divides_two_images(start, tmp_path):
    dataset = convert_files(tmp_path, create_flat_voc(SCENES[start : start + 2]))
    assert [info.pictures for info in dataset.splits.values()] == [1, 1]


def test_automatic_split_takes_val_from_train_only(tmp_path):
    actual = read_contents(
        convert_files(
            tmp_path, create_flat_voc(SCENES[:5], "train/") | create_flat_voc(SCENES[5:7], "test/")
        )
    )
    assert sorted(actual["test"]) == ["p005", "p006"]
    assert actual["val"]
    assert sorted([*actual["train"], *actual["val"]]) == [scene.name for scene in SCENES[:5]]


def test_assign_splits_removes_copy_of_val_image_from_train(tmp_path):
    files = create_flat_voc(SCENES[:2], "train/") | create_flat_voc(SCENES[2:3], "val/")
    dataset = convert_files(tmp_path, files | {"train/p001.jpg": SCENES[2]})
    assert {split: list(names) for split, names in read_contents(dataset).items()} == {
        "train": ["p000"],
        "val": ["p002"],
    }
    assert [file for _, file in read_log_entries(dataset, "omissions")] == ["train/p001.jpg"]


def test_automatic_split_keeps_roboflow_copies_together(tmp_path):
    scenes = [Scene(f"p{n}_jpg.rf.{copy:032x}") for n in range(12) for copy in range(3)]
    actual = read_contents(convert_files(tmp_path, create_flat_voc(scenes, "train/")))
    train, val = ({name.split(".")[0] for name in actual[split]} for split in ("train", "val"))
    assert val and not train & val


def test_split_writer_shuffles_and_shards_train_deterministically(tmp_path):
    files = create_flat_voc(SCENES[:64], "train/") | create_flat_voc(SCENES[64:65], "val/")
    dataset = convert_files(tmp_path / "first", files)
    names = [record.file_name for record in read_split(dataset, "train")]
    assert names != sorted(names)
    assert len(dataset.list_files("train")) == 4
    assert convert_files(tmp_path / "second", files).fingerprint == dataset.fingerprint


@pytest.mark.parametrize(
    "expected",
    [
        {"valid_tickets": None, "forged_tickets": None},
        {"valid": None, "expired": None},
        {"train_station": None, "harbor": None},
        {"test_tickets": None, "valid_tickets": None, "forged_tickets": None},
        {"train/valid_tickets": "train", "train/forged_tickets": "train"},
        {"test/valid_tickets": "test", "test/forged": "test", "other/forged": None},
        {"val/train": "val", "val/bus": "val", "train/bus": "train"},
        {"train_tickets": "train", "valid_tickets": "val", "extra_tickets": None},
        {"tickets": None, "tickets_valid": "val"},
        {"images": None, "valid": "val"},
        {"day": None, "night_val": "val"},
        {"valid_tickets": "val"},
        {"blood_test": None},
        {"evaluation_forms": None, "tax_forms": None},
        {"forms_evaluation": "val", "forms_raw": None},
        {"train_cars": "train", "valid_tickets": None, "forged_tickets": None},
        {"train_aug": "train", "valid_clean": "val", "backup": None},
    ],
)
def test_split_names_tell_classes_from_splits(expected):
    names = SplitNames([tuple(path.split("/")) for path in expected], [])
    assert {path: names.get_split(tuple(path.split("/"))) for path in expected} == expected


def test_convert_dataset_does_not_take_class_directory_for_split(tmp_path):
    files = create_flat_voc(SCENES[:20], "valid_tickets/") | create_flat_voc(
        SCENES[20:40], "forged_tickets/"
    )
    dataset = convert_files(tmp_path, files)
    assert not dataset.has_own_splits
    assert dataset.splits["val"].pictures <= 12


@pytest.mark.parametrize(
    ("other", "has_own_splits", "has_automatic_val"),
    [("", False, True), ("val/", True, False), ("test/", True, True)],
)
def test_dataset_reports_origin_of_splits(other, has_own_splits, has_automatic_val, tmp_path):
    dataset = convert_files(
        tmp_path, create_flat_voc(SCENES[:3], "train/") | create_flat_voc(SCENES[3:5], other)
    )
    assert (dataset.has_own_splits, dataset.has_automatic_val) == (
        has_own_splits,
        has_automatic_val,
    )


def create_video(video_index, frame_count, class_name="cat"):
    """Returns the files of a camera that pans over a smooth random scene, a pixel a frame."""
    random = np.random.default_rng(video_index)
    cells = random.integers(0, 256, (4, 5 + frame_count // 16, 3), np.uint8)
    panorama = Image.fromarray(cells).resize((16 * cells.shape[1], 48))
    files = {}
    for index in range(frame_count):
        scene = Scene(f"v{video_index}_{index}", [(class_name, 8, 4, 24, 20)])
        frame = panorama.crop((index, 0, index + 64, 48))
        files |= create_flat_voc([scene]) | {f"{scene.name}.jpg": encode_image(frame, "JPEG")}
    return files


def merge_files(groups):
    return {name: content for files in groups for name, content in files.items()}


def read_names(dataset, split):
    return {record.file_name.removesuffix(".jpg") for record in read_split(dataset, split)}


def reencode_images(files, scale=1):
    def reencode(content):
        image = Image.open(
            io.BytesIO(content.encode_image() if isinstance(content, Scene) else content)
        )
        return encode_image(image.resize((64 * scale, 48 * scale)), "JPEG", quality=85)

    return {name: reencode(x) if name.endswith(".jpg") else x for name, x in files.items()}


def test_automatic_split_is_unchanged_by_reencoding(tmp_path):
    files = create_flat_voc(SCENES[:40])
    original = convert_files(tmp_path / "original", files)
    reencoded = convert_files(tmp_path / "reencoded", reencode_images(files))
    assert read_names(original, "val") == read_names(reencoded, "val")


@pytest.mark.parametrize(("video_count", "frame_count"), [(3, 20), (5, 12), (12, 5)])
def test_automatic_split_keeps_videos_whole(video_count, frame_count, tmp_path):
    dataset = convert_files(
        tmp_path, merge_files(create_video(x, frame_count) for x in range(video_count))
    )
    train, val = (
        {x.split("_")[0] for x in read_names(dataset, split)} for split in ("train", "val")
    )
    assert not train & val
    assert 7 <= dataset.splits["val"].pictures <= 21


def test_automatic_split_cuts_single_video_once(tmp_path):
    dataset = convert_files(tmp_path, create_video(0, 60))
    assert read_names(dataset, "val") == {f"v0_{index}" for index in range(12)}


def test_automatic_split_keeps_every_class_in_train(tmp_path):
    dataset = convert_files(
        tmp_path, merge_files(create_video(x, 10, f"class{x}") for x in range(5))
    )
    assert dataset.splits["val"].class_objects == (2,) * 5


def test_automatic_split_keeps_renamed_resized_copies_together(tmp_path):
    originals = merge_files(create_video(index, 1) for index in range(30))
    copies = {f"copy_{name}": x for name, x in reencode_images(originals, scale=2).items()}
    dataset = convert_files(tmp_path, originals | copies)
    train, val = (
        {x.removeprefix("copy_") for x in read_names(dataset, split)} for split in ("train", "val")
    )
    assert val and not train & val


def test_prepare_dataset_keeps_earlier_automatic_split(tmp_path, monkeypatch):
    files = create_flat_voc(SCENES[:30])
    raw = write_files(tmp_path / "raw", files)
    with monkeypatch.context() as patch:  # Stands for a release that split by another rule.
        hash_key = automatic_split._hash_to_unit_interval
        patch.setattr(automatic_split, "_hash_to_unit_interval", lambda key: 1 - hash_key(key))
        before = prepare_dataset(raw, tmp_path / "cache")
    names = {split: read_names(before, split) for split in ("train", "val")}
    renamed = min(names["val"])
    write_files(raw, reencode_images(files) | create_flat_voc(SCENES[30:40]))
    write_files(raw, {"new.jpg": files[f"{renamed}.jpg"], "new.xml": Scene("new").to_voc()})
    for suffix in (".jpg", ".xml"):
        (raw / (renamed + suffix)).unlink()
    after = prepare_dataset(raw, tmp_path / "cache")
    assert after.get_split_info("all").pictures == 40
    assert names["train"] <= read_names(after, "train")
    assert names["val"] - {renamed} | {"new"} <= read_names(after, "val")
