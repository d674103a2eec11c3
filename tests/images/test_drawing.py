import itertools

import numpy as np
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import font_manager
from PIL import Image

from ctx_tf.images.drawing import draw_detections, get_class_color
from ctx_tf.structures.detections import Detections

GRAY = (128, 128, 128)
BOX = [50, 20, 150, 120]


def draw_box(box, size=(200, 200), name="cat", mask=None, **options):
    detections = Detections(
        np.float32([box]), np.float32([0.9]), np.int32([1]), None if mask is None else mask[None]
    )
    image = Image.new("RGB", size, GRAY)
    drawing = draw_detections(image, detections, [name], **options)
    assert image.getcolors() == [(size[0] * size[1], GRAY)]
    return np.asarray(drawing)


def find_changed_pixels(pixels):
    return (pixels != GRAY).any(-1)


def write_font(path, characters):
    """Writes a TrueType font whose i-th character is a bar of width proportional to i."""
    names = [".notdef", *(f"glyph{ord(character)}" for character in characters)]
    glyphs = {}
    for index, name in enumerate(names, start=1):
        pen = TTGlyphPen(None)
        pen.moveTo((0, 0))
        for point in [(0, 700), (300 * index, 700), (300 * index, 0)]:
            pen.lineTo(point)
        pen.closePath()
        glyphs[name] = pen.glyph()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap(dict(zip(map(ord, characters), names[1:], strict=True)))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": path.stem, "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


def test_draw_detections_outlines_box():
    pixels = draw_box(BOX)
    for y, x in [(50, 110), (149, 70), (100, 20), (100, 119)]:
        assert tuple(pixels[y, x]) == get_class_color(1)
    changed = find_changed_pixels(pixels)
    assert not (changed[55:145, 25:115].any() or changed[150:].any() or changed[:, 120:].any())


def test_draw_detections_tints_only_mask_pixels():
    mask = np.zeros((8, 8), np.float32)
    mask[:, :4] = 1
    changed = find_changed_pixels(draw_box(BOX, mask=mask))
    assert changed[55:145, 25:70].all()
    assert not changed[55:145, 70:115].any()


def test_draw_detections_scales_labels_with_minimum_size():
    def measure_label_height(side):
        changed = find_changed_pixels(draw_box([side / 2, 0, side, side], (side, side)))
        return changed[: side // 2].any(1).sum()

    assert measure_label_height(64) >= 12
    assert 0.02 < measure_label_height(2000) / 2000 < 0.05


def test_draw_detections_keeps_label_inside_image():
    def count_text_pixels(box):
        return (draw_box(box)[..., 1] > 200).sum()

    assert count_text_pixels([0, 195, 10, 200]) == count_text_pixels([100, 50, 110, 55]) > 0


def test_draw_detections_omits_scores():
    without_scores = find_changed_pixels(draw_box(BOX, show_scores=False))
    assert without_scores.sum() < find_changed_pixels(draw_box(BOX)).sum()


def test_draw_detections_renders_cyrillic_without_installed_fonts(monkeypatch):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    assert (draw_box(BOX, name="кот") != draw_box(BOX, name="пёс")).any()


def test_draw_detections_uses_installed_font_that_covers_name(monkeypatch, tmp_path):
    write_font(tmp_path / "a.ttf", "鳥")
    (tmp_path / "b.ttf").write_bytes(b"corrupt")
    write_font(tmp_path / "c.ttf", "鯨鮫")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: map(str, tmp_path.iterdir()))
    assert (draw_box(BOX, name="鯨") != draw_box(BOX, name="鮫")).any()


def test_get_class_color_separates_first_classes():
    colors = np.array([get_class_color(label) for label in range(1, 21)])
    assert min(np.abs(a - b).sum() for a, b in itertools.combinations(colors, 2)) > 40


@given(
    st.integers(1, 60),
    st.integers(1, 60),
    st.lists(st.floats(-20, 80), min_size=4, max_size=4),
    st.lists(st.integers(0, 0xD7FF).map(chr), max_size=8).map("".join),
)
def test_draw_detections_accepts_any_box_and_name(width, height, corners, name):
    box = np.sort(np.reshape(corners, (2, 2)), axis=0).ravel()
    pixels = draw_box(box, (width, height), name, np.ones((4, 4), np.float32))
    assert pixels.shape == (height, width, 3)
