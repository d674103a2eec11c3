"""Parsing of files and values. Invalid input raises `InvalidInputError`."""

import codecs
import json
import math
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ctx_tf.data.conversion.errors import InvalidInputError, raise_as_invalid_input
from ctx_tf.data.conversion.log import escape_surrogates
from ctx_tf.images import decoding
from ctx_tf.utils import limits

type ObjectHook = Callable[[dict[str, Any]], Any]

_HEAD_BYTES = 2**14
_MAX_MAGNITUDE = 1e15
_CONTROL_CHARACTERS = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f-\x9f\ufeff]")
_XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]*?encoding\s*=\s*["']([\w.-]+)["']""", re.IGNORECASE)
# Windows tools declare these encodings and write their supersets. A declaration of UTF-16 that
# is readable as ASCII comes from .NET's StringWriter, whose text was then saved as UTF-8.
_ACTUAL_ENCODINGS = {
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
    "utf-16": "utf-8",
}
_JSON_TYPE_NAMES: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}


def read_bytes(path: Path, max_bytes: int | None = None) -> bytes:
    """`max_bytes` defaults to the size limit of annotation files."""
    with raise_as_invalid_input(ValueError):
        return limits.read_bytes_within_limit(path, max_bytes or limits.MAX_ANNOTATION_BYTES)


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Reads UTF-8 or UTF-16."""
    return _decode_unicode(read_bytes(path, max_bytes))


def read_lines(path: Path, max_bytes: int | None = None) -> list[str]:
    """Returns the non-blank lines, stripped."""
    return [text for line in read_text(path, max_bytes).splitlines() if (text := line.strip())]


def read_head(path: Path) -> str:
    """Returns the first 16 KiB, for format detection. Undecodable bytes become U+FFFD."""
    with path.open("rb") as file:
        data = file.read(_HEAD_BYTES)
    return data.decode(json.detect_encoding(data), errors="replace")


def read_json(path: Path, object_hook: ObjectHook | None = None) -> Any:
    text = read_text(path)
    try:
        return json.loads(text, object_hook=object_hook)
    except RecursionError:
        raise InvalidInputError("nested too deeply") from None
    except ValueError as error:
        raise InvalidInputError(f"not valid JSON: {error}") from error


def read_xml(path: Path) -> ElementTree.Element:
    """Parses in the declared encoding. Tags are converted to lower case, without namespaces."""
    data = read_bytes(path)
    if declaration := _XML_ENCODING.match(data):
        encoding = declaration[1].decode()
        try:
            codec_name = codecs.lookup(encoding).name
            text = data.decode(_ACTUAL_ENCODINGS.get(codec_name, codec_name))
        except LookupError:
            raise InvalidInputError(f"it declares the unknown encoding {encoding}") from None
        except UnicodeError as error:
            cause = f"not {encoding} text, as it declares ({error}). Save it as {encoding}."
            raise InvalidInputError(cause) from error
    else:
        text = _decode_unicode(data)
    with raise_as_invalid_input(ElementTree.ParseError):
        root = ElementTree.fromstring(text.lstrip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def read_image_size(path: Path) -> tuple[int, int] | None:
    """Returns the upright width and height, or None for an image that conversion will report."""
    try:
        with decoding.translate_decoder_errors():
            image = decoding.open_image(read_bytes(path, limits.MAX_IMAGE_BYTES))
    except decoding.CorruptImageError, decoding.ImageTooLargeError:
        return None
    return image.size[::-1] if decoding.read_exif_orientation(image) >= 5 else image.size


def check_type[T](value: Any, expected_type: type[T], description: str) -> T:
    """Returns `value` if it is of `expected_type`: dict, list or str."""
    if not isinstance(value, expected_type):
        type_name = _JSON_TYPE_NAMES[expected_type]
        raise InvalidInputError(f"{description} must be {type_name}; got {value!r:.60}")
    return value


def get_field(entry: Any, key: str, expected_type: type = object) -> Any:
    """Returns the required field `key` of the JSON object `entry`."""
    if (value := check_type(entry, dict, f"an entry with {key!r}").get(key)) is None:
        raise InvalidInputError(f"{key!r} is missing")
    return check_type(value, expected_type, repr(key))


def get_optional_field[T](entry: Any, key: str, expected_type: type[T]) -> T:
    """As `get_field`, but an absent, null or empty field gives an empty dict, list or str."""
    value = check_type(entry, dict, f"an entry with {key!r}").get(key)
    return check_type(value, expected_type, repr(key)) if value else expected_type()


def get_child_number(element: ElementTree.Element, child_path: str) -> float:
    """Returns the number in the required child at `child_path`, such as "bndbox/xmin"."""
    if (text := element.findtext(child_path)) is None:
        raise InvalidInputError(f"{child_path!r} is missing")
    return parse_number(text)


def parse_id(text: str) -> int | str:
    """Returns an int if the conversion is lossless: 7 for "7", but "007" unchanged."""
    return int(text) if text.isdecimal() and len(text) < 100 and text == str(int(text)) else text


def parse_number(value: Any) -> float:
    try:
        number = float(value)
    except OverflowError, TypeError, ValueError:
        number = math.nan
    if not abs(number) < _MAX_MAGNITUDE:
        raise InvalidInputError(f"{value!r:.60} is not a usable number")
    return number


def parse_points(points: Any) -> np.ndarray:
    """Converts a JSON array of x, y pairs to [points, 2]."""
    pairs = [check_type(point, list, "a point") for point in check_type(points, list, "'points'")]
    if any(len(pair) != 2 for pair in pairs):
        raise InvalidInputError("its points are not x, y pairs")
    return np.reshape([parse_number(value) for pair in pairs for value in pair], (-1, 2))


def parse_optional_number(value: Any) -> float | None:
    """Returns None if `value` is absent or not a number."""
    try:
        return None if value is None else parse_number(value)
    except InvalidInputError:
        return None


def parse_flag(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def parse_class_name(value: Any) -> str:
    """Normalizes white space and control characters, which would otherwise split a class."""
    text = escape_surrogates(str(value)) if isinstance(value, str | int | float) else ""
    if not (name := " ".join(_CONTROL_CHARACTERS.sub(" ", text).split())):
        raise InvalidInputError("a class has no name")
    return unicodedata.normalize("NFC", name)


def parse_stated_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Returns None if the size is absent or a placeholder, such as 0."""
    try:
        size = parse_number(width), parse_number(height)
    except InvalidInputError:
        return None
    return size if min(size) > 0 else None


def _decode_unicode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        cause = f"not UTF-8 text at byte {error.start}. Save it as UTF-8."
        raise InvalidInputError(cause) from error
