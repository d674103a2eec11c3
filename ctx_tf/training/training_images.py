"""Fingerprints of the images that a model was trained on, and the search for copies of them.

Equal bytes always match. A re-encoded or resized copy has a close thumbnail, but so do the frames
of a fixed camera, so a close thumbnail matches only with further evidence:

- the same file stem and the same boxes;
- the same boxes, unless many close training images have them (static objects);
- the same file stem, unless a training image with another stem is similar too.
"""

import base64
import dataclasses
import hashlib
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from ctx_tf.data.dataset import Dataset
from ctx_tf.data.records import Record, read_split
from ctx_tf.images.thumbnail import compute_thumbnail
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import write_atomically
from ctx_tf.utils.parallel import map_in_threads

_DIGEST_BYTES = 8
_STEM_HASH_BYTES = 6  # Exact in a float64.
_THREAD_COUNT = 4
# The largest difference, in 8-bit levels, between the thumbnails of two copies of an image.
# Resizing shifts the grid that a JPEG is decoded on, so it differs more than re-encoding.
_SAME_SIZE_TOLERANCE, _RESIZED_TOLERANCE = 12, 28
_BOX_TOLERANCE_PIXELS = 1.01  # In the smaller copy, whose boxes may have been rounded.
_MEAN_BOX_TOLERANCE = 0.02  # As a fraction of the image. It only selects candidates.
_MAX_CANDIDATES = 8
_MAX_COPIES = 3  # More close training images with the same boxes show a static scene.


class Fingerprint(NamedTuple):
    digest: bytes  # Of the encoded image.
    stem_hash: int
    size: np.ndarray  # [2]: height and width.
    thumbnail: np.ndarray  # uint8 [16, 16, 3]
    boxes: np.ndarray  # [N, 4], normalized. Each column is sorted, so object order is irrelevant.


@dataclasses.dataclass
class TrainingImages:
    """A set of images. An export stores only `digests`, which reveal nothing of the pixels."""

    digests: set[bytes] = dataclasses.field(default_factory=set)
    fingerprints: list[Fingerprint] = dataclasses.field(default_factory=list)
    split_keys: set[str] = dataclasses.field(default_factory=set)  # The splits already added.

    def add_splits(self, datasets: Sequence[Dataset], splits: Sequence[str]) -> None:
        """Skips a split that was added before, and decodes only images that are new."""
        for dataset in datasets:
            for split in splits:
                if (key := f"{split} of {dataset.fingerprint}") not in self.split_keys:
                    records = read_split(dataset, split, masks=False)
                    self._add(_compute_fingerprints(x for x in records if not self.contains(x)))
                    self.split_keys.add(key)

    def update(self, other: TrainingImages) -> None:
        self._add(other.fingerprints)
        self.split_keys |= other.split_keys

    def _add(self, fingerprints: Iterable[Fingerprint]) -> None:
        for fingerprint in fingerprints:
            if fingerprint.digest not in self.digests:
                self.digests.add(fingerprint.digest)
                self.fingerprints.append(fingerprint)

    def contains(self, record: Record) -> bool:
        """Whether a training image has the same bytes."""
        return compute_image_digest(record) in self.digests

    def find_copies(self, records: Iterable[Record]) -> np.ndarray:
        """Returns bool [N]: which records are training images, or copies of them."""
        if not self.fingerprints:
            return np.array([self.contains(record) for record in records], bool)
        results = list(
            map_in_threads(
                lambda record: None if self.contains(record) else _compute_fingerprint(record),
                records,
                _THREAD_COUNT,
                2 * _THREAD_COUNT,
            )
        )
        is_copy = np.array([result is None for result in results], bool)
        if queries := [result for result in results if result is not None]:
            is_copy[~is_copy] = _match_fingerprints(queries, self.fingerprints)
        return is_copy

    def encode_digests(self) -> str:
        return base64.b64encode(b"".join(sorted(self.digests))).decode()

    @classmethod
    def decode_digests(cls, text: str) -> TrainingImages:
        data = base64.b64decode(text)
        return cls({data[i : i + _DIGEST_BYTES] for i in range(0, len(data), _DIGEST_BYTES)})

    def save(self, path: Path) -> None:
        """The set must not be empty."""
        digests, stem_hashes, sizes, thumbnails, boxes = zip(*self.fingerprints, strict=True)
        with write_atomically(path) as stage:
            np.savez_compressed(
                stage,
                digests=np.frombuffer(b"".join(digests), np.uint8).reshape(-1, _DIGEST_BYTES),
                stem_hashes=np.array(stem_hashes, np.int64),
                sizes=np.array(sizes, np.int32),
                thumbnails=np.array(thumbnails),
                box_counts=np.array([len(rows) for rows in boxes], np.int32),
                boxes=np.concatenate(boxes),
                split_keys=np.array(sorted(self.split_keys), str),
            )

    @classmethod
    def load(cls, path: Path) -> TrainingImages:
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                columns = (
                    [row.tobytes() for row in arrays["digests"]],
                    arrays["stem_hashes"].tolist(),
                    arrays["sizes"],
                    arrays["thumbnails"],
                    np.split(arrays["boxes"], np.cumsum(arrays["box_counts"])[:-1]),
                )
                images = cls(split_keys=set(arrays["split_keys"].tolist()))
                images._add(map(Fingerprint._make, zip(*columns, strict=True)))
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(
                f"{path} is corrupt. Delete it to derive it again from the training data."
            ) from error
        return images


