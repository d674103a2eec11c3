"""Draws detections on images."""

import colorsys
import functools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ctx_tf.images.fonts import load_font
from ctx_tf.structures.detections import Detections
from ctx_tf.structures.masks import compute_mask_patch

_MASK_OPACITY = 110
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

type Color = tuple[int, int, int]


def get_class_color(label: int) -> Color:
    """Returns a label's fixed color. Consecutive labels get distant hues."""
    hue = (label - 1) * _GOLDEN_RATIO % 1
    value = (1.0, 0.85, 0.7)[(label - 1) // 8 % 3]
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.85, value))
    return red, green, blue


def draw_detections(
    image: Image.Image,
    detections: Detections,
    classes: Sequence[str],
    *,
    show_scores: bool = True,
) -> Image.Image:
    """Returns an RGB copy of an upright image with all of `detections` drawn on it."""
    canvas = image.convert("RGB")
    draw = ImageDraw.Draw(canvas)
    scale = math.sqrt(canvas.width * canvas.height)
    line_width, font_size = max(1, round(scale / 280)), max(12, round(scale / 42))
    # Higher scores are drawn later, and labels after all boxes, so that they are on top.
    order = range(len(detections.labels))[::-1]
    colors = [get_class_color(int(label)) for label in detections.labels]

    if detections.masks is not None:
        for i in order:
            _draw_mask(canvas, detections.masks[i], detections.boxes[i], colors[i])
    for i in order:
        top, left, bottom, right = (round(float(side)) for side in detections.boxes[i])
        corners = (left, top, max(left, right - 1), max(top, bottom - 1))
        draw.rectangle(corners, outline=colors[i], width=line_width)
    for i in order:
        name = " ".join(classes[detections.labels[i] - 1].split())
        text = f"{name} {detections.scores[i]:.2f}" if show_scores else name
        font = load_font(name, font_size)
        _draw_label(canvas, text, font, detections.boxes[i], colors[i])
    return canvas


def _draw_mask(canvas: Image.Image, mask: np.ndarray, box: np.ndarray, color: Color) -> None:
    top, left, patch = compute_mask_patch(mask, box, canvas.height, canvas.width)
    if patch.size:
        canvas.paste(color, (left, top), Image.fromarray(patch * np.uint8(_MASK_OPACITY)))


def _draw_label(
    canvas: Image.Image, text: str, font: ImageFont.FreeTypeFont, box: np.ndarray, color: Color
) -> None:
    """Draws `text` above `box`, shifted as needed to stay inside the image."""
    glyphs = _render_text(text, font)
    left = max(0, min(round(float(box[1])), canvas.width - glyphs.width))
    top = max(0, round(float(box[0])) - glyphs.height)
    is_light = np.dot(color, (0.299, 0.587, 0.114)) > 130
    canvas.paste(color, (left, top, left + glyphs.width, top + glyphs.height))
    canvas.paste("black" if is_light else "white", (left, top), glyphs)


# Text rendering dominates the drawing time, and the same labels recur across images.
@functools.lru_cache(maxsize=1024)
def _render_text(text: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    margin = round(font.size / 5)
    size = (math.ceil(font.getlength(text)) + 2 * margin, round(font.size) + 2 * margin)
    glyphs = Image.new("L", size)
    ImageDraw.Draw(glyphs).text((margin, size[1] / 2), text, fill=255, font=font, anchor="lm")
    return glyphs
