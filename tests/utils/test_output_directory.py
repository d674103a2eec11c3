import json

import pytest

from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import hash_file
from ctx_tf.utils.output_directory import OutputDirectory


def write_run(directory, *names, text="ours"):
    with OutputDirectory(directory, "predict").replace_files() as stage:
        for name in names:
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).write_text(text)


def read_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def test_replace_files_removes_the_previous_run_and_keeps_foreign_files(tmp_path):
    write_run(tmp_path, "a.json", "drawn/old/b.jpg", "drawn/edited.jpg")
    (tmp_path / "drawn" / "edited.jpg").write_text("edited")
    (tmp_path / "notes.txt").write_text("theirs")
    write_run(tmp_path, "a.json", text="new")
    assert read_files(tmp_path) == {
        "a.json": "new",
        "drawn/edited.jpg": "edited",
        "notes.txt": "theirs",
    }
    assert not (tmp_path / "drawn" / "old").exists()


def test_replace_files_changes_nothing_if_a_foreign_file_is_in_the_way(tmp_path):
    write_run(tmp_path, "a.json")
    (tmp_path / "report.html").write_text("theirs")
    with pytest.raises(UserError, match=r"report\.html would be overwritten"):
        write_run(tmp_path, "a.json", "report.html", text="new")
    assert read_files(tmp_path) == {"a.json": "ours", "report.html": "theirs"}


def test_replace_files_deletes_nothing_outside_the_directory(tmp_path):
    (tmp_path / "out").mkdir()
    (outside := tmp_path / "outside.txt").write_text("theirs")
    manifest = json.dumps({"../outside.txt": hash_file(outside)})
    (tmp_path / "out" / ".ctx-tf-predict.json").write_text(manifest)
    write_run(tmp_path / "out", "a.json")
    assert outside.read_text() == "theirs"
