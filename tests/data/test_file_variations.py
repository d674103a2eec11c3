"""Property test: random datasets in each format, with common variations, convert identically."""

import base64
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ctx_tf.data import tfrecord
from tests.data.sources import Scene, convert_files, create_coco, read_contents, read_records

CLASS_NAMES = ["cat", "traffic light", "no", "7", "Äpfel", "R&D <b>", "犬"]
ENCODINGS = [
    *[("JPEG", mode, 1) for mode in ("RGB", "L", "CMYK")],
    *[("PNG", mode, 1) for mode in ("RGB", "RGBA", "LA", "P", "I;16")],
    *[(image_format, "RGB", 1) for image_format in ("BMP", "TIFF", "WEBP")],
    *[("JPEG", "RGB", orientation) for orientation in range(2, 9)],
    *[(image_format, "RGB", 6) for image_format in ("PNG", "TIFF", "WEBP")],
]
UNRELATED_FILES = {
    "__MACOSX/._a.xml": b"\0\5",
    "train/._p0.txt": b"\0\5",
    ".DS_Store": b"\0",
    "README.txt": "Hi",
}


def sample_scene(random, name):
    width, height = random.randint(40, 70), random.randint(40, 70)
    objects = []
    for _ in range(random.choice([0, 1, 3, 3, 200]) if name != "p0" else 1):
        x, y = random.randint(-8, 4 * width - 20) / 4, random.randint(-8, 4 * height - 20) / 4
        right = min(x + random.randint(16, 80) / 4, width + 2)
        bottom = min(y + random.randint(16, 80) / 4, height + 2)
        objects.append((random.choice(CLASS_NAMES), x, y, right, bottom))
    return Scene(name, objects, width, height)


def encode_with_variations(random, text):
    text = text.replace("\n", random.choice(["\n", "\r\n", "\n\n", " \n"]))
    return (random.choice(["", "\n"]) + text).encode(random.choice(["utf-8", "utf-8-sig"]))


def sample_outdated_path(random, scene):
    directory = random.choice(["", "C:\\Users\\me\\photos\\", "/home/me/images/", "../"])
    return directory + random.choice([str, str.upper])(scene.name) + random.choice([".jpg", ".PNG"])


def sample_stated_size(random, scene):
    return random.choice([(scene.width, scene.height), (0, 0)])


def sample_image_file(random, directory, scene):
    name = f"{directory}/{scene.name}{random.choice(['.jpg', '.JPG', '.jpeg', '.png'])}"
    return {name: scene.encode_image(*random.choice(ENCODINGS))}


def create_random_coco(random, directory, scenes):
    format_id = random.choice([int, str, "id-{}".format])
    ids = dict(
        zip(CLASS_NAMES, map(format_id, random.sample(range(12), len(CLASS_NAMES))), strict=True)
    )
    document, files = create_coco(scenes, ids), {}
    for image, scene in zip(document["images"], scenes, strict=True):
        image["width"], image["height"] = sample_stated_size(random, scene)
        image.update(id=format_id(3 * image["id"]), file_name=sample_outdated_path(random, scene))
        files |= sample_image_file(random, directory, scene)
    for annotation in document["annotations"]:
        annotation["image_id"] = format_id(3 * annotation["image_id"])
    name = random.choice(
        [f"annotations/instances_{directory}.json", f"{directory}/_annotations.json"]
    )
    return files | {
        name: encode_with_variations(random, json.dumps(document, indent=1, ensure_ascii=False))
    }


def create_random_voc(random, directory, scenes):
    files = {}
    for scene in scenes:
        name = random.choice([sample_outdated_path(random, scene), "before renaming.jpg"])
        text = scene.to_voc(name, sample_stated_size(random, scene))
        files[f"{directory}/xml/{scene.name}{random.choice(['.xml', '.XML'])}"] = (
            encode_with_variations(random, text)
        )
        files |= sample_image_file(random, f"{directory}/photos", scene)
    return files


