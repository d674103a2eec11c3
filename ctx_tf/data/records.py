"""One image with its objects, to and from a tf.train.Example with the Model Garden's keys."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ctx_tf.data import tfrecord
from ctx_tf.data.dataset import Dataset
from ctx_tf.structures.mask_codec import Rle, png_to_rle, rle_to_png
from ctx_tf.utils.errors import UserError

BOX_KEYS = [f"image/object/bbox/{side}" for side in ("ymin", "xmin", "ymax", "xmax")]


@dataclasses.dataclass(frozen=True)
class Record:
    """Boxes are ymin, xmin, ymax, xmax in pixels of the upright image. Labels run from 1."""

    source_id: int  # unique within a stored split
    image_id: int | str  # the source's own id
    file_name: str
    height: int
    width: int
    encoded: bytes  # JPEG or PNG
    boxes: np.ndarray  # [N, 4]
    labels: np.ndarray  # [N]
    areas: np.ndarray  # [N]
    crowd: np.ndarray  # [N] bool; also true for difficult objects, which evaluation ignores alike
    difficult: np.ndarray  # [N] bool
    masks: list[Rle | None]  # [N]


def read_split(
    dataset: Dataset, split: str, *, images: bool = True, masks: bool = True
) -> Iterator[Record]:
    """Yields a split's records in file order. The split "all" is every stored split in turn.

    If `images` is false, `encoded` is empty. If `masks` is false, every mask is None.
    """
    count = 0
    for path in dataset.list_files(split):
        with report_corrupt_shard(path):
            for _, data in tfrecord.read_records(path):
                count += 1
                yield _decode_record(data, images, masks)
    if count != (expected := dataset.get_split_info(split).pictures):
        raise UserError(
            f"{dataset.path} holds {count} of its {expected} {split} images. Convert again."
        )


def read_record(path: Path, offset: int) -> Record:
    """Returns the record at `offset` of a shard, without its masks."""
    with (
        report_corrupt_shard(path),
        contextlib.closing(tfrecord.read_records(path, offset)) as rows,
    ):
        return _decode_record(next(rows)[1], images=True, masks=False)


@contextlib.contextmanager
def report_corrupt_shard(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, OSError, ValueError) as error:
        raise UserError(f"{path} is corrupt: {error}. Convert again.") from error


def encode_record(record: Record, classes: Sequence[str]) -> bytes:
    size = (record.height, record.width)
    corners = (record.boxes / np.tile(size, 2)).T.tolist()
    masks = record.masks if any(record.masks) else []
    return tfrecord.encode_example(
        {
            "image/encoded": [record.encoded],
            "image/format": [b"png" if record.encoded.startswith(b"\x89PNG") else b"jpeg"],
            "image/source_id": [b"%d" % record.source_id],
            "image/original_id": [json.dumps(record.image_id).encode()],
            "image/filename": [record.file_name.encode()],
            "image/height": [record.height],
            "image/width": [record.width],
            **dict(zip(BOX_KEYS, corners, strict=True)),
            "image/object/class/label": record.labels.tolist(),
            "image/object/class/text": [classes[label - 1].encode() for label in record.labels],
            "image/object/area": record.areas.astype(float).tolist(),
            "image/object/is_crowd": record.crowd.astype(int).tolist(),
            "image/object/difficult": record.difficult.astype(int).tolist(),
            "image/object/mask": [rle_to_png(mask, *size) for mask in masks],
        }
    )


def _decode_record(data: bytes, images: bool, masks: bool) -> Record:
    features = tfrecord.decode_example(data)

    def read_column(key: str, dtype: type) -> np.ndarray:
        return np.array(list(features.get(key, ())), dtype)

    height, width = features["image/height"][0], features["image/width"][0]
    boxes = np.stack([read_column(key, float) for key in BOX_KEYS], axis=1) * np.tile(
        [height, width], 2
    )
    pngs = features.get("image/object/mask", ()) if masks else ()
    return Record(
        source_id=int(features["image/source_id"][0]),
        image_id=json.loads(features["image/original_id"][0]),
        file_name=features["image/filename"][0].decode(),
        height=height,
        width=width,
        encoded=features["image/encoded"][0] if images else b"",
        boxes=boxes.astype(np.float32),
        labels=read_column("image/object/class/label", np.int64),
        areas=read_column("image/object/area", np.float32),
        crowd=read_column("image/object/is_crowd", bool),
        difficult=read_column("image/object/difficult", bool),
        masks=[png_to_rle(png) for png in pngs] or [None] * len(boxes),
    )
