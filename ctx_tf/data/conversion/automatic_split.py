"""Selects val from train, for a source that has no val of its own.

Copies, near duplicates and adjacent video frames form groups. A hash of its first file name puts a
group in val or train, so re-encoding images or adding others rarely moves it.
"""

import collections
import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from ctx_tf.data.conversion.image_index import get_natural_sort_key
from ctx_tf.data.conversion.near_duplicates import find_similar_pairs
from ctx_tf.data.conversion.samples import Sample
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.records import read_split
from ctx_tf.images.inspection import ImageInfo
from ctx_tf.utils.errors import UserError

VAL_FRACTION = 0.2

_MIN_VAL_FRACTION, _MAX_VAL_FRACTION = 0.12, 0.3  # Outside this range, groups are moved.
_MAX_GROUP_FRACTION = 0.35  # One of three videos still fits in val.
_MAX_CLASS_FRACTION = 0.75  # A group with more of a class's images is needed for training.
_MIN_CLASS_GROUP_SIZE = 5
_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{20,}")
_VIDEO_FRAME = re.compile(r"(.+[._](?:avi|m4v|mkv|mov|mp4|webm))[-_#][^/]*", re.IGNORECASE)

type Group = list[int]  # Indices of samples.


class PreviousSplit:
    """The automatic split of an earlier conversion of the same source."""

    def __init__(self, directory: Path | None) -> None:
        """Is empty if `directory` holds no readable conversion with an automatic split."""
        self._sides: dict[str, set[bool]] = collections.defaultdict(set)
        try:
            if directory and (dataset := Dataset.load(directory)).has_automatic_val:
                for split in ("train", "val"):
                    for record in read_split(dataset, split, masks=False):
                        digest = hashlib.sha256(record.encoded).hexdigest()
                        for key in (digest, _remove_suffix(record.file_name)):
                            self._sides[key].add(split == "val")
        except UserError:
            self._sides.clear()

    def was_in_val(self, name: str, digest: str) -> bool | None:
        """None for a new image. `name` is its relative path, and `digest` that of its file."""
        for key in (digest, _remove_suffix(name), PurePosixPath(name).stem):
            if len(sides := self._sides.get(key, ())) == 1:
                return True in sides
        return None


def select_val_samples(
    names: Mapping[Sample, str],
    infos: Mapping[Sample, ImageInfo],
    thumbnails: Mapping[Sample, np.ndarray],
    previous: PreviousSplit,
) -> set[Sample]:
    """Selects about `VAL_FRACTION` of the samples in `names`, which holds their relative paths."""
    samples = sorted(names, key=lambda sample: get_natural_sort_key(names[sample]))
    if len(samples) < 2:
        return set()
    keys = _get_hash_keys([names[sample] for sample in samples])
    copy_pairs = [*_pair_equal(keys), *_pair_equal([infos[sample].digest for sample in samples])]
    video_pairs = _pair_equal([_get_video_name(names[sample]) for sample in samples])
    sizes = np.array([infos[sample].size for sample in samples])
    similar_pairs = find_similar_pairs(
        np.stack([thumbnails[sample] for sample in samples]), (sizes[1:] == sizes[:-1]).all(axis=1)
    )
    selection = _ValSelection(
        hashes=[_hash_to_unit_interval(key) for key in keys],
        classes=[{instance.name for instance in sample.instances} for sample in samples],
        copies=_find_groups(len(samples), copy_pairs),
        groups=_find_groups(len(samples), [*copy_pairs, *similar_pairs.tolist(), *video_pairs]),
        previous=[previous.was_in_val(names[sample], infos[sample].digest) for sample in samples],
    )
    return {samples[index] for index in selection.select()}


