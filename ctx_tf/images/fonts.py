"""Selection of a font that has glyphs for a class name."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from PIL import ImageFont

_SCORE_CHARACTERS = "0123456789."
_STYLE_NAMES = ("bold", "italic", "oblique", "light", "thin", "black", "condensed", "mono")


def load_font(text: str, size: int) -> ImageFont.FreeTypeFont:
    """Returns Pillow's own font for ASCII, and otherwise the font that covers `text` best."""
    return _open_font(None if text.isascii() else _find_font_file(text), size)


@functools.lru_cache(maxsize=64)
def _open_font(path: str | None, size: int) -> ImageFont.FreeTypeFont:
    if path is None:
        return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
    return ImageFont.truetype(path, size)


@functools.cache
def _find_font_file(text: str) -> str | None:
    """Returns the first font with the fewest missing glyphs of `text`, and then of a score."""
    from matplotlib.ft2font import FT2Font  # Slow to import.

    best_path, best_missing_counts = None, (len(text) + 1, 0)
    for path in _iterate_font_files():
        try:
            font = FT2Font(path)
        except OSError, RuntimeError:  # A corrupt or unreadable font file.
            continue
        missing_counts = (
            sum(not font.get_char_index(ord(character)) for character in text),
            sum(not font.get_char_index(ord(character)) for character in _SCORE_CHARACTERS),
        )
        if font.scalable and missing_counts < best_missing_counts:
            best_path, best_missing_counts = path, missing_counts
        if not any(best_missing_counts):
            break
    return best_path


def _iterate_font_files() -> Iterator[str]:
    """Yields Matplotlib's DejaVu Sans, then the installed fonts, regular sans-serif ones first."""
    import matplotlib

    yield str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))

    from matplotlib import font_manager  # Its first import on a machine indexes every font.

    def compute_rank(path: str) -> tuple[bool, bool, str]:
        name = Path(path).name.lower()
        return any(style in name for style in _STYLE_NAMES), "sans" not in name, path

    # Matplotlib's cached index would lack the fonts that were installed after it was built.
    paths = sorted(font_manager.findSystemFonts(), key=compute_rank)
    # LastResort maps every character to a placeholder.
    yield from (path for path in paths if "lastresort" not in Path(path).name.lower())
