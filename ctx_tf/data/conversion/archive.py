"""Extracts zip archives into a temporary directory, within the limits of `utils.limits`."""

import contextlib
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from ctx_tf.data.conversion.output import create_temporary_directory
from ctx_tf.data.conversion.readers.registry import get_annotation_suffixes
from ctx_tf.data.conversion.source import IMAGE_SUFFIXES, Source, is_record_file
from ctx_tf.utils import limits
from ctx_tf.utils.directory_walk import is_ignored_name
from ctx_tf.utils.errors import UserError

# `zipfile` bounds the memory that these methods use, whatever the data.
_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED_FLAG = 1
_OUTPUT_MARKER_PREFIX = ".ctx-tf-"  # These hidden files mark the outputs that a source skips.
_UNREAD_FILE_BYTES = 256  # Enough for a message to quote.

# An entry, the components of its path, and the number of bytes to extract.
type _FileEntry = tuple[zipfile.ZipInfo, tuple[str, ...], int]


@contextlib.contextmanager
def extract_archives(source: Source, output: Path) -> Iterator[Source]:
    """Yields `source` itself if it has no archives, and otherwise their extracted files.

    The files go on the file system of `output`, since the system's temporary directory is often
    small. Several archives, such as train.zip and val.zip, each get a directory of their name.
    Of a file that no reader takes, such as a log or a video, only the start is extracted.
    """
    if not source.archives:
        yield source
        return
    with create_temporary_directory(output) as name:
        directory = Path(name).resolve()
        is_single = len(source.archives) == 1
        for archive in source.archives:
            relative = archive.relative_to(source.root).with_suffix("")
            _extract_archive(archive, directory if is_single else directory / relative)
        # An archive of one directory has its name, which then names no split.
        if is_single and [x.name for x in directory.iterdir()] == [source.archives[0].stem]:
            directory /= source.archives[0].stem
        try:
            yield Source(directory)
        except UserError as error:
            shown = source.archives[0] if is_single else source.root
            raise UserError(str(error).replace(str(directory), str(shown))) from error


def _extract_archive(path: Path, directory: Path) -> None:
    try:
        with _open_archive(path) as archive:
            directory.mkdir(parents=True, exist_ok=True)
            entries = _list_file_entries(archive)
            expanded_bytes = sum(byte_count for _, _, byte_count in entries)
            _check_size(expanded_bytes, path.stat().st_size, shutil.disk_usage(directory).free)
            for entry, parts, byte_count in entries:
                target = directory.joinpath(*parts)
                try:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    # `zipfile` reads no more than the size that the entry declares.
                    with archive.open(entry) as content, target.open("xb") as file:
                        if byte_count < entry.file_size:
                            file.write(content.read(byte_count))
                        else:
                            shutil.copyfileobj(content, file)
                except (FileExistsError, NotADirectoryError) as error:
                    raise ValueError(f"{entry.filename} has the path of another entry") from error
    except (EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is corrupt or incomplete: {error}.") from error
    except ValueError as error:
        raise UserError(f"Cannot extract {path}: {error}.") from error


def _open_archive(path: Path) -> zipfile.ZipFile:
    """macOS and Info-ZIP write UTF-8 names without the flag that declares them."""
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)


def _check_size(expanded_bytes: int, archive_bytes: int, free_bytes: int) -> None:
    ratio_limit = max(limits.MAX_ARCHIVE_RATIO * archive_bytes, limits.ARCHIVE_RATIO_EXEMPT_BYTES)
    expansion = f"it expands to {expanded_bytes:,} bytes"
    if expanded_bytes > (limit := min(limits.MAX_ARCHIVE_BYTES, ratio_limit)):
        raise ValueError(f"{expansion}, past the limit of {limit:,} for an archive of its size")
    if expanded_bytes > free_bytes:
        raise ValueError(f"{expansion}, and the output's disk has {free_bytes:,} free")


def _list_file_entries(archive: zipfile.ZipFile) -> list[_FileEntry]:
    """Validates every entry, and returns the regular files."""
    if len(archive.infolist()) > limits.MAX_ARCHIVE_ENTRIES:
        raise ValueError(f"it has more entries than the limit of {limits.MAX_ARCHIVE_ENTRIES:,}")
    read_suffixes = IMAGE_SUFFIXES | get_annotation_suffixes()
    files = []
    for entry in archive.infolist():
        path = PureWindowsPath(entry.filename)  # Takes both separators, and recognizes drives.
        if entry.is_dir() or entry.filename.endswith("\\") or not path.name:
            continue
        # Joining a component such as "C:" discards the components before it on Windows.
        if ".." in path.parts or any(PureWindowsPath(part).anchor for part in path.parts):
            raise ValueError(f"the path of its entry {entry.filename} leads out of the archive")
        names = path.parts[:-1] if path.name.startswith(_OUTPUT_MARKER_PREFIX) else path.parts
        if stat.S_ISLNK(entry.external_attr >> 16) or any(map(is_ignored_name, names)):
            continue
        if len(path.parts) - 1 > limits.MAX_DIRECTORY_DEPTH:
            raise ValueError(
                f"{entry.filename} is nested past the limit of {limits.MAX_DIRECTORY_DEPTH} "
                "directories"
            )
        if entry.flag_bits & _ENCRYPTED_FLAG or entry.compress_type not in _COMPRESSION_METHODS:
            raise ValueError(
                f"{entry.filename} is encrypted, or compressed by another method than deflate. "
                "Extract the archive, and give its directory"
            )
        is_read = path.suffix.lower() in read_suffixes or is_record_file(path)
        byte_count = entry.file_size if is_read else min(entry.file_size, _UNREAD_FILE_BYTES)
        files.append((entry, path.parts, byte_count))
    return files
