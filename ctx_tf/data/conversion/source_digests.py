"""Digests of a source, which show whether a conversion of it is out of date.

A manifest stores two. `stamp` covers the annotations' content and the images' sizes and
modification times, so it is fast. `content` covers the images' content, and is compared only if
`stamp` differs, as it does after a copy or a checkout.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ctx_tf.data.conversion.source import IMAGE_SUFFIXES, Source
from ctx_tf.data.dataset import is_converted_dataset
from ctx_tf.utils import limits
from ctx_tf.utils.files import hash_file
from ctx_tf.utils.output_files import MODEL_FILE, PARAMS_FILE, SAVED_MODEL_FILE

# A larger file that labels no image, such as a log, counts by its size and its first block.
_LARGE_FILE_BYTES = 2**25
_BLOCK_BYTES = 2**16

# What the digests cover in a manifest that has no `suffixes`.
_LEGACY_SUFFIXES = {
    ".data",
    ".json",
    ".labels",
    ".names",
    ".pbtxt",
    ".txt",
    ".xml",
    ".yaml",
    ".yml",
}
_LEGACY_OUTPUT_MARKERS = [(MODEL_FILE, PARAMS_FILE), (SAVED_MODEL_FILE,)]

type Describe = Callable[[Path], bytes]


class SourceSnapshot:
    """The state of a source. Taken before the labels are read, so that later edits show."""

    def __init__(self, source: Source, suffixes: Collection[str]) -> None:
        """`suffixes` are those of the files that may hold annotations."""
        self._source = source
        self._suffixes = sorted(set(suffixes) - IMAGE_SUFFIXES)
        binaries = [*source.images, *source.records, *source.archives]
        self._statuses = _describe_files(binaries, _get_size_and_mtime)
        annotations = [x for x in source.list_files(*self._suffixes) if x not in self._statuses]
        self._annotations = _describe_files(annotations, _hash_annotation)

    def to_json(self, used: Collection[Path], image_digests: Mapping[Path, str]) -> dict[str, Any]:
        """`used` are the files that label images. `image_digests` saves reading images again."""
        large = [
            path
            for path in self._annotations
            if path in used and path.stat().st_size > _LARGE_FILE_BYTES
        ]
        self._annotations |= _describe_files(large, _hash_content)
        return {
            "stamp": self._compute_mtime_digest(),
            "content": self._compute_content_digest(image_digests),
            "suffixes": self._suffixes,
            "large_annotations": [self._hash_name(path) for path in large],
        }

    def matches(self, stored: Mapping[str, Any]) -> bool:
        """Whether the source is in the state that `to_json` described as `stored`."""
        names = set(stored["large_annotations"])
        large = [path for path in self._annotations if names and self._hash_name(path) in names]
        self._annotations |= _describe_files(large, _hash_content)
        if self._compute_mtime_digest() == stored["stamp"]:
            return True
        return self._compute_content_digest({}) == stored["content"]

    def _compute_mtime_digest(self) -> str:
        return self._combine(self._annotations | self._statuses)

    def _compute_content_digest(self, known: Mapping[Path, str]) -> str:
        contents = _describe_files(
            self._statuses,
            lambda path: known[path].encode() if path in known else _hash_content(path),
        )
        return self._combine(self._annotations | contents)

    def _combine(self, descriptions: Mapping[Path, bytes]) -> str:
        digest = hashlib.sha256()
        for path, description in descriptions.items():
            digest.update(b"%b\0%b\0" % (_encode_name(self._source, path), description))
        return digest.hexdigest()

    def _hash_name(self, path: Path) -> str:
        """JSON cannot hold a file name that is not Unicode."""
        return hashlib.sha256(_encode_name(self._source, path)).hexdigest()


def is_source_unchanged(source: Source, stored: Mapping[str, Any]) -> bool:
    """`stored` is the `source` object of a manifest."""
    if "suffixes" in stored:
        return SourceSnapshot(source, stored["suffixes"]).matches(stored)
    if _compute_legacy_digest(source, _get_size_and_mtime) == stored.get("stamp"):
        return True
    return _compute_legacy_digest(source, _hash_content) == stored.get("content")


def _compute_legacy_digest(source: Source, describe_binary: Describe) -> str:
    """The digest of releases up to 0.4.0, which skipped every directory that held an output."""
    directories = {
        parent for x in {path.parent for path in source.files} for parent in (x, *x.parents)
    }
    skipped = {
        directory
        for directory in directories
        if source.parts(directory) and _is_legacy_output_directory(directory)
    }
    digest = hashlib.sha256()
    for path in [*source.list_files(*_LEGACY_SUFFIXES), *source.images, *source.records]:
        if skipped and not skipped.isdisjoint(path.parents):
            continue
        digest.update(_encode_name(source, path))
        with contextlib.suppress(OSError):
            if path.suffix.lower() not in _LEGACY_SUFFIXES:
                digest.update(describe_binary(path))
            elif path.stat().st_size <= limits.MAX_ANNOTATION_BYTES:
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _is_legacy_output_directory(directory: Path) -> bool:
    return is_converted_dataset(directory) or any(
        all((directory / name).exists() for name in marker) for marker in _LEGACY_OUTPUT_MARKERS
    )


def _describe_files(paths: Collection[Path], describe: Describe) -> dict[Path, bytes]:
    descriptions = dict.fromkeys(paths, b"")
    for path in paths:
        with contextlib.suppress(OSError):  # The code that needs the file reports the error.
            descriptions[path] = describe(path)
    return descriptions


def _encode_name(source: Source, path: Path) -> bytes:
    return os.fsencode("/".join(source.parts(path)))


def _get_size_and_mtime(path: Path) -> bytes:
    status = path.stat()
    return b"%d %d" % (status.st_size, status.st_mtime_ns)


def _hash_content(path: Path) -> bytes:
    return hash_file(path).encode()


def _hash_annotation(path: Path) -> bytes:
    if (size := path.stat().st_size) <= _LARGE_FILE_BYTES:
        return _hash_content(path)
    with path.open("rb") as file:
        return b"%d %b" % (size, hashlib.sha256(file.read(_BLOCK_BYTES)).digest())