def compute_image_digest(record: Record) -> bytes:
    return hashlib.sha256(record.encoded).digest()[:_DIGEST_BYTES]


def _compute_fingerprints(records: Iterable[Record]) -> list[Fingerprint]:
    return list(map_in_threads(_compute_fingerprint, records, _THREAD_COUNT, 2 * _THREAD_COUNT))


def _compute_fingerprint(record: Record) -> Fingerprint:
    stem = PurePosixPath(record.file_name).stem
    size = np.array([record.height, record.width])
    return Fingerprint(
        digest=compute_image_digest(record),
        stem_hash=int.from_bytes(hashlib.sha256(stem.encode()).digest()[:_STEM_HASH_BYTES]),
        size=size,
        thumbnail=compute_thumbnail(record.encoded),
        boxes=np.sort(record.boxes / np.tile(size, 2), axis=0).astype(np.float32),
    )


def _match_fingerprints(queries: Sequence[Fingerprint], known: Sequence[Fingerprint]) -> list[bool]:
    """Applies the module's rules to a bounded number of candidates for each query."""
    from scipy.spatial import KDTree  # Slow to import, and needless while all bytes are equal.

    known_features, query_features = _compute_features(known), _compute_features(queries)

    def find_candidates(*feature_names: str) -> list[list[Fingerprint]]:
        known_points, query_points = (
            np.hstack([features[name] for name in feature_names])
            for features in (known_features, query_features)
        )
        _, neighbors = KDTree(known_points).query(
            query_points, _MAX_CANDIDATES, eps=1, p=np.inf, distance_upper_bound=2
        )
        return [[known[index] for index in row if index < len(known)] for row in neighbors]

    return list(
        map(
            _is_copy,
            queries,
            find_candidates("colors", "stem"),
            find_candidates("colors", "boxes"),
            find_candidates("colors"),
        )
    )


def _compute_features(fingerprints: Sequence[Fingerprint]) -> dict[str, np.ndarray]:
    """Returns features [N, D] that differ by at most 1 between two copies of an image."""
    thumbnails = np.array([x.thumbnail for x in fingerprints])
    half = thumbnails.shape[1] // 2
    quadrants = thumbnails.reshape(-1, 2, half, 2, half, 3).mean(axis=(2, 4))
    box_counts = np.array([[len(x.boxes)] for x in fingerprints])
    mean_boxes = np.array([x.boxes.sum(axis=0) for x in fingerprints]) / np.maximum(box_counts, 1)
    return {
        "colors": quadrants.reshape(len(fingerprints), -1) / _SAME_SIZE_TOLERANCE,
        "stem": 4.0 * np.array([[x.stem_hash] for x in fingerprints]),
        "boxes": np.hstack([4.0 * box_counts, mean_boxes / _MEAN_BOX_TOLERANCE]),
    }


def _is_copy(
    query: Fingerprint,
    same_stem: list[Fingerprint],
    similar_boxes: list[Fingerprint],
    similar_colors: list[Fingerprint],
) -> bool:
    same_stem = [x for x in same_stem if _compute_distance(query, x) <= 1]
    if any(_have_same_boxes(query, x) for x in same_stem):
        return True
    if len(query.boxes):
        close = [x for x in similar_boxes if _compute_distance(query, x) <= 1]
        if 0 < sum(_have_same_boxes(query, x) for x in close) <= _MAX_COPIES:
            return True
    return bool(same_stem) and all(
        x.stem_hash == query.stem_hash for x in similar_colors if _compute_distance(query, x) <= 2
    )


def _compute_distance(first: Fingerprint, second: Fingerprint) -> float:
    """Returns the largest difference between the thumbnails, in units of the tolerance."""
    tolerance = _SAME_SIZE_TOLERANCE if (first.size == second.size).all() else _RESIZED_TOLERANCE
    return np.abs(first.thumbnail.astype(np.int16) - second.thumbnail).max() / tolerance


def _have_same_boxes(first: Fingerprint, second: Fingerprint) -> bool:
    if len(first.boxes) != len(second.boxes):
        return False
    size = np.tile(np.minimum(first.size, second.size), 2)
    return bool((np.abs(first.boxes - second.boxes) * size <= _BOX_TOLERANCE_PIXELS).all())
