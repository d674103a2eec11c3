import stat
import struct
import zipfile

import pytest

from ctx_tf.data.conversion.converter import convert_dataset, prepare_dataset
from ctx_tf.utils import limits
from ctx_tf.utils.errors import UserError
from tests.data.sources import Scene, read_contents, write_files

EXPECTED = {"train": {"a": Scene("a").objects}, "val": {"b": Scene("b").objects}}


def create_entries(name, prefix=""):
    return {
        f"{prefix}{name}.jpg": Scene(name).encode_image(),
        f"{prefix}{name}.xml": Scene(name).to_voc(),
    }


ENTRIES = create_entries("a", "export/train/") | create_entries("b", "export\\valid\\")


def write_archive(path, entries, compression=zipfile.ZIP_DEFLATED):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("data", ["download/data.ZIP", "download"])
def test_convert_dataset_reads_archive(data, tmp_path):
    write_archive(tmp_path / "download/data.ZIP", ENTRIES | {"__MACOSX/._a.jpg": "", "empty/": ""})
    write_files(tmp_path / "download", {"README.txt": "A dataset."})
    assert read_contents(convert_dataset(tmp_path / data, tmp_path / "out")) == EXPECTED
    assert sorted(path.name for path in tmp_path.iterdir()) == ["download", "out"]
    assert len(list((tmp_path / "download").iterdir())) == 2


def test_convert_dataset_reads_one_archive_per_split(tmp_path):
    write_archive(tmp_path / "raw/train.zip", create_entries("a"))
    write_archive(tmp_path / "raw/val.zip", create_entries("b"))
    assert read_contents(convert_dataset(tmp_path / "raw", tmp_path / "out")) == EXPECTED


def test_convert_dataset_ignores_archive_beside_images(tmp_path):
    raw = write_files(tmp_path / "raw", create_entries("a") | {"backup.zip": "not an archive"})
    assert read_contents(convert_dataset(raw, tmp_path / "out")) == {"train": EXPECTED["train"]}


def test_convert_dataset_reads_undeclared_utf8_names(tmp_path):
    archive = write_archive(tmp_path / "data.zip", create_entries("a") | create_entries("@@"))
    archive.write_bytes(archive.read_bytes().replace(b"@@.", "é.".encode()))
    dataset = convert_dataset(archive, tmp_path / "out")
    assert {name for names in read_contents(dataset).values() for name in names} == {"a", "é"}


def test_prepare_dataset_follows_changes_of_archive(tmp_path, capsys):
    archive = write_archive(tmp_path / "data.zip", ENTRIES)
    dataset = prepare_dataset(archive, tmp_path / "cache")
    capsys.readouterr()
    assert prepare_dataset(archive, tmp_path / "cache") == dataset
    assert capsys.readouterr().out == ""
    write_archive(archive, ENTRIES | create_entries("c", "export/train/"))
    with pytest.raises(UserError, match=r"data\.zip has changed"):
        prepare_dataset(tmp_path / "cache", tmp_path / "unused")
    assert prepare_dataset(archive, tmp_path / "cache").splits["train"].pictures == 2


@pytest.mark.parametrize(
    "name", ["../x.txt", "a\\..\\..\\x.txt", "{tmp}/x.txt", "C:/x.txt", "a/C:x"]
)
def test_convert_dataset_rejects_entry_outside_archive(name, tmp_path):
    archive = write_archive(tmp_path / "data.zip", ENTRIES | {name.format(tmp=tmp_path): "x"})
    with pytest.raises(UserError, match="leads out of the archive"):
        convert_dataset(archive, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [archive]


def test_convert_dataset_does_not_create_links(tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = stat.S_IFLNK << 16
    archive = write_archive(tmp_path / "data.zip", {link: str(tmp_path), "link/x": ""} | ENTRIES)
    assert read_contents(convert_dataset(archive, tmp_path / "out")) == EXPECTED
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    "limit", ["MAX_ARCHIVE_ENTRIES", "MAX_ARCHIVE_BYTES", "MAX_DIRECTORY_DEPTH"]
)
def test_convert_dataset_enforces_archive_limits(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(UserError, match=r"data\.zip: .*limit of 1\b"):
        convert_dataset(write_archive(tmp_path / "data.zip", ENTRIES), tmp_path / "out")


@pytest.mark.parametrize(("size", "message"), [(2**31, "past the limit"), (10, "corrupt")])
def test_convert_dataset_rejects_extreme_or_false_expanded_size(size, message, tmp_path):
    archive = write_archive(tmp_path / "data.zip", {"zeros.txt": bytes(2**20)})
    data = bytearray(archive.read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, size)
    archive.write_bytes(data)
    with pytest.raises(UserError, match=message):
        convert_dataset(archive, tmp_path / "out")


def test_convert_dataset_names_archive_in_errors(tmp_path):
    archive = write_archive(tmp_path / "data.zip", ENTRIES, zipfile.ZIP_BZIP2)
    with pytest.raises(UserError, match=r"data\.zip: .*another method than deflate"):
        convert_dataset(archive, tmp_path / "out")
    write_archive(archive, ENTRIES | {"export/train/a.xml": "<annotation><object>"})
    with pytest.raises(UserError, match=r"data\.zip: export/train/a\.xml"):
        convert_dataset(archive, tmp_path / "out")
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"data\.zip is corrupt or incomplete"):
        convert_dataset(archive, tmp_path / "out")


def test_convert_dataset_does_not_extract_unrelated_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARCHIVE_BYTES", 2**16)
    archive = write_archive(tmp_path / "data.zip", ENTRIES | {"run.log": bytes(2**20)})
    assert read_contents(convert_dataset(archive, tmp_path / "out")) == EXPECTED


def test_convert_dataset_does_not_take_archived_directory_for_split(tmp_path):
    archive = write_archive(tmp_path / "test.zip", create_entries("a", "test/"))
    dataset = convert_dataset(archive, tmp_path / "out")
    assert read_contents(dataset) == {"train": EXPECTED["train"]}


def test_convert_dataset_names_unread_archive_if_labels_are_missing(tmp_path):
    write_archive(tmp_path / "raw/labels.zip", {"a.xml": Scene("a").to_voc()})
    with pytest.raises(UserError, match=r"Extract labels\.zip"):
        convert_dataset(write_files(tmp_path / "raw", {"a.jpg": Scene("a")}), tmp_path / "out")
