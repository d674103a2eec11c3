import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from ctx_tf.data.records import Record, read_split
from ctx_tf.training import training_images
from ctx_tf.training.training_images import TrainingImages
from ctx_tf.utils.errors import UserError


def create_record(image, name, boxes, quality=90):
    encoded, count = io.BytesIO(), len(boxes)
    image.save(encoded, "JPEG", quality=quality)
    boxes, flags = np.array(boxes, np.float32).reshape(-1, 4), np.zeros(count, bool)
    objects = boxes, np.ones(count, int), np.ones(count), flags, flags, [None] * count
    return Record(0, 0, name, image.height, image.width, encoded.getvalue(), *objects)


def copy_record(record, name=None, scale=1.0, box_count=None):
    image = Image.open(io.BytesIO(record.encoded))
    image = image.resize((round(image.width * scale), round(image.height * scale)))
    boxes = (record.boxes[::-1][:box_count] * scale).round()
    return create_record(image, name or record.file_name, boxes, quality=60)


def create_frame(name, x, boxes=None):
    """A fixed camera's frame, with one small object at `x`."""
    image = Image.linear_gradient("L").resize((640, 480)).convert("RGB")
    ImageDraw.Draw(image).rectangle([x, 200, x + 6, 206], fill="red")
    return create_record(image, name, boxes or [[200, x, 207, x + 7]])


def collect_images(records):
    fingerprints = training_images._compute_fingerprints(records)
    return TrainingImages({x.digest for x in fingerprints}, fingerprints)


@pytest.fixture(scope="module")
def stored_images(scenes, tmp_path_factory):
    images, path = TrainingImages(), tmp_path_factory.mktemp("images") / "images.npz"
    images.add_splits([scenes], ["train"])
    images.save(path)
    return TrainingImages.load(path)


@pytest.mark.parametrize(
    "change",
    [{}, {"scale": 0.5}, {"scale": 1.7, "name": "other.jpg"}, {"name": "x.jpg"}, {"box_count": 0}],
)
def test_find_copies_matches_only_training_images(scenes, stored_images, change):
    for split, expected in {"train": True, "val": False}.items():
        copies = [copy_record(record, **change) for record in read_split(scenes, split)]
        assert stored_images.find_copies(copies).tolist() == [expected] * len(copies)


def test_find_copies_distinguishes_frames_of_fixed_camera():
    frames = [create_frame(f"{index}.jpg", 10 * index) for index in range(20)]
    others = [create_frame(f"{index}.jpg", 10 * index + 4) for index in range(20)]
    images = collect_images(frames)
    assert not images.find_copies(others).any()
    assert images.find_copies(copy_record(frame, "renamed.jpg") for frame in frames).all()


def test_find_copies_needs_stem_for_static_boxes():
    frames = [create_frame(f"{i}.jpg", 10 * i, [[0, 0, 50, 50]]) for i in range(24)]
    images = collect_images(frames[:20])
    assert images.find_copies(map(copy_record, frames)).tolist() == [True] * 20 + [False] * 4


def test_add_splits_decodes_no_known_image(scenes, stored_images, monkeypatch):
    monkeypatch.setattr(training_images, "compute_thumbnail", None)
    images = TrainingImages(stored_images.digests, stored_images.fingerprints)
    images.add_splits([scenes], ["train"])
    assert len(images.fingerprints) == 11


def test_decode_digests_keeps_exact_matches(scenes, stored_images):
    images = TrainingImages.decode_digests(stored_images.encode_digests())
    assert images.find_copies(read_split(scenes, "all")).tolist() == [True] * 11 + [False] * 13


@pytest.mark.parametrize("content", [b"", b"text", b"PK\x03\x04"])
def test_load_names_corrupt_file(tmp_path, content):
    (tmp_path / "images.npz").write_bytes(content)
    with pytest.raises(UserError, match=r"images\.npz is corrupt"):
        TrainingImages.load(tmp_path / "images.npz")
