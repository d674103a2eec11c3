"""Ways in which editors and operating systems save the same text."""

import pytest

ENCODERS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "blank_lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "trailing_spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no_final_newline": lambda text: text.rstrip().encode(),
}
parametrize_encoders = pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