def create_random_yolo(random, directory, scenes):
    files = {
        "data.yaml": encode_with_variations(
            random, yaml.dump({"names": CLASS_NAMES}, allow_unicode=True)
        )
    }
    for scene in scenes:
        text = scene.to_yolo(CLASS_NAMES, polygons=random.random() < 0.5)
        text = text.replace(" ", random.choice([" ", "\t", "  ", ","]))
        files[f"labels/{directory}/{scene.name}.txt"] = encode_with_variations(random, text)
        files |= sample_image_file(random, f"images/{directory}", scene)
    return files


def create_random_labelme(random, directory, scenes):
    files = {}
    for scene in scenes:
        document = scene.to_labelme(imagePath=sample_outdated_path(random, scene), imageData=None)
        document["imageWidth"], document["imageHeight"] = sample_stated_size(random, scene)
        image = sample_image_file(random, directory, scene)
        if random.random() < 0.5:
            document["imageData"] = base64.b64encode(image.popitem()[1]).decode()
        text = json.dumps(document, indent=1, ensure_ascii=False)
        files |= image | {f"{directory}/{scene.name}.json": encode_with_variations(random, text)}
    return files


def create_random_tfrecords(random, directory, scenes):
    data = b""
    for scene in scenes:
        image_format, mode, _ = random.choice(ENCODINGS)
        features = {
            "image/encoded": [scene.encode_image(image_format, mode)],
            "image/filename": [f"C:\\photos\\{scene.name}.jpg".encode()],
            "image/source_id": [random.choice([b"", b"same", scene.name.encode()])],
            "image/object/class/label": [CLASS_NAMES.index(name) for name, *_ in scene.objects],
        }
        for column, side in enumerate(["xmin", "ymin", "xmax", "ymax"], start=1):
            extent = scene.width if side[0] == "x" else scene.height
            features[f"image/object/bbox/{side}"] = [o[column] / extent for o in scene.objects]
        data += tfrecord.frame_record(tfrecord.encode_example(features))
    label_map = "".join(f"item {{\n id: {i}\n name: '{n}'\n}}\n" for i, n in enumerate(CLASS_NAMES))
    return {
        f"pets_{directory}.record-00000-of-00001": data,
        "map.pbtxt": encode_with_variations(random, label_map),
    }


@pytest.mark.parametrize(
    "create_split",
    [
        create_random_coco,
        create_random_voc,
        create_random_yolo,
        create_random_labelme,
        create_random_tfrecords,
    ],
)
@settings(max_examples=12)
@given(random=st.randoms(use_true_random=True))
def test_convert_dataset_is_invariant_to_file_variations(create_split, random):
    scenes = [sample_scene(random, f"p{index}") for index in range(5)]
    scenes[3].objects = scenes[3].objects[:3] or [("cat", 1, 2, 9, 12)]
    splits = {"train": scenes[:3], "val": scenes[3:]}
    # An image that objects cover entirely would equal another of its size.
    for scene in scenes:
        scene.objects = [o for o in scene.objects if o[1] > 4 or o[2] > 4] or scene.objects[:1]
    files = UNRELATED_FILES | create_split(
        random, random.choice(["train", "Train2017"]), splits["train"]
    )
    files |= create_split(random, random.choice(["val", "valid", "validation"]), splits["val"])

    with tempfile.TemporaryDirectory() as directory:
        dataset = convert_files(Path(directory), files)
        actual, stored_records = read_contents(dataset), read_records(dataset)

    def clip_objects(s):
        return [
            (name, max(x0, 0), max(y0, 0), min(x1, s.width), min(y1, s.height))
            for name, x0, y0, x1, y1 in s.objects
        ]

    assert actual == {
        name: {s.name: clip_objects(s) for s in part} for name, part in splits.items()
    }
    for record in stored_records:
        image = Image.open(io.BytesIO(record.encoded))
        assert image.format in ("JPEG", "PNG")
        upright = scenes[int(record.file_name[1])].render_pixels()
        assert np.abs(np.asarray(image.convert("RGB"), int) - upright).max() < 60
