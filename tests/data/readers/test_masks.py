import io

import numpy as np
import pytest
from PIL import Image

from ctx_tf.data.conversion.readers.mask_files import find_mask_files
from ctx_tf.data.conversion.source import Source
from ctx_tf.structures.mask_codec import rle_to_array
from ctx_tf.utils.errors import UserError
from tests.data.readers.reading import ReadResult
from tests.data.sources import (
    EMPTY,
    A,
    B,
    Scene,
    convert_files,
    create_coco,
    create_images,
    edit_entry,
    encode_png,
    read_objects_by_image,
    write_files,
)

BOXES = [entry[1:] for entry in A.objects]
OBJECTS = [("object", *box) for box in BOXES]


def draw_mask(values, boxes=BOXES, dtype=np.uint8, background=0):
    mask = np.full((48, 64, *np.shape(values[0])), background, dtype)
    for value, (xmin, ymin, xmax, ymax) in zip(values, boxes, strict=True):
        mask[ymin:ymax, xmin:xmax] = value
    return mask


def encode_palette_png(indices):
    image, data = Image.fromarray(indices), io.BytesIO()
    image.putpalette([0, 0, 0] + [200, 0, 0] * 255)  # Only the indices tell objects apart.
    image.save(data, "PNG")
    return data.getvalue()


def read_mask(tmp_path, mask, format_name=None):
    content = mask if isinstance(mask, bytes) else encode_png(mask)
    return ReadResult(tmp_path, {"images/a.jpg": A, "masks/a.png": content}, format_name)


MASK = encode_png(draw_mask([1, 2]))
COCO = edit_entry(create_coco([A]), "images", 0, file_name="label/1.png")
FIRST, SECOND = (encode_png(draw_mask([255], [box])) for box in BOXES)


def test_read_instance_masks_reads_penn_fudan_layout(tmp_path):
    files = {f"PNGImages/{s.name}.png": s.encode_image("PNG") for s in (A, EMPTY)}
    files |= {"PedMasks/a_mask.png": MASK, "PedMasks/absent_mask.png": MASK}
    files["PedMasks/empty_mask.png"] = encode_png(draw_mask([0, 0]))
    files["Annotation/a.txt"] = "# Compatible with PASCAL Annotation Version 1.00\n"
    assert read_objects_by_image(convert_files(tmp_path, files)) == {"a": OBJECTS, "empty": []}


@pytest.mark.parametrize(
    "mask",
    [
        draw_mask([1, 2]),
        draw_mask([128, 255]),
        draw_mask([256, 257], dtype=np.uint16),
        draw_mask([(0, 9, 0), (9, 0, 0)]),
        draw_mask([(0, 0, 0), (9, 0, 0)], background=255),
        draw_mask([(1, 1, 1, 255), (2, 2, 2, 255)], background=(9, 9, 9, 0)),
        encode_palette_png(draw_mask([255, 1, 2], [(6, 2, 26, 22), *BOXES])),
    ],
    ids=["ids", "gray_steps", "16_bit", "color", "white_background", "alpha", "palette_with_void"],
)
def test_read_instance_masks_reads_encodings(tmp_path, mask):
    result = read_mask(tmp_path, mask)
    assert sorted(result.objects["a"]) == OBJECTS
    for instance in result.instances["a"]:
        np.testing.assert_array_equal(rle_to_array(instance.rle), draw_mask([1], [instance.box]))


@pytest.mark.parametrize(
    ("image_path", "masks"),
    [
        ("a.jpg", {"a_mask.png": MASK}),
        ("images/a.jpg", {"targets/a.png": MASK}),
        ("a_img.jpg", {"a_masks.png": MASK}),
        ("img_7.jpg", {"mask_7.png": MASK}),
        ("train_images/a.jpg", {"train_labels/a.png": MASK}),
        ("JPEGImages/clip/a.jpg", {"Annotations/clip/a.png": MASK}),
        ("images/a.jpg", {"masks/a.jpg.png": MASK}),
        ("images/a.jpg", {"masks/a_0.png": FIRST, "masks/a_1.png": SECOND}),
        ("images/a.jpg", {"masks/a/0.png": FIRST, "masks/a/1.png": SECOND}),
        ("9f3c/images/9f3c.jpg", {"9f3c/masks/0a1b2c.png": FIRST, "9f3c/masks/77e.png": SECOND}),
    ],
)
def test_find_mask_files_pairs_layouts(tmp_path, image_path, masks):
    result = ReadResult(tmp_path, {image_path: A} | masks)
    assert (list(result.objects.values()), result.omissions) == ([OBJECTS], [])


def test_find_mask_files_separates_equal_names_by_split(tmp_path):
    files = {"images/train/a.jpg": A, "images/val/a.jpg": B}
    files |= {"masks/train/a.png": MASK, "masks/val/a.png": FIRST}
    samples = ReadResult(tmp_path, files).labels.samples
    assert {sample.split: len(sample.instances) for sample in samples} == {"train": 2, "val": 1}


