"""Encodes images for the tests."""

import io
import struct
import zlib

_PNG_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # By the number of channels.


def encode_image(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def encode_16_bit_png(samples):
    """`samples` is [height, width, channels]. Pillow writes 16 bits only for one channel."""
    height, width, channel_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, _PNG_COLOR_TYPES[channel_count], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    )
