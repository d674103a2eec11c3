"""Writers of small raw datasets, from each format's specification, and readers of the results."""

import dataclasses
import io
import json
import zlib
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from ctx_tf.data.conversion.converter import convert_dataset
from ctx_tf.data.records import read_split

# The inverse of each EXIF orientation, from the EXIF standard's table of rows and columns.
STORED_FROM_UPRIGHT = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, 1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@dataclasses.dataclass
class Scene:
    """Objects are (name, xmin, ymin, xmax, ymax), drawn white on a dark background."""

    name: str
    objects: list = dataclasses.field(default_factory=lambda: [("cat", 8, 4, 24, 20)])
    width: int = 64
    height: int = 48

    def render_pixels(self):
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        pixels = random.integers(0, 30, (self.height, self.width, 1), np.uint8).repeat(3, axis=2)
        for _, *box in self.objects:
            xmin, ymin, xmax, ymax = (max(0, round(value)) for value in box)
            pixels[ymin:ymax, xmin:xmax] = 255
        return pixels

    def encode_image(self, kind="JPEG", mode="RGB", orientation=1):
        pixels = np.ascontiguousarray(STORED_FROM_UPRIGHT[orientation](self.render_pixels()))
        if mode == "I;16":
            image = Image.fromarray(pixels[..., 0].astype(np.uint16) * 257)
        else:
            image = Image.fromarray(pixels).convert(mode, dither=Image.Dither.NONE)
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = io.BytesIO()
        options = {"exif": exif} if orientation != 1 else {}
        image.save(data, kind, **options, **({"quality": 95} if kind in ("JPEG", "WEBP") else {}))
        return data.getvalue()

    def to_voc(self, file_name=None, size=None):
        width, height = size or (self.width, self.height)
        objects = "".join(
            f"<object>\n<name>{escape(name)}</name>\n<bndbox><xmin>{xmin + 1}</xmin>"
            f"<ymin>{ymin + 1}</ymin><xmax>{xmax}</xmax><ymax>{ymax}</ymax></bndbox>\n</object>\n"
            for name, xmin, ymin, xmax, ymax in self.objects
        )
        return (
            f"<annotation>\n<filename>{escape(file_name or self.name + '.jpg')}</filename>\n"
            f"<size><width>{width}</width><height>{height}</height></size>\n{objects}</annotation>\n"
        )

    def to_yolo(self, classes=("cat", "dog"), polygons=False):
        rows = []
        for name, xmin, ymin, xmax, ymax in self.objects:
            values = [(xmin + xmax) / 2, (ymin + ymax) / 2, xmax - xmin, ymax - ymin]
            if polygons:
                values = [xmin, ymin, xmax, ymin, xmax, ymax, xmin, ymax]
            fractions = np.reshape(values, (-1, 2)) / (self.width, self.height)
            rows.append(f"{classes.index(name)} " + " ".join(f"{v:.6f}" for v in fractions.flat))
        return "".join(f"{row}\n" for row in rows)

    def to_labelme(self, **fields):
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": [[xmax, ymin], [xmin, ymax]]}
            for name, xmin, ymin, xmax, ymax in self.objects
        ]
        size = {"imageWidth": self.width, "imageHeight": self.height}
        return {"shapes": shapes, "imagePath": f"{self.name}.jpg", **size, **fields}


def create_coco(scenes, ids=None, prefix=""):
    ids = ids or {"cat": 1, "dog": 2}
    images, annotations = [], []
    for image_id, scene in enumerate(scenes):
        size = {"width": scene.width, "height": scene.height}
        images.append({"id": image_id, "file_name": f"{prefix}{scene.name}.jpg", **size})
        for name, xmin, ymin, xmax, ymax in scene.objects:
            box = [xmin, ymin, xmax - xmin, ymax - ymin]
            annotations.append(
                {"id": 0, "image_id": image_id, "category_id": ids[name], "bbox": box}
            )
    categories = [{"id": category_id, "name": name} for name, category_id in ids.items()]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_files(root, files):
    """Values are bytes, text, JSON documents, or scenes to write as JPEG."""
    for name, content in files.items():
        if isinstance(content, Scene):
            content = content.encode_image()
        elif isinstance(content, dict | list):
            content = json.dumps(content)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def convert_files(tmp_path, files):
    return convert_dataset(write_files(tmp_path / "raw", files), tmp_path / "out")


def create_flat_voc(scenes, directory=""):
    return {f"{directory}{s.name}.jpg": s for s in scenes} | {
        f"{directory}{s.name}.xml": s.to_voc() for s in scenes
    }


def read_records(dataset):
    return [record for split in dataset.splits for record in read_split(dataset, split)]


def get_objects(dataset, record):
    """Returns a record's objects in the form of `Scene.objects`, rounded to 0.01 px."""
    boxes = record.boxes[:, [1, 0, 3, 2]].astype(float).round(2).tolist()
    return [(dataset.classes[i - 1], *box) for i, box in zip(record.labels, boxes, strict=True)]


def read_contents(dataset):
    """Returns {split: {image stem: objects}}."""
    return {
        split: {
            record.file_name.rpartition(".")[0]: get_objects(dataset, record)
            for record in read_split(dataset, split)
        }
        for split in dataset.splits
    }


def create_expected_contents(**splits):
    return {split: {s.name: s.objects for s in scenes} for split, scenes in splits.items()}


def read_log_entries(dataset, key):
    """Returns the cause and the file of each manifest entry under `key`: repairs or omissions."""
    entries = json.loads((dataset.path / "dataset.json").read_text(encoding="utf-8"))[key]
    return [(entry["cause"], entry["file"]) for entry in entries]


A = Scene("a", [("cat", 8, 4, 24, 20), ("dog", 30, 10, 60, 40)])
B = Scene("b", [("dog", 2, 2, 12, 12)])
C = Scene("c", [("cat", 20, 20, 40, 44)])
D = Scene("d", [("dog", 1, 5, 33, 25)])
EMPTY = Scene("empty", [])


def create_images(directory, *scenes):
    return {f"{directory}/{scene.name}.jpg": scene for scene in scenes}


def create_yolo(image_directory, labels, *scenes):
    return create_images(image_directory, *scenes) | {
        f"{labels}/{s.name}.txt": s.to_yolo() for s in scenes
    }


def create_voc(root, *scenes):
    annotations = {f"{root}/Annotations/{scene.name}.xml": scene.to_voc() for scene in scenes}
    return create_images(f"{root}/JPEGImages", *scenes) | annotations


def encode_png(pixels):
    data = io.BytesIO()
    Image.fromarray(pixels).save(data, "PNG")
    return data.getvalue()


def edit_entry(document, key, index, **fields):
    document[key][index].update(fields)
    return document


def read_objects_by_image(dataset):
    """Returns {image stem: objects} over all splits."""
    return {
        stem: entry for split in read_contents(dataset).values() for stem, entry in split.items()
    }


def create_expected_objects(*scenes):
    return {scene.name: scene.objects for scene in scenes}
