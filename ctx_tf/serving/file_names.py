"""Derives safe, distinct output file names from the names of inputs."""

import collections
import os

_MAX_STEM_BYTES = 230  # Leaves space for a counter and a suffix within the usual limit of 255.


def split_relative_path(name: str) -> list[str]:
    """Returns the components of `name`, without those that could leave the output directory.

    A dataset's file names may be absolute, contain "..", or have Windows' separators and drive.
    """
    parts = name.replace("\\", "/").split("/")
    return [x for x in parts if x not in ("", ".", "..") and not x.endswith(":")] or ["image"]


def truncate_stem(stem: str) -> str:
    while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = stem[:-1]
    return stem


class UniqueNames:
    """Allocates names that are distinct on a case-insensitive file system too."""

    def __init__(self) -> None:
        self._use_counts: collections.Counter[str] = collections.Counter()

    def allocate(self, stem: str, suffix: str = "") -> str:
        """Returns `stem + suffix`, with "-2", "-3" and so on between them if that is in use."""
        name = stem + suffix
        key = name.casefold()
        while self._use_counts[name.casefold()]:
            self._use_counts[key] += 1
            name = f"{stem}-{self._use_counts[key]}{suffix}"
        self._use_counts[name.casefold()] = 1
        return name