class _ValSelection:
    """Groups stay whole if the size of val allows it. Copies always stay together."""

    def __init__(
        self,
        hashes: Sequence[float],
        classes: Sequence[Collection[str]],
        copies: Sequence[Group],
        groups: Sequence[Group],
        previous: Sequence[bool | None],
    ) -> None:
        """`hashes`, `classes` and `previous` (whether it was in val) have an item per sample."""
        self._count = len(hashes)
        self._hashes, self._classes = hashes, classes
        self._class_counts = collections.Counter(name for names in classes for name in names)
        self._copy_groups = copies
        self._copies = {index: group for group in copies for index in group}
        self._groups = sorted(groups, key=lambda group: hashes[group[0]])
        self._fixed = {index for index, side in enumerate(previous) if side is not None}
        self._val = {index for index, side in enumerate(previous) if side}
        self._min_size = int(_MIN_VAL_FRACTION * self._count)

    def select(self) -> set[int]:
        self._follow_fixed_images()
        self._assign_whole_groups()
        if len(self._val) < max(self._min_size, 1):
            self._divide_largest_groups()
        self._ensure_objects_on_both_sides()
        return self._val

    def _follow_fixed_images(self) -> None:
        """A new image joins val if its earlier copies, or all its earlier group, are there."""
        for group in [*self._copy_groups, *self._groups]:
            if (fixed := self._fixed.intersection(group)) and fixed <= self._val:
                self._val.update(group)

    def _assign_whole_groups(self) -> None:
        groups = [group for group in self._groups if self._is_movable(group)]
        selected = [group for group in groups if self._hashes[group[0]] < VAL_FRACTION]
        self._val.update(*selected)
        # The groups whose hashes are nearest to the threshold move first.
        for group in reversed(selected):
            size = len(self._val)
            if size > _MAX_VAL_FRACTION * self._count and size - len(group) >= self._min_size:
                self._val.difference_update(group)
        for group in groups[len(selected) :]:
            size = len(self._val)
            if size < self._min_size and size + len(group) <= _MAX_GROUP_FRACTION * self._count:
                self._val.update(group)

    def _is_movable(self, group: Group) -> bool:
        if len(group) > _MAX_GROUP_FRACTION * self._count or not self._fixed.isdisjoint(group):
            return False
        counts = collections.Counter(name for index in group for name in self._classes[index])
        return len(group) < _MIN_CLASS_GROUP_SIZE or all(
            count <= _MAX_CLASS_FRACTION * self._class_counts[name]
            for name, count in counts.items()
        )

    def _divide_largest_groups(self) -> None:
        """Moves the start of each large group to val, which separates few similar images."""
        target_size = max(1, round(VAL_FRACTION * self._count))
        for group in sorted(self._groups, key=len, reverse=True):
            stop_size = min(target_size, len(self._val) + max(1, round(VAL_FRACTION * len(group))))
            for index in group:
                if len(self._val) >= stop_size:
                    break
                copies = self._copies[index]
                fits = len(copies) == 1 or len(copies) <= _MAX_GROUP_FRACTION * self._count
                if fits and self._fixed.isdisjoint(copies):
                    self._val.update(copies)

    def _ensure_objects_on_both_sides(self) -> None:
        """Train gets an annotated image first. Val gets one if there is another, or else any."""
        group_sizes = {index: len(group) for group in self._groups for index in group}
        candidates = sorted(
            self._copy_groups,
            key=lambda x: (x[0] in self._fixed, group_sizes[x[0]], self._hashes[x[0]]),
        )
        annotated = [x for x in candidates if any(self._classes[index] for index in x)]
        if annotated and all(x[0] in self._val for x in annotated):
            self._val.difference_update(annotated[0])
        elif len(annotated) > 1 and not any(x[0] in self._val for x in annotated):
            self._val.update(annotated[0])
        if not self._val and len(candidates) > 1:
            self._val.update(next(x for x in candidates if x not in annotated[:1]))


def _find_groups(count: int, pairs: Iterable[Sequence[int]]) -> list[Group]:
    """Returns the connected components, each in breadth-first order from its lowest index."""
    neighbors: list[list[int]] = [[] for _ in range(count)]
    for first, second in pairs:
        neighbors[first].append(second)
        neighbors[second].append(first)
    groups, visited = [], set()
    for start in range(count):
        if start not in visited:
            group = [start]
            visited.add(start)
            for index in group:
                unvisited = sorted(set(neighbors[index]) - visited)
                visited.update(unvisited)
                group += unvisited
            groups.append(group)
    return groups


def _pair_equal(values: Sequence[str]) -> list[tuple[int, int]]:
    """Pairs the index of each value with the index of its first occurrence."""
    first_indices: dict[str, int] = {}
    return [(first_indices.setdefault(value, index), index) for index, value in enumerate(values)]


def _get_hash_keys(names: Sequence[str]) -> list[str]:
    """Returns each stem, with its directories if it is not unique.

    Roboflow's augmented copies of an image share the key of the original.
    """
    stems = [PurePosixPath(name).stem for name in names]
    counts = collections.Counter(stems)
    return [
        copy[1] if (copy := _ROBOFLOW_COPY.fullmatch(stem)) else stem if counts[stem] == 1 else name
        for stem, name in zip(stems, map(_remove_suffix, names), strict=True)
    ]


def _get_video_name(name: str) -> str:
    """Returns clip_mp4 for a frame such as Roboflow's clip_mp4-12.jpg, and otherwise `name`."""
    return frame[1] if (frame := _VIDEO_FRAME.fullmatch(name)) else name


def _hash_to_unit_interval(key: str) -> float:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:6]) / 2**48


def _remove_suffix(name: str) -> str:
    return name.removesuffix(PurePosixPath(name).suffix)
