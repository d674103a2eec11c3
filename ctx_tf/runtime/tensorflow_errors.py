"""Extracts the operating system's cause from the text of a TensorFlow error."""

import re
from typing import NamedTuple

# TensorFlow's wording is "{{function_node ...}} <path>; <strerror> [Op:<name>]".
_FILE_ERROR = re.compile(
    r"(?:.*\}\} )?(?P<path>.*); (?P<cause>No space left on device|Disk quota exceeded"
    r"|Read-only file system|Permission denied|File too large)"
)


class FileError(NamedTuple):
    path: str
    cause: str


def parse_file_error(message: str) -> FileError | None:
    """Returns None unless the `OpError.message` reports a failure of the file system."""
    match = _FILE_ERROR.search(message)
    return match and FileError(match["path"].strip(), match["cause"])


def describe_error(message: str) -> str:
    """The file system's cause, or else the first line of the message."""
    file_error = parse_file_error(message)
    return file_error.cause if file_error else message.strip().partition("\n")[0]
