"""The output is complete and up to date, and never replaces or hides the user's files."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import pytest

import ctx_tf
from ctx_tf.data.conversion import converter
from ctx_tf.data.conversion.converter import convert_dataset, prepare_dataset
from ctx_tf.data.dataset import Dataset, SplitInfo
from ctx_tf.data.records import read_split
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.output_directory import OutputDirectory
from tests.data.sources import (
    Scene,
    create_coco,
    create_flat_voc,
    read_contents,
    read_log_entries,
    write_files,
)


@pytest.fixture
def raw(tmp_path):
    return write_files(
        tmp_path / "raw",
        create_flat_voc([Scene("a")], "train/") | create_flat_voc([Scene("b")], "val/"),
    )


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def change_label(raw):
    """Edits a label and keeps the file's size and modification time."""
    path = raw / "train/a.xml"
    status = path.stat()
    path.write_text(path.read_text().replace("cat", "dog"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_convert_dataset_writes_movable_output_and_preserves_source(raw, tmp_path):
    before = read_files(raw)
    dataset = convert_dataset(raw, tmp_path / "out")
    actual = read_contents(dataset)
    assert read_files(raw) == before
    assert sorted(path.name for path in dataset.path.iterdir()) == [
        "contact_sheet.jpg",
        "dataset.json",
        "train-00000-of-00001.tfrecord",
        "val-00000-of-00001.tfrecord",
    ]
    raw.rename(tmp_path / "gone")
    moved = prepare_dataset(dataset.path.rename(tmp_path / "moved"), tmp_path / "cache")
    assert (read_contents(moved), moved.fingerprint) == (actual, dataset.fingerprint)


@pytest.mark.parametrize("name", ["notes.txt", "dataset.json", "train-00000-of-00001.tfrecord"])
def test_convert_dataset_rejects_output_with_foreign_files(name, raw, tmp_path):
    output = write_files(tmp_path / "out", {name: "{}"})
    with pytest.raises(UserError, match=f"holds {name}"):
        convert_dataset(raw, output)
    assert read_files(output) == {output / name: b"{}"}


def test_convert_dataset_preserves_files_added_to_a_conversion(raw, tmp_path):
    write_files(convert_dataset(raw, tmp_path / "out").path, {".git/HEAD": "ref"})
    with pytest.raises(UserError, match=r"holds \.git"):
        convert_dataset(raw, tmp_path / "out")


def test_convert_dataset_keeps_working_directory_as_output(raw, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    convert_dataset(raw, Path())
    change_label(raw)
    assert convert_dataset(raw, Path()).classes == ("cat", "dog")
    assert len(list(Path().iterdir())) == 4


def test_convert_dataset_preserves_earlier_output_when_interrupted(raw, tmp_path, monkeypatch):
    before = read_files(convert_dataset(raw, tmp_path / "out").path)
    change_label(raw)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(converter, "write_json", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert_dataset(raw, tmp_path / "out")
    assert read_files(tmp_path / "out") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "raw"]


def test_prepare_dataset_reconverts_only_after_a_change(raw, tmp_path, capsys):
    first = prepare_dataset(raw, tmp_path / "cache")
    capsys.readouterr()
    assert prepare_dataset(raw, tmp_path / "cache") == first
    assert capsys.readouterr().out == ""
    change_label(raw)
    second = prepare_dataset(raw, tmp_path / "cache")
    assert second.classes == ("cat", "dog")
    assert second.fingerprint != first.fingerprint


def test_prepare_dataset_rejects_conversion_of_changed_source(raw, tmp_path):
    convert_dataset(raw, tmp_path / "out")
    write_files(raw, {"train/a.jpg": Scene("another")})
    with pytest.raises(UserError, match="has changed since it was converted"):
        prepare_dataset(tmp_path / "out", tmp_path / "cache")


def test_prepare_dataset_ignores_modification_times(raw, tmp_path, capsys):
    write_files(raw, {"unlabelled.jpg": Scene("c")})
    dataset, cached = (
        convert_dataset(raw, tmp_path / "out"),
        prepare_dataset(raw, tmp_path / "cache"),
    )
    for path in raw.rglob("*"):
        os.utime(path, (1, 1))
    capsys.readouterr()
    assert prepare_dataset(tmp_path / "out", tmp_path / "unused") == dataset
    assert prepare_dataset(raw, tmp_path / "cache") == cached
    assert capsys.readouterr().out == ""
    image = raw / "train/a.jpg"
    image.write_bytes(image.read_bytes()[::-1])
    with pytest.raises(UserError, match="has changed"):
        prepare_dataset(tmp_path / "out", tmp_path / "unused")


def test_prepare_dataset_follows_source_copied_with_conversion(raw, tmp_path, tmp_path_factory):
    convert_dataset(raw, tmp_path / "out")
    copy = tmp_path_factory.mktemp("copy")
    shutil.copytree(tmp_path, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
    change_label(raw)
    assert prepare_dataset(copy / "out", copy / "unused").classes == ("cat",)
    change_label(copy / "raw")
    with pytest.raises(UserError, match=f"{copy.name}/raw has changed"):
        prepare_dataset(copy / "out", copy / "unused")


def test_prepare_dataset_ignores_source_without_images(raw, tmp_path):
    dataset = convert_dataset(raw, tmp_path / "out")
    for image in raw.rglob("*.jpg"):
        image.unlink()
    write_files(raw, {"backup.zip": ""})
    assert prepare_dataset(tmp_path / "out", tmp_path / "unused") == dataset


def test_prepare_dataset_ignores_outputs_inside_source(raw, capsys):
    convert_dataset(raw, raw / "records")
    prepare_dataset(raw, raw / "model/data")
    outputs = {
        "model/model.json": "{}",
        "model/params.yaml": "",
        "model/metrics.json": "{}",
    }
    outputs |= {"predictions.json": "[]", "drawn/.ctx-tf-drawn": "", "drawn/a.jpg": Scene("y")}
    write_files(raw, outputs | {"export/1/saved_model.pb": "", "export/1/assets/names.txt": "cat"})
    capsys.readouterr()
    assert prepare_dataset(raw, raw / "model/data") == prepare_dataset(
        raw / "model/data", raw / "unused"
    )
    assert prepare_dataset(raw / "records", raw / "unused").path == raw / "records"
    assert capsys.readouterr().out == ""
    assert read_log_entries(convert_dataset(raw, raw / "records"), "omissions") == []


def test_convert_dataset_follows_links_without_cycles(raw, tmp_path):
    (raw / "val").rename(tmp_path / "elsewhere")
    (raw / "val").symlink_to(tmp_path / "elsewhere")
    (raw / "train/up").symlink_to(raw)
    assert [
        list(names) for names in read_contents(convert_dataset(raw, tmp_path / "out")).values()
    ] == [
        ["a"],
        ["b"],
    ]


def test_prepare_dataset_converts_once_across_processes_without_tensorflow(raw, tmp_path):
    script = (
        "import sys; from pathlib import Path;"
        "from ctx_tf.data.conversion.converter import prepare_dataset;"
        "import logging; logging.basicConfig(stream=sys.stdout, level=logging.INFO);"
        "prepare_dataset(*map(Path, sys.argv[1:])); sys.exit('tensorflow' in sys.modules)"
    )
    command = [sys.executable, "-c", script, raw, tmp_path / "cache"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert b"".join(process.communicate()[0] for process in processes).count(b"Wrote") == 1
    assert [process.returncode for process in processes] == [0, 0, 0]


def test_prepare_dataset_rejects_newer_format_version(raw, tmp_path):
    manifest = convert_dataset(raw, tmp_path / "out").path / "dataset.json"
    manifest.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="format_version is 2"):
        prepare_dataset(tmp_path / "out", tmp_path / "cache")


def test_read_split_names_missing_and_corrupt_shards(raw, tmp_path):
    dataset = convert_dataset(raw, tmp_path / "out")
    with pytest.raises(UserError, match="no test split, only train, val"):
        dataset.list_files("test")
    (shard,) = dataset.list_files("val")
    data = shard.read_bytes()
    for corrupt in (data[:-9], data[:200] + bytes([data[200] ^ 1]) + data[201:], b""):
        shard.write_bytes(corrupt)
        with pytest.raises(UserError, match=r"val.*Convert again"):
            list(read_split(dataset, "val"))
    shard.unlink()
    with pytest.raises(UserError, match=f"{shard.name} is missing"):
        Dataset.load(dataset.path).list_files("val")


@pytest.mark.parametrize("output", ["model", "export", "conversion", "prediction"])
def test_convert_dataset_reads_images_beside_outputs(output, raw, tmp_path):
    directory = raw / "train"
    if output == "model":
        prepare_dataset(directory, directory / "data/train")
        write_files(directory, {"model.json": "{}", "params.yaml": "", "best/best.json": "{}"})
    elif output == "export":
        write_files(directory, {"saved_model.pb": "", "assets/x.jpg": Scene("x")})
    elif output == "conversion":
        shutil.copytree(convert_dataset(raw, tmp_path / "old").path, directory, dirs_exist_ok=True)
    else:
        with OutputDirectory(directory, "predict").replace_files() as stage:
            write_files(
                stage,
                {"images/a.jpg": Scene("drawn"), "results.json": create_coco([Scene("a", [])])},
            )
    dataset = convert_dataset(raw, tmp_path / "out")
    assert read_contents(dataset) == {
        "train": {"a": Scene("a").objects},
        "val": {"b": Scene("b").objects},
    }
    assert read_log_entries(dataset, "omissions") == []


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")
@pytest.mark.parametrize(
    ("name", "line"),
    [("log.txt", "step 1 loss 0.5\n"), ("log.json", '{"step": 1}\n'), ("log.csv", "step,loss\n")],
)
def test_prepare_dataset_reads_little_of_large_unrelated_file(name, line, raw, tmp_path):
    def count_bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    write_files(raw, {name: line * 200_000})
    os.truncate(raw / name, 3 * 2**30)  # A sparse file.
    bytes_before = count_bytes_read()
    tracemalloc.start()
    try:
        dataset = prepare_dataset(raw, tmp_path / "cache")
        assert prepare_dataset(raw, tmp_path / "cache") == dataset
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max(peak_bytes, count_bytes_read() - bytes_before) < 2**27


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no control character in a file name")
def test_convert_dataset_escapes_control_characters(tmp_path, capsys):
    name = "a\x1b[2J\x9b\x07[red]"
    document = create_coco([Scene(name, [("[b]\u202ecat", -4, 4, 24, 20)])], {"[b]\u202ecat": 1})
    raw = write_files(tmp_path / "raw", {f"{name}.jpg": Scene("a"), "labels.json": document})
    convert_dataset(raw, tmp_path / "out")
    output = capsys.readouterr().out
    assert r"a\x1b[2J\x9b\x07[red].jpg" in output
    assert not set(output) & set("\x1b\x9b\x07\u202e")
    rows = [line for line in output.splitlines() if "[b]" in line or "all objects" in line]
    assert len(rows[0]) == len(rows[1])


def test_convert_dataset_writes_documented_manifest_keys(raw, tmp_path):
    write_files(raw, {"unlabelled.jpg": Scene("c")})
    manifest = json.loads(
        (convert_dataset(raw, tmp_path / "out").path / "dataset.json").read_text()
    )
    assert manifest.pop("source").keys() == {
        *("path", "relative_path", "format", "requested_format", "is_archive"),
        *("stamp", "content", "suffixes", "large_annotations"),
    }
    assert len(manifest.pop("fingerprint")) == 64
    counts = {"pictures": 1, "objects": 1, "max_objects": 1, "masks": 0, "shards": 1}
    assert manifest == {
        "format_version": 1,
        "classes": ["cat"],
        "category_ids": [1],
        "splits": dict.fromkeys(["train", "val"], counts | {"class_objects": [1]}),
        "pixel_format": {"bit_depth": 16, "alpha": "drop"},
        "has_16_bit_images": False,
        "has_transparent_images": False,
        "repairs": [],
        "omissions": [
            {"cause": "image with no annotation", "file": "unlabelled.jpg", "detail": ""}
        ],
    }


def test_read_split_reads_every_split_for_all(raw, tmp_path):
    write_files(
        raw, create_flat_voc([Scene("c", [("dog", 1, 1, 9, 9), ("cat", 2, 2, 8, 8)])], "test/")
    )
    dataset = convert_dataset(raw, tmp_path / "out")
    assert [record.file_name for record in read_split(dataset, "all")] == [
        "a.jpg",
        "b.jpg",
        "c.jpg",
    ]
    assert dataset.get_split_info("all") == SplitInfo(3, 4, 2, 0, 3, (3, 1))


def test_convert_passes_format_to_readers(tmp_path):
    files = create_flat_voc([Scene("a")]) | {
        "a.json": create_coco([Scene("a", [("dog", 1, 1, 9, 9)])])
    }
    raw = write_files(tmp_path / "raw", files)
    assert "dog" in ctx_tf.convert(raw, tmp_path / "detected").classes
    assert ctx_tf.convert(raw, tmp_path / "forced", format="voc").classes == ("cat",)


def test_convert_dataset_leaves_warning_filters_unchanged(raw, tmp_path):
    filters = list(warnings.filters)
    convert_dataset(raw, tmp_path / "out")
    assert warnings.filters == filters
