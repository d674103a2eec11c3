"""Measures how the CPU time of reading each annotation format grows with the image count.

    python tools/benchmark_readers.py [--images 2000 20000] [--formats csv dota]

Each dataset is generated, with two objects on each 32 x 32 image. The time covers listing the
directory, extracting a zip, format detection and reading, but not the images' conversion.
"""

import argparse
import contextlib
import gc
import io
import json
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from ctx_tf.data.conversion.archive import extract_archives
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.format_detection import read_labels
from ctx_tf.data.conversion.source import Source

type Files = dict[str, str | bytes]

_SIZE = 32
_OBJECTS = [("bolt", 2, 4, 10, 12), ("nut", 16, 14, 12, 8)]  # class, xmin, ymin, width, height


def encode_png(pixels: np.ndarray) -> bytes:
    data = io.BytesIO()
    Image.fromarray(pixels).save(data, "PNG")
    return data.getvalue()


def create_cvat_images(stems: list[str]) -> Files:
    boxes = "".join(
        f'<box label="{name}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'
        for name, x, y, w, h in _OBJECTS
    )
    size = f'width="{_SIZE}" height="{_SIZE}"'
    images = "".join(f'<image name="{stem}.png" {size}>{boxes}</image>' for stem in stems)
    return {"annotations.xml": f"<annotations>{images}</annotations>"}


def create_cvat_tracks(stems: list[str]) -> Files:
    tracks = ""
    for name, x, y, w, h in _OBJECTS:
        corners = f'xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"'
        boxes = "".join(f'<box frame="{frame}" {corners}/>' for frame in range(len(stems)))
        tracks += f'<track label="{name}">{boxes}</track>'
    return {"annotations.xml": f"<annotations>{tracks}</annotations>"}


def create_label_studio(stems: list[str]) -> Files:
    results = []
    for name, *box in _OBJECTS:
        percentages = (100 * number / _SIZE for number in box)
        value = dict(zip(("x", "y", "width", "height"), percentages, strict=True))
        results.append({"from_name": "label", "value": value | {"rectanglelabels": [name]}})
    tasks = [
        {
            "id": task_id,
            "data": {"image": f"/data/upload/1/{task_id:08x}-{stem}.png"},
            "annotations": [{"result": results}],
        }
        for task_id, stem in enumerate(stems)
    ]
    return {"export.json": json.dumps(tasks)}


def create_via(stems: list[str]) -> Files:
    regions = [
        {
            "shape_attributes": {"name": "rect", "x": x, "y": y, "width": w, "height": h},
            "region_attributes": {"label": name},
        }
        for name, x, y, w, h in _OBJECTS
    ]
    entries = {stem: {"filename": f"{stem}.png", "regions": regions} for stem in stems}
    return {"via.json": json.dumps(entries)}


def create_createml(stems: list[str]) -> Files:
    annotations = [
        {"label": name, "coordinates": {"x": x + w / 2, "y": y + h / 2, "width": w, "height": h}}
        for name, x, y, w, h in _OBJECTS
    ]
    items = [{"image": f"{stem}.png", "annotations": annotations} for stem in stems]
    return {"annotations.json": json.dumps(items)}


def create_csv(stems: list[str]) -> Files:
    rows = [",".join(map(str, [f"{stem}.png", *entry])) for stem in stems for entry in _OBJECTS]
    return {"labels.csv": "\n".join(["filename,class,x,y,w,h", *rows])}


def create_csv_with_splits(stems: list[str]) -> Files:
    rows = [f"{stem},{'train' if index % 5 else 'val'}" for index, stem in enumerate(stems)]
    return create_csv(stems) | {"splits.csv": "\n".join(["image_id,split", *rows])}


def create_dota(stems: list[str]) -> Files:
    rows = "".join(
        f"{x} {y} {x + w} {y} {x + w} {y + h} {x} {y + h} {name} 0\n"
        for name, x, y, w, h in _OBJECTS
    )
    return {f"labelTxt/{stem}.txt": rows for stem in stems}


def create_rolabelimg(stems: list[str]) -> Files:
    objects = "".join(
        f"<object><name>{name}</name><robndbox><cx>{x + w / 2}</cx><cy>{y + h / 2}</cy>"
        f"<w>{w}</w><h>{h}</h><angle>0.3</angle></robndbox></object>"
        for name, x, y, w, h in _OBJECTS
    )
    return {f"images/{stem}.xml": f"<annotation>{objects}</annotation>" for stem in stems}


def create_masks(stems: list[str]) -> Files:
    mask = np.zeros((_SIZE, _SIZE), np.uint8)
    for value, (_, x, y, w, h) in enumerate(_OBJECTS, start=1):
        mask[y : y + h, x : x + w] = value
    return dict.fromkeys((f"masks/{stem}_mask.png" for stem in stems), encode_png(mask))


_GENERATORS: dict[str, Callable[[list[str]], Files]] = {
    "cvat": create_cvat_images,
    "cvat-tracks": create_cvat_tracks,
    "label-studio": create_label_studio,
    "via": create_via,
    "createml": create_createml,
    "csv": create_csv,
    "csv-splits": create_csv_with_splits,
    "dota": create_dota,
    "rolabelimg": create_rolabelimg,
    "masks": create_masks,
    "zip": create_csv,
}


def write_dataset(directory: Path, format_name: str, image_count: int) -> None:
    stems = [f"frame_{index:06}" for index in range(image_count)]
    image = encode_png(np.zeros((_SIZE, _SIZE, 3), np.uint8))
    files = {f"images/{stem}.png": image for stem in stems} | _GENERATORS[format_name](stems)
    directory.mkdir()
    if format_name == "zip":
        with zipfile.ZipFile(directory / "dataset.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)


def measure_cpu_seconds(format_name: str, image_count: int) -> float:
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.ExitStack() as stack:
        directory = Path(temporary_directory)
        write_dataset(directory / "source", format_name, image_count)
        gc.collect()
        start = time.process_time()
        source = Source(directory / "source")
        if source.archives:
            source = stack.enter_context(extract_archives(source, directory / "output"))
        log = ConversionLog(source.root)
        _, labels = read_labels(source, log)
        seconds = time.process_time() - start
    log.raise_problems()
    object_count = sum(len(sample.instances) for sample in labels.samples)
    if object_count != image_count * len(_OBJECTS):
        raise RuntimeError(f"{format_name} gave {object_count} objects on {image_count} images.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, nargs=2, default=[2_000, 20_000])
    parser.add_argument("--formats", nargs="+", choices=_GENERATORS, default=list(_GENERATORS))
    arguments = parser.parse_args()
    small_count, large_count = arguments.images
    print(f"| Format | {small_count:,} images | {large_count:,} images | Ratio |")
    print("| --- | --- | --- | --- |")
    for format_name in arguments.formats:
        measure_cpu_seconds(format_name, 2)  # Imports are not measured.
        small, large = (measure_cpu_seconds(format_name, count) for count in arguments.images)
        ratio = large / small
        print(f"| {format_name} | {small:.2f} s | {large:.2f} s | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
