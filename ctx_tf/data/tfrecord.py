"""TFRecord files and tf.train.Example messages, without the cost of importing TensorFlow."""

import struct
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

MAX_RECORD_BYTES = 2**31 - 1  # protobuf's own limit
_FRAME_BYTES = 16  # A record's length and its two checksums.

# The wire format of tf.train.Example.
_SCHEMA = """
message_type {
  name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT }
}
message_type {
  name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 }
}
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "floats" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "ints" number: 3 type_name: "Ints" oneof_index: 0 }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" }
}
message_type {
  name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" }
}
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""
_KINDS = {bytes: "bytes", float: "floats", int: "ints"}


def create_message_type(name: str, schema: str) -> Any:
    """A protobuf class from a file descriptor's text, in a pool separate from TensorFlow's."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto", syntax="proto3")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Merge(schema, file))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


_Example = create_message_type("Example", _SCHEMA)


def encode_example(features: Mapping[str, Sequence[Any]]) -> bytes:
    """Each value is a list of bytes, of floats or of ints. Empty lists are omitted."""
    example = _Example()
    for key, values in features.items():
        if values:
            feature = example.features.entries.add(key=key).feature
            getattr(feature, _KINDS[type(values[0])]).value.extend(values)
    return example.SerializeToString()


def decode_example(data: bytes) -> dict[str, Sequence[Any]]:
    try:
        example = _Example.FromString(data)
    except message.DecodeError as error:
        raise ValueError("a record is not a tf.train.Example") from error
    return {
        entry.key: getattr(entry.feature, kind).value
        for entry in example.features.entries
        if (kind := entry.feature.WhichOneof("kind"))
    }


def frame_record(data: bytes) -> bytes:
    """Returns a record as a file stores it: its length and its data, each with a checksum."""
    length = struct.pack("<Q", len(data))
    return b"".join([length, _compute_checksum(length), data, _compute_checksum(data)])


def read_records(path: Path, offset: int = 0) -> Generator[tuple[int, bytes]]:
    """Yields each record's offset and data. Corrupt data raises ValueError."""
    with path.open("rb") as file:
        file.seek(offset)
        while (length := _read_length(file, offset)) is not None:
            data = file.read(min(length, MAX_RECORD_BYTES))
            if file.read(4) != _compute_checksum(data):
                raise ValueError(f"the record at byte {offset} is truncated or corrupt")
            yield offset, data
            offset += length + _FRAME_BYTES


def list_record_offsets(path: Path) -> list[int]:
    """Returns the offset of each record, without reading its data."""
    offsets, offset = [], 0
    with path.open("rb", buffering=0) as file:
        while (length := _read_length(file, offset)) is not None:
            offsets.append(offset)
            offset = file.seek(offset + length + _FRAME_BYTES)
    return offsets


def _read_length(file: BinaryIO, offset: int) -> int | None:
    """Reads the header at the file's position, which is `offset`. Returns None at the end."""
    if not (header := file.read(12)):
        return None
    if header[8:] != _compute_checksum(header[:8]):
        raise ValueError(f"no valid, uncompressed record starts at byte {offset}")
    return struct.unpack("<Q", header[:8])[0]


def _compute_checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
