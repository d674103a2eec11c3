"""The annotation files of each label format.

No format stores scores or names a split: the labels are ground truth once they are corrected.
"""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import yaml

from ctx_tf.serving.export.metadata import ModelMetadata
from ctx_tf.structures.polygons import compute_area, extend_to_box, join_polygons
from ctx_tf.utils.errors import UserError

_SUBSET = "default"  # CVAT's name for images of no split.
_LABELME_VERSION = "5.0.0"  # The version whose keys are written.
_PIXEL_DECIMALS = 2


class LabelledObject(NamedTuple):
    class_index: int  # From 0.
    xyxy: np.ndarray  # [4], in pixels
    polygons: list[np.ndarray]  # Each [P, 2], as x, y. Empty without a mask or for an empty one.


@dataclasses.dataclass(frozen=True)
class LabelledImage:
    path: Path
    height: int
    width: int
    objects: list[LabelledObject]
    has_masks: bool


class LabelFormat(NamedTuple):
    image_directory: str  # Relative to the dataset's root.
    write_annotations: Callable[[Path, Sequence[LabelledImage], ModelMetadata], None]


def _write_coco(root: Path, images: Sequence[LabelledImage], metadata: ModelMetadata) -> None:
    # Labelling tools need distinct integer ids, and some treat 0 as "no class". The classes of a
    # model that was trained on several datasets may share an id.
    category_ids: Sequence[int | str] = metadata.category_ids
    if len({x for x in category_ids if isinstance(x, int) and x > 0}) < len(category_ids):
        category_ids = range(1, len(category_ids) + 1)
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, start=1):
        for class_index, xyxy, polygons in image.objects:
            size = xyxy[2:] - xyxy[:2]
            area = sum(map(compute_area, polygons)) if polygons else size.prod()
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": category_ids[class_index],
                "bbox": _round_pixels([*xyxy[:2], *size]),
                "area": _round_pixels(area),
                "iscrowd": 0,
                "segmentation": [_round_pixels(polygon.ravel()) for polygon in polygons],
            }
            annotations.append(annotation)
    document = {
        "info": {"description": "Pre-labels written by ctx-tf"},
        "licenses": [],
        "categories": [
            {"id": category_id, "name": name, "supercategory": ""}
            for category_id, name in zip(category_ids, metadata.classes, strict=True)
        ],
        "images": [
            {"id": index, "file_name": x.path.name, "height": x.height, "width": x.width}
            for index, x in enumerate(images, start=1)
        ],
        "annotations": annotations,
    }
    _write_lines(root / "annotations" / f"instances_{_SUBSET}.json", [json.dumps(document)])


def _write_yolo(root: Path, images: Sequence[LabelledImage], metadata: ModelMetadata) -> None:
    for image in images:
        rows = []
        for class_index, xyxy, polygons in image.objects:
            if not image.has_masks:
                points = np.array([(xyxy[:2] + xyxy[2:]) / 2, xyxy[2:] - xyxy[:2]])
            elif polygons:
                points = join_polygons(extend_to_box(polygons, xyxy))
            else:  # Ultralytics does not accept boxes among polygons.
                points = xyxy[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
            fractions = (points / [image.width, image.height]).clip(0, 1).ravel()
            rows.append(" ".join([str(class_index), *(f"{value:.6f}" for value in fractions)]))
        _write_lines(root / "labels" / f"{image.path.stem}.txt", rows)
    # Ultralytics requires both splits. Without `path`, they are relative to this file.
    config = {"train": "images", "val": "images", "names": dict(enumerate(metadata.classes))}
    config_text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
    _write_lines(root / "data.yaml", [config_text.rstrip()])
    _write_lines(root / "classes.txt", metadata.classes)


def _write_voc(root: Path, images: Sequence[LabelledImage], metadata: ModelMetadata) -> None:
    for image in images:
        annotation = ElementTree.Element("annotation")
        _add_elements(annotation, {"folder": image.path.parent.name, "filename": image.path.name})
        _add_elements(
            annotation,
            {"size": {"width": image.width, "height": image.height, "depth": 3}, "segmented": 0},
        )
        for class_index, xyxy, polygons in image.objects:
            # Corners are inclusive pixel indices from 1.
            xmax, ymax = high = np.maximum(xyxy[2:].round().astype(int), 1)
            xmin, ymin = np.minimum(xyxy[:2].round().astype(int) + 1, high)
            fields = {
                "name": metadata.classes[class_index],
                "pose": "Unspecified",
                "truncated": 0,
                "difficult": 0,
                "bndbox": {"xmin": xmin, "ymin": ymin, "xmax": xmax, "ymax": ymax},
            }
            if polygons:  # Roboflow's extension of the format.
                fields["polygon"] = {
                    f"{axis}{number}": value
                    for number, point in enumerate(_round_pixels(join_polygons(polygons)), start=1)
                    for axis, value in zip("xy", point, strict=True)
                }
            _add_elements(annotation, {"object": fields})
        ElementTree.indent(annotation)
        text = ElementTree.tostring(annotation, encoding="unicode")
        _write_lines(root / "Annotations" / f"{image.path.stem}.xml", [text])
    _write_lines(root / "ImageSets" / "Main" / f"{_SUBSET}.txt", [x.path.stem for x in images])
    _write_lines(root / "labelmap.txt", [f"{name}:::" for name in metadata.classes])


def _add_elements(parent: ElementTree.Element, fields: dict[str, Any]) -> None:
    for tag, value in fields.items():
        element = ElementTree.SubElement(parent, tag)
        if isinstance(value, dict):
            _add_elements(element, value)
        else:
            element.text = str(value)


def _write_labelme(root: Path, images: Sequence[LabelledImage], metadata: ModelMetadata) -> None:
    for image in images:
        shapes = []
        for number, (class_index, xyxy, polygons) in enumerate(image.objects, start=1):
            shapes += [
                {
                    "label": metadata.classes[class_index],
                    "points": _round_pixels(points),
                    "group_id": number if len(polygons) > 1 else None,
                    "shape_type": "polygon" if polygons else "rectangle",
                    "flags": {},
                }
                for points in (extend_to_box(polygons, xyxy) if polygons else [xyxy.reshape(2, 2)])
            ]
        document: dict[str, Any] = {
            "version": _LABELME_VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": image.path.name,
            "imageData": None,
            "imageHeight": image.height,
            "imageWidth": image.width,
        }
        _write_lines(root / f"{image.path.stem}.json", [json.dumps(document, indent=2)])


def _round_pixels(values: Any) -> Any:
    return np.round(values, _PIXEL_DECIMALS).tolist()


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


_FORMATS = {
    "coco": LabelFormat(f"images/{_SUBSET}", _write_coco),
    "yolo": LabelFormat("images", _write_yolo),
    "voc": LabelFormat("JPEGImages", _write_voc),
    "labelme": LabelFormat(".", _write_labelme),
}


def get_label_format(name: str) -> LabelFormat:
    if name not in _FORMATS:
        raise UserError(f"labels must be one of {', '.join(_FORMATS)}; got {name!r}.")
    return _FORMATS[name]
