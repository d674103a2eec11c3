from ctx_tf.utils.directory_walk import walk_directory
from tests.data.sources import write_files


def list_names(root, **options):
    return [path.relative_to(root).as_posix() for path in walk_directory(root, **options)]


def test_walk_directory_skips_metadata_and_recorded_outputs(tmp_path):
    names = ["b.jpg", "a/c.jpg", ".git/x", "Thumbs.db", "drawn/.ctx-tf-drawn", "drawn/d.jpg"]
    names += ["out/images/e.jpg", "out/images/own.jpg", "out/labels/f.jpg"]
    write_files(tmp_path, dict.fromkeys(names, "") | {".ctx-tf-eval.json": "corrupt"})
    write_files(tmp_path, {"out/.ctx-tf-predict.json": {"images/e.jpg": ""}})
    assert list_names(tmp_path) == ["a/c.jpg", "b.jpg", "out/images/own.jpg", "out/labels/f.jpg"]
    assert list_names(tmp_path / "drawn") == ["d.jpg"]


def test_walk_directory_follows_links_as_requested(tmp_path):
    write_files(tmp_path, {"b/x.jpg": ""})
    for link, target in {"a": "b", "b/up": "..", "broken.jpg": "missing"}.items():
        (tmp_path / link).symlink_to(target)
    assert list_names(tmp_path) == ["a/x.jpg", "b/x.jpg"]
    assert list_names(tmp_path, visit_once=True, include_broken_links=True) == [
        "b/x.jpg",
        "broken.jpg",
    ]
