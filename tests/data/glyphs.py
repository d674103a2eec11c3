"""Generated images of shapes and characters, with varied colors, sizes and backgrounds."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ctx_tf.data.records import Record

_ARROW = [(0, 35), (55, 35), (55, 0), (99, 50), (55, 99), (55, 65), (0, 65)]
_ARROW_ANGLES = {"right": 0, "up": 90, "left": 180, "down": 270}


def draw_glyph(name, generator):
    """Returns a mask. `name` is an arrow's direction, "any" for a random one, "disc", or text."""
    mask = Image.new("L", (100, 100))
    if name in _ARROW_ANGLES or name == "any":
        ImageDraw.Draw(mask).polygon(_ARROW, fill=255)
        mask = mask.rotate(_ARROW_ANGLES.get(name, generator.uniform(0, 360)), expand=True)
    elif name == "disc":
        ImageDraw.Draw(mask).ellipse((0, 0, 99, 99), fill=255)
    else:
        ImageDraw.Draw(mask).text((20, 0), name, fill=255, font=ImageFont.load_default(70))
    mask = mask.rotate(generator.uniform(-12, 12), expand=True)
    return mask.crop(mask.getbbox())


def generate_records(glyphs, image_count, max_objects=3, seed=0, noise=12, sides=(16, 60)):
    """Label i is `glyphs[i - 1]`. Each object has a column of the image, in random order."""
    generator = np.random.default_rng(seed)
    for index in range(image_count):
        colors = generator.integers(0, 256, (generator.integers(2, 9),) * 2 + (3,), np.uint8)
        pixels = np.asarray(Image.fromarray(colors).resize((192, 192)), float)[:128]
        pixels += generator.normal(0, noise, (128, 192, 1))
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        labels = generator.integers(1, len(glyphs) + 1, generator.integers(1, max_objects + 1))
        boxes = []
        for label, column in zip(labels, generator.permutation(3), strict=False):
            height, width = (generator.uniform(*sides) * generator.uniform(0.7, 1, 2)).astype(int)
            top, left = generator.integers(128 - height), generator.integers(64 - width)
            left += 64 * column
            mask = draw_glyph(glyphs[label - 1], generator).resize((width, height))
            image.paste(tuple(generator.integers(0, 256, 3).tolist()), (left, top), mask)
            boxes.append([top, left, top + height, left + width])
        yield build_record(image, boxes, labels, index)


def build_record(image, boxes, labels, index=0):
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=85)
    flags = np.zeros(len(labels), bool)
    return Record(
        source_id=index,
        image_id=index,
        file_name=f"{index}.jpg",
        height=image.height,
        width=image.width,
        encoded=encoded.getvalue(),
        boxes=np.reshape(boxes, (-1, 4)).astype(np.float32),
        labels=np.array(labels, int),
        areas=np.ones(len(labels)),
        crowd=flags,
        difficult=flags,
        masks=[None] * len(labels),
    )
