import os

import pytest

from ctx_tf.data.conversion import source_digests
from ctx_tf.data.conversion.source import Source
from ctx_tf.data.conversion.source_digests import SourceSnapshot, is_source_unchanged
from tests.data.sources import write_files

FILES = {"a.jpg": "image", "a.xml": "labels", "notes.csv": "table"}
FILES |= {"d/b.jpg": "image 2", "d/model.json": "{}", "d/params.yaml": ""}
# Computed by release 0.4.0 for FILES with a modification time of 1 second.
LEGACY_DIGESTS = {
    "stamp": "976070d3562d345259ccfa9e72a67ca17d7a7de38befb64735bbefa5911c4a07",
    "content": "9fe85efd401527c81fc4ae522bbb36571659b5487f51443768dedd88624db26a",
}


@pytest.mark.parametrize("key", LEGACY_DIGESTS)
def test_is_source_unchanged_accepts_digests_of_release_0_4_0(key, tmp_path):
    for name in FILES:
        os.utime(write_files(tmp_path, {name: FILES[name]}) / name, (1, 1))
    stored = {key: LEGACY_DIGESTS[key]}
    assert is_source_unchanged(Source(tmp_path), stored)
    assert not is_source_unchanged(Source(write_files(tmp_path, {"a.xml": "edited"})), stored)


@pytest.mark.parametrize("name", ["a.jpg", "a.xml", "notes.csv", "d/b.jpg", "new.csv"])
def test_is_source_unchanged_detects_edit(name, tmp_path):
    stored = SourceSnapshot(Source(write_files(tmp_path, FILES)), [".xml", ".csv"]).to_json((), {})
    assert is_source_unchanged(Source(write_files(tmp_path, {"train.log": "step 1"})), stored)
    assert not is_source_unchanged(Source(write_files(tmp_path, {name: "other content"})), stored)


def test_is_source_unchanged_detects_edit_at_end_of_large_annotation(tmp_path, monkeypatch):
    monkeypatch.setattr(source_digests, "_LARGE_FILE_BYTES", 1000)
    source = Source(write_files(tmp_path, {"labels.json": " " * 2**17 + "1"}))
    stored = SourceSnapshot(source, [".json"]).to_json(source.files, {})
    assert is_source_unchanged(source, stored)
    assert not is_source_unchanged(
        Source(write_files(tmp_path, {"labels.json": " " * 2**17 + "2"})), stored
    )
