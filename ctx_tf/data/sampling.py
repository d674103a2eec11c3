"""A bounded random sample of the training records. It is the same in every run."""

import dataclasses
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ctx_tf.data import tfrecord
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.records import Record, read_record, report_corrupt_shard
from ctx_tf.structures.class_mapping import build_label_map

_MAX_RECORDS = 1000
# Large images end the sample at this many bytes, once it has `_MIN_RECORDS` and an object.
_MAX_BYTES, _MIN_RECORDS = 2**28, 16
_MAX_SHARDS_PER_SPLIT = 16


def sample_records(
    datasets: Sequence[Dataset], splits: Sequence[str], classes: Sequence[str]
) -> Iterator[Record]:
    """Yields records of `splits` in random order, from each dataset in proportion to its size.

    Their labels index `classes` from 1, and they have no masks.
    """
    generator = random.Random(0)
    stored_splits = [
        (dataset, name)
        for dataset in datasets
        for split in splits
        for name in dataset.resolve_split(split)
    ]
    image_count = sum(dataset.splits[name].pictures for dataset, name in stored_splits)
    locations: list[tuple[Path, int, np.ndarray]] = []
    for dataset, name in stored_splits:
        label_map = np.array(build_label_map(dataset.classes, classes))
        quota = math.ceil(_MAX_RECORDS * dataset.splits[name].pictures / image_count)
        candidates = []
        for path in _sample_items(generator, dataset.list_files(name), _MAX_SHARDS_PER_SPLIT):
            with report_corrupt_shard(path):
                if not (offsets := tfrecord.list_record_offsets(path)):
                    raise ValueError("it has no records")
            candidates += [(path, offset, label_map) for offset in offsets]
        locations += _sample_items(generator, candidates, quota)

    byte_count = object_count = 0
    for index, (path, offset, label_map) in enumerate(
        _sample_items(generator, locations, _MAX_RECORDS)
    ):
        if byte_count >= _MAX_BYTES and index >= _MIN_RECORDS and object_count:
            return
        record = read_record(path, offset)
        byte_count += len(record.encoded)
        object_count += len(record.labels)
        yield dataclasses.replace(record, labels=label_map[record.labels])


def _sample_items[Item](
    generator: random.Random, items: Sequence[Item], max_count: int
) -> list[Item]:
    return generator.sample(items, min(max_count, len(items)))
