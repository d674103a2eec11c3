"""Identification of JSON and XML files from a sample of bounded size, without parsing them."""

import dataclasses
import os
import re
import sys
from pathlib import Path

from ctx_tf.data.conversion.readers.parsing import read_head

_JSON_HEAD_BYTES = 2**18
_JSON_TAIL_BYTES = 2**16
_LEADING_BYTES = b"\xef\xbb\xbf\xff\xfe \t\r\n"  # byte order marks and white space
_JSON_KEY = re.compile(rb"""["']([A-Za-z_]{1,40})["']\s*+:\s*+(\[?)""")
_JSON_LINES = re.compile(rb"\{[^\n]*\}\s*\n\{")
_XML_ROOT = re.compile(
    r"(?:[^<]++|<\?.*?\?>|<!--.*?-->|<![^>]*+>)*+<(?:[\w.-]++:)?([\w.-]++)", re.DOTALL
)


@dataclasses.dataclass(frozen=True, slots=True)
class JsonSignature:
    top_level_type: type | None  # dict or list; None if the file starts as neither
    # The keys of letters and underscores, at any depth. The key of an array is also in as "key[]".
    keys: frozenset[str]
    is_truncated: bool  # the file is small and lacks a closing bracket


def read_json_signature(path: Path) -> JsonSignature:
    """Samples the start and the end of the file. JSON Lines has no type and no keys."""
    with path.open("rb") as file:
        head = file.read(_JSON_HEAD_BYTES)
        file.seek(max(len(head), file.seek(0, os.SEEK_END) - _JSON_TAIL_BYTES))
        tail = file.read(_JSON_TAIL_BYTES)
    # Without its NUL bytes, the ASCII subset of UTF-16 equals that of UTF-8.
    sample = (head + tail).replace(b"\0", b"").lstrip(_LEADING_BYTES).rstrip()
    if _JSON_LINES.match(sample):
        return JsonSignature(None, frozenset(), is_truncated=False)
    keys = frozenset(
        sys.intern(key.decode() + suffix)
        for key, bracket in set(_JSON_KEY.findall(sample))
        for suffix in (("", "[]") if bracket else ("",))
    )
    is_truncated = not tail and not sample.endswith((b"}", b"]"))
    return JsonSignature({b"{": dict, b"[": list}.get(sample[:1]), keys, is_truncated)


def read_xml_root_tag(path: Path) -> str:
    """Returns the root tag in lower case and without its namespace, or "" if there is none."""
    match = _XML_ROOT.match(read_head(path))
    return match[1].lower() if match else ""
