"""Writes one split's samples as TFRecord shards."""

import collections
import contextlib
import dataclasses
import hashlib
import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ctx_tf.data import tfrecord
from ctx_tf.data.conversion.classes import Classes
from ctx_tf.data.conversion.contact_sheet import ContactSheet
from ctx_tf.data.conversion.coordinate_frames import CoordinateFrame
from ctx_tf.data.conversion.log import ConversionLog, escape_surrogates
from ctx_tf.data.conversion.repair import repair_objects
from ctx_tf.data.conversion.sample_images import reread_image
from ctx_tf.data.conversion.samples import Sample
from ctx_tf.data.dataset import SplitInfo, divide_among_shards, get_shard_paths
from ctx_tf.data.records import Record, encode_record
from ctx_tf.images.inspection import ImageInfo, encode_for_storage
from ctx_tf.images.pixel_format import PixelFormat
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.parallel import map_with_progress

_SHARD_BYTES = 128 * 2**20
_MIN_TRAIN_SHARDS = 16  # Lets several workers each read files of their own.
_MIN_IMAGES_PER_SHARD = 16


@dataclasses.dataclass(frozen=True)
class SplitWriter:
    classes: Classes
    images: Mapping[Sample, ImageInfo]
    frames: Mapping[Sample, CoordinateFrame]
    pixel_format: PixelFormat
    log: ConversionLog

    def write(
        self, directory: Path, split: str, samples: list[Sample], contact_sheet: ContactSheet
    ) -> tuple[SplitInfo, str]:
        """Returns the split's counts and a digest of its records."""
        jobs = list(zip(samples, *self._assign_ids(samples), strict=True))
        shard_count = math.ceil(sum(self.images[x].file_size for x in samples) / _SHARD_BYTES)
        if split == "train":
            # Sources are often sorted by scene or class, which no shuffle buffer undoes.
            random.Random(0).shuffle(jobs)
            shard_count = max(
                shard_count, min(_MIN_TRAIN_SHARDS, len(jobs) // _MIN_IMAGES_PER_SHARD)
            )
        paths = get_shard_paths(directory, split, min(shard_count, len(jobs)))

        digest = hashlib.sha256()
        label_counts = np.zeros(len(self.classes.names) + 1, int)
        mask_count = max_objects = 0
        results = map_with_progress(lambda job: self._encode_sample(*job), jobs, f"Writing {split}")
        with contextlib.closing(results):
            record_counts = divide_among_shards(len(jobs), len(paths))
            for path, record_count in zip(paths, record_counts, strict=True):
                with path.open("wb") as file:
                    for _ in range(record_count):
                        framed, record_digest, record = next(results)
                        file.write(framed)
                        digest.update(record_digest)
                        contact_sheet.add(split, record)
                        np.add.at(label_counts, record.labels, 1)
                        mask_count += sum(mask is not None for mask in record.masks)
                        max_objects = max(max_objects, len(record.labels))
            next(results, None)  # Completes the progress bar.
        counts = tuple(label_counts[1:].tolist())
        info = SplitInfo(len(jobs), sum(counts), max_objects, mask_count, len(paths), counts)
        return info, digest.hexdigest()

    def _assign_ids(
        self, samples: list[Sample]
    ) -> tuple[Sequence[int], Sequence[int | str], Sequence[str]]:
        """Returns source ids, image ids and file names: the source's own, where they are unique."""
        name_counts = collections.Counter(sample.image.name for sample in samples)
        names = [
            x.image.name if name_counts[x.image.name] == 1 else self.log.name(x.image)
            for x in samples
        ]
        id_counts = collections.Counter(sample.image_id for sample in samples)
        image_ids = [
            sample.image_id if id_counts[sample.image_id] == 1 else name
            for sample, name in zip(samples, names, strict=True)
        ]
        numeric_ids = [int(x) for x in map(str, image_ids) if x.isdecimal() and len(x) < 10]
        are_unique = len(set(numeric_ids)) == len(samples)
        return numeric_ids if are_unique else range(1, len(samples) + 1), image_ids, names

    def _encode_sample(
        self, sample: Sample, source_id: int, image_id: int | str, file_name: str
    ) -> tuple[bytes, bytes, Record]:
        """Returns the framed example, its digest, and the record that it encodes."""
        info = self.images[sample]
        try:
            data = reread_image(sample, info)
            objects = repair_objects(sample, self.frames[sample], info.size, self.log)
            instances = objects.instances
            record = Record(
                source_id=source_id,
                image_id=escape_surrogates(image_id) if isinstance(image_id, str) else image_id,
                file_name=escape_surrogates(file_name),
                height=info.size[1],
                width=info.size[0],
                encoded=encode_for_storage(data, info, self.pixel_format),
                boxes=objects.boxes,
                labels=np.array([self.classes.labels[x.name] for x in instances], int),
                areas=objects.areas,
                crowd=np.array([x.crowd or x.difficult for x in instances], bool),
                difficult=np.array([x.difficult for x in instances], bool),
                masks=objects.masks,
            )
            example = encode_record(record, self.classes.names)
        except ValueError as error:
            raise UserError(f"{sample.annotation}: {sample.image.name}: {error}") from error
        return tfrecord.frame_record(example), hashlib.sha256(example).digest(), record
