"""The largest input that is accepted. docs/data.md states these limits."""

from pathlib import Path

MAX_PIXELS = 160_000_000  # TensorFlow decodes no JPEG past 2**29 bytes, at 3 bytes per pixel.
MAX_OBJECTS = 30_000  # Per image.
MAX_IMAGE_BYTES = 2**30
MAX_ANNOTATION_BYTES = 2**32
MAX_DIRECTORY_DEPTH = 32

MAX_ARCHIVE_ENTRIES = 1_000_000
MAX_ARCHIVE_BYTES = 2**38  # Expanded.
# An archive may expand to this multiple of its size, or to ARCHIVE_RATIO_EXEMPT_BYTES if larger.
MAX_ARCHIVE_RATIO = 100
ARCHIVE_RATIO_EXEMPT_BYTES = 2**28


def read_bytes_within_limit(path: Path, max_bytes: int) -> bytes:
    """Raises ValueError, before reading, if the file is larger than `max_bytes`."""
    if path.stat().st_size > max_bytes:
        raise ValueError(f"larger than the limit of {max_bytes:,} bytes")
    return path.read_bytes()
