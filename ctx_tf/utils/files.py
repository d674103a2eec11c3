"""Atomic writing of files and directories, and other file helpers."""

import contextlib
import glob
import hashlib
import json
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PARTIAL_PREFIX = ".partial-"
DIGEST_LENGTH = 16  # The hexadecimal digits of a SHA-256 that identify weights or data in results.


def path_exists(path: Path) -> bool:
    """Unlike `Path.exists`, raises where it cannot tell, as in a directory that may not be read."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


@contextlib.contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yields an unused path beside `target`, which becomes `target` if the block succeeds.

    The block may create a file or a directory there. A file replaces an existing file; a directory
    replaces only an empty one.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    stage = target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}{target.suffix}")
    try:
        yield stage
        stage.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(stage)):  # A full disk names no file.
            error.filename = str(target)
        raise
    finally:
        if stage.is_dir():
            shutil.rmtree(stage)
        else:
            stage.unlink(missing_ok=True)


def hash_file(path: Path) -> str:
    """Returns the SHA-256 of a file in hexadecimal, reading it in blocks."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as stage:
        stage.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def use_glob_safe_path(directory: Path) -> Iterator[Path]:
    """Yields a path without glob characters: TensorFlow finds no weights under "run [1]"."""
    if glob.escape(str(directory)) == str(directory):
        yield directory
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        link = Path(temporary_directory, "directory")
        link.symlink_to(directory.resolve())
        yield link
