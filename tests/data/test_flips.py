import itertools

import numpy as np
import pytest
from PIL import Image

import ctx_tf
from ctx_tf.data.descriptors import HORIZONTAL, VERTICAL, Appearance, describe_records
from ctx_tf.data.flips import choose_flips
from ctx_tf.data.sampling import sample_records
from tests.data.glyphs import build_record, generate_records


def get_flips(records, classes):
    flips = choose_flips(describe_records(records, len(classes)), classes)
    return tuple(flip.is_enabled for flip in flips)


@pytest.mark.parametrize("axis", [VERTICAL, HORIZONTAL])
def test_appearance_flip_equals_appearance_of_flipped_pixels(axis):
    crops = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    expected = Appearance.from_crops(np.flip(crops, axis + 1))
    for actual, part in zip(Appearance.from_crops(crops).flip(axis), expected, strict=True):
        np.testing.assert_allclose(actual, part, atol=1e-5)


def test_gradients_ignore_polarity():
    crops = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    original, inverted = (Appearance.from_crops(x).gradients for x in (crops, 255 - crops))
    np.testing.assert_allclose(original, inverted, atol=1e-5)


@pytest.mark.parametrize(
    ("glyphs", "image_count", "expected"),
    [
        (["left", "right"], 8, (False, False)),
        (["b", "d"], 20, (False, False)),
        (["left", "right", "up", "down"], 20, (False, False)),
        # Most classes are symmetric, so only the pair reveals it.
        (["left", "right", "disc", "any", *"AHMOTVX8"], 100, (False, False)),
        (["2", "3", "4", "7"], 30, (False, False)),
        (["up", "down"], 20, (True, False)),
        (["up", "disc"], 60, (True, False)),
        (["any", "disc"], 150, (True, True)),
        (["any", "disc"], 4, (True, False)),
    ],
)
def test_choose_flips_follows_appearance(glyphs, image_count, expected):
    classes = [f"class {index}" for index in range(len(glyphs))]
    assert get_flips(generate_records(glyphs, image_count), classes) == expected


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["leftHand", "face", "Right_hand"], (False, False)),
        (["kidney-L", "kidney-R"], (False, False)),
        (["thumbs up", "thumbs down"], (True, False)),
        (["right whale", "leftover"], (True, True)),
        (["0", "1"], (True, True)),
    ],
)
def test_choose_flips_follows_names_of_classes_that_look_alike(classes, expected):
    assert get_flips(generate_records(["any"] * 2, 100), classes) == expected


def test_choose_flips_detects_classes_that_differ_by_side():
    def label_by_side(record):
        record.labels[:] = 1 + (record.boxes[:, 1] + record.boxes[:, 3] > record.width)
        return record

    records = map(label_by_side, generate_records(["disc"], 30))
    assert get_flips(records, ["first", "second"]) == (False, False)


def test_choose_flips_keeps_horizontal_flip_for_repeated_images():
    records = list(generate_records(["any", "any"], 40))
    assert get_flips(records * 2, ["first", "second"])[0]


def test_choose_flips_accepts_blank_images_and_no_objects():
    blank = build_record(Image.new("RGB", (32, 32)), [[0, 0, 32, 32], [4, 4, 5, 5]], [1, 2])
    assert get_flips([blank] * 10, ["first", "second"])[0]
    assert get_flips([build_record(Image.new("RGB", (32, 32)), [], [])], ["first"]) == (True, False)


@pytest.mark.parametrize(
    ("name", "is_overhead"), [("bccd", True), ("aerial", True), ("aquarium", False)]
)
def test_choose_flips_on_real_images(shared_data, tmp_path, name, is_overhead):
    dataset = ctx_tf.convert(shared_data / name, tmp_path / "records")
    records = itertools.islice(sample_records([dataset], ["train"], dataset.classes), 60)
    assert get_flips(records, dataset.classes) == (True, is_overhead)
