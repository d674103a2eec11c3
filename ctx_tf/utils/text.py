"""Escaping of file names and class names for display."""

import re

# C0 and C1 controls except the line feed, bidirectional overrides, and the surrogates that stand
# for undecodable bytes in a file name.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replaces each character that a terminal would interpret with its backslash escape."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