def test_find_mask_files_ignores_photographs_of_face_masks(tmp_path):
    directories = ("mask", "no_mask", "with_mask", "other")
    files = {f"{name}/1.png": Scene(name).encode_image("PNG") for name in directories[::3]}
    files |= {f"{name}/1.png": FIRST for name in directories[1:3]}
    assert find_mask_files(Source(write_files(tmp_path, files))) == {}


def test_read_labels_never_takes_masks_as_images_of_other_formats(tmp_path):
    files = {"a.jpg": A, "a.txt": A.to_yolo(), "classes.txt": "cat\ndog", "a_mask.png": MASK}
    assert ReadResult(tmp_path, files).objects == {"a": A.objects}


@pytest.mark.parametrize(
    "masks",
    [
        {"masks/a_cat_0.png": FIRST, "masks/a_dog_1.png": SECOND},
        {"masks/cat/a.png": FIRST, "masks/dog/a.png": SECOND},
        {
            "SegmentationObject/a.png": MASK,
            "SegmentationClass/a.png": encode_png(draw_mask([(250, 5, 5), (0, 9, 0)])),
            "labelmap.txt": "# label:color_rgb\nbackground:0,0,0::\ncat:250,5,5::\ndog:0,9,0::",
        },
    ],
)
def test_read_instance_masks_reads_classes(tmp_path, masks):
    assert ReadResult(tmp_path, create_images("images", A) | masks).objects == {"a": A.objects}


def test_read_instance_masks_keeps_occluded_object_whole(tmp_path):
    boxes = [(4, 10, 60, 20), (28, 4, 36, 40)]
    assert read_mask(tmp_path, draw_mask([1, 2], boxes)).objects["a"] == [
        ("object", *b) for b in boxes
    ]


@pytest.mark.parametrize(
    ("values", "names"), [([255, 255, 0], ["object"] * 2), ([3, 3, 5], ["3", "3", "5"])]
)
def test_read_instance_masks_rejects_binary_and_semantic_masks(tmp_path, values, names):
    boxes = [*BOXES, (2, 30, 9, 44)]
    mask = draw_mask(values, boxes)
    with pytest.raises(
        UserError, match=r"masks/a\.png: .* separate regions.*--format=semantic-masks"
    ):
        read_mask(tmp_path, mask)
    objects = read_mask(tmp_path, mask, "semantic-masks").objects["a"]
    assert objects == [(name, *box) for name, box in zip(names, boxes, strict=False)]
    assert read_mask(tmp_path, mask, "masks").objects["a"][0] == ("object", 8, 4, 60, 40)


def test_read_instance_masks_rejects_directory_named_semantic(tmp_path):
    with pytest.raises(UserError, match="its name marks it as a semantic mask"):
        ReadResult(tmp_path, {"images/a.jpg": A, "semantic_masks/a.png": MASK})


def test_read_instance_masks_rejects_anti_aliased_mask(tmp_path):
    mask = Image.fromarray(draw_mask([100, 200])).rotate(10, Image.Resampling.BILINEAR)
    with pytest.raises(UserError, match=r"masks/a\.png: .* anti-aliased"):
        read_mask(tmp_path, np.asarray(mask))


def test_read_instance_masks_reports_corrupt_and_duplicate_masks(tmp_path):
    with pytest.raises(UserError, match=r"masks/a\.png: "):
        read_mask(tmp_path, MASK[:60])
    with pytest.raises(UserError, match=r"both masks of images/a\.jpg"):
        ReadResult(tmp_path, {"gt/a.png": MASK, "masks/a.png": MASK})


@pytest.mark.parametrize("values", [[1, 255], [255, 7]])
def test_read_instance_masks_reads_isolated_void_value_as_object(tmp_path, values):
    assert sorted(read_mask(tmp_path, draw_mask(values)).objects["a"]) == OBJECTS


@pytest.mark.parametrize("directory", ["instance_masks", "SegmentationObject"])
def test_read_instance_masks_trusts_directory_named_instance(tmp_path, directory):
    files = {"images/a.jpg": A, f"{directory}/a.png": encode_png(draw_mask([1, 1]))}
    assert ReadResult(tmp_path, files).objects == {"a": [("object", 8, 4, 60, 40)]}


@pytest.mark.parametrize(
    "files",
    [
        {"img_1.png": FIRST, "mask_1.png": MASK, "xml/mask_1.xml": A.to_voc()},
        {"drawn/1.png": FIRST, "ground_truth/1.png": MASK, "ground_truth/1.xml": A.to_voc()},
        {"box/1.png": FIRST, "label/1.png": MASK, "l.json": COCO},
    ],
)
def test_read_labels_finds_labelled_image_that_resembles_mask(tmp_path, files):
    (sample,) = ReadResult(tmp_path, files).labels.samples
    assert (sample.image.read_bytes(), len(sample.instances)) == (MASK, 2)
