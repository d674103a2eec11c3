import pytest

from tests.data.sources import (
    A,
    B,
    C,
    D,
    Scene,
    convert_files,
    create_coco,
    create_expected_contents,
    create_images,
    create_yolo,
    edit_entry,
    read_contents,
    read_log_entries,
    read_objects_by_image,
    read_records,
)


@pytest.mark.parametrize("format_name", ["voc", "yolo", "coco"])
def test_resolve_references_matches_duplicate_names_by_directory(format_name, tmp_path):
    scenes = [Scene(f"video{n}/frame", [("cat", n, 4, 30 + n, 20)]) for n in range(20)]
    files = (
        create_images("images", *scenes)
        | {
            "voc": {f"xml/{scene.name}.xml": scene.to_voc("frame.jpg") for scene in scenes},
            "yolo": {f"labels/{s.name}.txt": s.to_yolo() for s in scenes} | {"classes.txt": "cat"},
            "coco": {"labels.json": create_coco(scenes)},
        }[format_name]
    )
    del files["images/video7/frame.jpg"]
    dataset = convert_files(tmp_path, files)
    actual = sorted((round(r.boxes[0, 1]), r.encoded) for r in read_records(dataset))
    assert actual == [(n, scene.encode_image()) for n, scene in enumerate(scenes) if n != 7]
    assert [cause for cause, _ in read_log_entries(dataset, "omissions")] == ["image not found"]


def test_resolve_references_ignores_duplicate_name_in_other_directory(tmp_path):
    files = create_yolo("images/x", "labels/x", A) | create_yolo("images/y", "labels/y", C)
    files |= {"labels/x/b.txt": B.to_yolo(), "images/y/b.jpg": D, "classes.txt": "cat\ndog"}
    actual = read_contents(convert_files(tmp_path, files))
    assert actual["train"] | actual["val"] == {"a": A.objects, "b": [], "c": C.objects}


def test_resolve_references_ignores_duplicate_name_in_other_split(tmp_path):
    files = create_images("train", A) | {"val/b.jpg": C}
    files |= {"train.json": create_coco([A, B]), "val.json": create_coco([Scene("b", C.objects)])}
    assert read_contents(convert_files(tmp_path, files)) == {
        "train": {"a": A.objects},
        "val": {"b": C.objects},
    }


def test_resolve_references_prefers_entry_with_exact_name(tmp_path):
    document = edit_entry(create_coco([B, A]), "images", 0, file_name="a.png")
    dataset = convert_files(tmp_path, {"a.jpg": A, "labels.json": document})
    assert [r.boxes.shape for r in read_records(dataset)] == [(2, 4)]
    assert read_log_entries(dataset, "omissions") == [("image not found", "a.png")]


@pytest.mark.parametrize("format_name", ["yolo", "voc"])
@pytest.mark.parametrize(
    ("image_stem", "label_stem"),
    [
        ("größe 1", "gr%C3%B6%C3%9Fe%201"),
        ("gr%C3%B6%C3%9Fe", "größe"),
        ("my photo", "my%2520photo"),
        ("my photo", "my+photo"),
        ("my photo", "9f3c01ab-my_photo"),
        ("9f3c01ab-photo", "photo"),
        ("photo", "9f3c01ab__batch%5Cphoto"),
        ("犬", "9f3c01ab__%E7%8A%AC"),
        ("50%25", "50%25"),
    ],
)
def test_resolve_references_decodes_label_names(image_stem, label_stem, format_name, tmp_path):
    if format_name == "yolo":
        labels = {f"labels/{label_stem}.txt": A.to_yolo(), "labels/b.txt": B.to_yolo()}
    else:
        labels = {f"labels/{label_stem}.xml": A.to_voc("old.jpg"), "labels/b.xml": B.to_voc()}
    files = {f"images/{image_stem}.jpg": A, "images/b.jpg": B, "classes.txt": "cat\ndog"}
    dataset = convert_files(tmp_path, files | labels)
    assert read_objects_by_image(dataset) == {image_stem: A.objects, "b": B.objects}


@pytest.mark.parametrize(
    "stated_path",
    ["/data/local-files/?d=a.jpg", "/data/local-files/?d=x%2Fa.jpg", "https://host/a.jpg?key=1"],
)
def test_resolve_references_accepts_urls(stated_path, tmp_path):
    document = edit_entry(create_coco([A]), "images", 0, file_name=stated_path)
    assert read_contents(
        convert_files(tmp_path, {"a.jpg": A, "l.json": document})
    ) == create_expected_contents(train=[A])


def test_resolve_references_keeps_date_prefixes_distinct(tmp_path):
    files = {"20240102-a.jpg": A, "20240101-a.txt": A.to_yolo(), "classes.txt": "cat\ndog"}
    dataset = convert_files(tmp_path, files | create_yolo(".", ".", B))
    assert read_objects_by_image(dataset) == {"20240102-a": [], "b": B.objects}


@pytest.mark.parametrize("suffix", ["txt", "xml", "json"])
def test_resolve_references_uses_image_suffix_in_label_name(suffix, tmp_path):
    encode = {
        "txt": lambda scene: scene.to_yolo(),
        "xml": lambda scene: scene.to_voc("old.jpg"),
        "json": lambda scene: scene.to_labelme(imagePath="old.jpg"),
    }[suffix]
    files = {"images/x.jpg": A, "images/x.PNG": B.encode_image("PNG"), "classes.txt": "cat\ndog"}
    files |= {f"labels/x.jpg.{suffix}": encode(A), f"labels/x.png.{suffix}": encode(B)}
    counts = {
        record.file_name: len(record.boxes)
        for record in read_records(convert_files(tmp_path, files))
    }
    assert counts == {"x.jpg": 2, "x.PNG": 1}


@pytest.mark.parametrize("prefix", ["0a1b2c3d-1111-2222-3333-444455556666", "0a1b2c3d" * 4])
def test_image_index_ignores_long_upload_prefix(prefix, tmp_path):
    dataset = convert_files(tmp_path, {"a.jpg": A, f"{prefix}-a.xml": A.to_voc("other.jpg")})
    assert read_objects_by_image(dataset) == {"a": A.objects}
