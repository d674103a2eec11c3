"""A grid of a few images of each split with their objects drawn, for checking a conversion."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ctx_tf.data.records import Record
from ctx_tf.images.decoding import open_image
from ctx_tf.images.drawing import draw_detections
from ctx_tf.structures.detections import Detections
from ctx_tf.structures.mask_codec import sample_rle

_TILE_SIZE, _TILE_MARGIN = 384, 8
_COLUMN_COUNT, _MAX_TILES = 4, 16
_MAX_MASK_SIZE = 56


class ContactSheet:
    """Draws records as they are written, so it shows what training sees."""

    def __init__(self, classes: Sequence[str], splits: Sequence[str]) -> None:
        self._classes = classes
        self._tiles: dict[str, list[Image.Image]] = {split: [] for split in splits}

    def add(self, split: str, record: Record) -> None:
        """Draws `record` if it has objects and its split still has tiles left."""
        if len(record.labels) and len(self._tiles[split]) < _MAX_TILES // len(self._tiles):
            self._tiles[split].append(_draw_tile(record, self._classes))

    def save(self, path: Path) -> None:
        tiles = [tile for split_tiles in self._tiles.values() for tile in split_tiles]
        row_count = math.ceil(len(tiles) / _COLUMN_COUNT)
        sheet = Image.new("RGB", (_COLUMN_COUNT * _TILE_SIZE, row_count * _TILE_SIZE), "white")
        for index, tile in enumerate(tiles):
            row, column = divmod(index, _COLUMN_COUNT)
            left, top = (_TILE_SIZE - tile.width) // 2, (_TILE_SIZE - tile.height) // 2
            sheet.paste(tile, (column * _TILE_SIZE + left, row * _TILE_SIZE + top))
        sheet.save(path, quality=90)


def _draw_tile(record: Record, classes: Sequence[str]) -> Image.Image:
    scale = (_TILE_SIZE - _TILE_MARGIN) / max(record.height, record.width)
    size = max(1, round(record.width * scale)), max(1, round(record.height * scale))
    image = open_image(record.encoded)
    image.draft("RGB", size)
    boxes, masks = record.boxes * scale, None
    if any(record.masks):
        mask_size = min(_MAX_MASK_SIZE, 2 * math.ceil((boxes[:, 2:] - boxes[:, :2]).max()))
        masks = np.zeros((len(boxes), mask_size, mask_size), np.float32)
        for index, rle in enumerate(record.masks):
            if rle:
                masks[index] = sample_rle(rle, record.boxes[index], mask_size)
    objects = Detections(boxes, np.ones(len(boxes)), record.labels, masks)
    return draw_detections(image.convert("RGB").resize(size), objects, classes, show_scores=False)
