"""Resolution of the image references in annotations to files, after renames and moves."""

import collections
import dataclasses
import filecmp
import re
import unicodedata
import urllib.parse
from collections.abc import Container, Hashable, Iterator, Sequence
from pathlib import Path

from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.source import IMAGE_SUFFIXES, Source
from ctx_tf.data.conversion.splits import infer_split

IMAGE_NOT_FOUND = "image not found"
_MASK_DIRECTORIES = re.compile(r"segmentation(class|object).*|(panoptic|stuff)_(train|val)\d+.*")
_IMAGE_DIRECTORIES = frozenset({"images", "img", "imgs", "jpegimages"})
LABEL_DIRECTORIES = frozenset({"annotation", "annotations", "label", "labels"})
# Label Studio adds one on each upload: a UUID, or its first 8 digits.
_UPLOAD_PREFIX = re.compile(r"^([0-9a-f]{8}((-?[0-9a-f]{4}){3}-?[0-9a-f]{12})?(-|__))+")
_SPACE_SUBSTITUTES = str.maketrans("+ ", "__")
_MAX_UNFILTERED_CANDIDATES = 16

type Rank = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class ImageReference:
    annotation: Path
    stated_path: str = ""  # the file name, path or URL in the annotation
    is_sidecar: bool = False  # the annotation file describes one image and usually has its stem


@dataclasses.dataclass(frozen=True, slots=True)
class _Match:
    reference: ImageReference
    path: Path
    ties: list[Path]  # other images of equal rank
    lookup_index: int  # the count of stricter name lookups that failed
    proximity: Rank
    group: Hashable  # shared by references whose images are expected in one directory

    @property
    def priority(self) -> Rank:
        stated_name = normalize_name(get_file_name(self.reference.stated_path))
        is_exact = not self.reference.is_sidecar and stated_name == normalize_name(self.path.name)
        return -self.lookup_index, *self.proximity, is_exact


def normalize_name(name: str) -> str:
    """Removes the differences of letter case and Unicode form that file systems introduce."""
    return unicodedata.normalize("NFC", name).casefold()


def split_path(path: str) -> list[str]:
    """Returns the components of a POSIX or Windows path, without `.` and `..`."""
    return [part for part in re.split(r"[\\/]", path.strip()) if part not in ("", ".", "..")]


def get_file_name(path: str) -> str:
    """Returns the last component of a POSIX or Windows path, or "" if it has none."""
    return "".join(split_path(path)[-1:])


def normalize_stem(name: str) -> str:
    """Returns the normalized `name` without its image suffix. Other dots are part of the stem."""
    name = normalize_name(name)
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix in IMAGE_SUFFIXES else name


def get_natural_sort_key(name: str) -> list[int | str]:
    """Sorts frame9 before frame10."""
    return [int(x) if index % 2 else x for index, x in enumerate(re.split(r"(\d{1,100})", name))]


def count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = zip(first, second, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


class ImageIndex:
    """The images of a source, indexed by stem.

    One of `mask_files` is found only by a reference that states its directory and its name.
    """

    def __init__(self, source: Source, mask_files: Container[Path] = ()) -> None:
        self._source = source
        self._directories: dict[Path, tuple[str, ...]] = {}
        # Keys are (form of the stem, stem); `_iterate_lookup_keys` gives the order of the forms.
        self._by_key: dict[tuple[str, str], list[Path]] = collections.defaultdict(list)
        self._by_directory: dict[Hashable, list[Path]] = collections.defaultdict(list)
        self._masks: dict[tuple[str, ...], list[Path]] = collections.defaultdict(list)
        for path in source.images:
            directories = self._normalize_directories(path)
            if path in mask_files:
                self._masks[*directories[-1:], normalize_name(path.name)].append(path)
            elif not any(map(_MASK_DIRECTORIES.fullmatch, directories)):
                self._directories[path] = directories
                decoded = _decode_stem(path.name)
                self._by_key["exact", normalize_stem(path.name)].append(path)
                self._by_key["decoded", decoded].append(path)
                if prefix := _UPLOAD_PREFIX.match(decoded):
                    self._by_key["unprefixed", decoded[prefix.end() :]].append(path)
        for key, paths in self._by_key.items():
            for path in paths if len(paths) > _MAX_UNFILTERED_CANDIDATES else ():
                for directory in set(self._directories[path]):
                    self._by_directory[directory, key].append(path)
        self._splits = {infer_split(directories) for directories in set(self._directories.values())}

    @property
    def images(self) -> list[Path]:
        """Every image that is not a mask."""
        return list(self._directories)

    def has_image(self, name: str) -> bool:
        """Returns whether an image matches `name`, ignoring its directory and image suffix."""
        return any(key in self._by_key for key in _iterate_lookup_keys([get_file_name(name)]))

    def resolve_references(
        self, references: Sequence[ImageReference], log: ConversionLog
    ) -> list[Path | None]:
        """Returns the image of each reference, or None if it is missing.

        If two references match one image, the reference of higher priority gets it.
        """
        matches = _drop_distant_matches([self._find_best_match(r) for r in references])
        winners: dict[Path, _Match] = {}
        for match in filter(None, matches):
            if match.priority > winners.setdefault(match.path, match).priority:
                winners[match.path] = match
        return [
            match.path if match and _accept_match(match, winners[match.path], log) else None
            for match in matches
        ]

    def _find_best_match(self, reference: ImageReference) -> _Match | None:
        annotation, is_sidecar = reference.annotation, reference.is_sidecar
        *stated_directories, name = split_path(reference.stated_path) or [""]
        stated_parents = [normalize_name(directory) for directory in reversed(stated_directories)]
        group = (annotation.parent, () if is_sidecar else tuple(stated_parents))
        masks = self._masks.get((*stated_parents[:1], normalize_name(name)), [])
        if stated_parents and len(masks) == 1:
            return _Match(reference, masks[0], [], 0, (), group)
        own_directories = self._normalize_directories(annotation)
        own_stem = normalize_name(annotation.stem)
        hints = own_directories if is_sidecar else (*own_directories, own_stem)
        split = infer_split(hints)

        # Label directories do not add to proximity: the images in them are masks and previews.
        hint_words = {*hints, *(hint.rpartition("_")[2] for hint in hints[-1:])}
        hint_words -= LABEL_DIRECTORIES
        own_location = _drop_label_directories(own_directories)

        def rank_image(path: Path) -> tuple[Rank, Rank]:
            """Returns the proximity of the image's directory, then the tie-breakers."""
            directories = self._directories[path]
            stated_parent_count = count_common_prefix(stated_parents, directories[::-1])
            proximity = (
                directories == own_directories if is_sidecar else stated_parent_count,
                split is not None and infer_split(directories) == split,
                count_common_prefix(own_location, _drop_label_directories(directories)),
                len(hint_words.intersection(directories)),
            )
            return proximity, (
                directories == own_directories,
                is_sidecar and _decode_name(path.name) == _decode_name(annotation.stem),
                _decode_name(path.name) == _decode_name(name),
                path.name == name or path.stem == annotation.stem,
                stated_parent_count,
                not _IMAGE_DIRECTORIES.isdisjoint(directories),
                -len(directories),
            )

        def is_in_same_split(path: Path) -> bool:
            """Splits often reuse file names, so an image of another split is no candidate."""
            image_split = infer_split(self._directories[path])
            if split is None or image_split in (None, split) or split not in self._splits:
                return True
            return infer_split(stated_directories) == image_split

        names = [annotation.stem, name] if is_sidecar else [name]
        for lookup_index, key in enumerate(_iterate_lookup_keys(names)):
            candidates = self._list_candidates(key, (*hints, *stated_parents))
            ranked = [(rank_image(path), path) for path in candidates if is_in_same_split(path)]
            if ranked:
                best_rank, path = max(ranked)
                ties = sorted(other for rank, other in ranked if rank == best_rank)[:-1]
                return _Match(reference, path, ties, lookup_index, best_rank[0], group)
        return None

    def _list_candidates(self, key: tuple[str, str], directories: Sequence[str]) -> list[Path]:
        """Filters a frequent stem, such as a video's first frame, by the rare `directories`."""
        paths = self._by_key.get(key, [])
        if len(paths) <= _MAX_UNFILTERED_CANDIDATES:
            return paths
        groups = (self._by_directory.get((directory, key), []) for directory in directories)
        rare_groups = (group for group in groups if len(group) <= _MAX_UNFILTERED_CANDIDATES)
        return list({path for group in rare_groups for path in group}) or paths

    def _normalize_directories(self, path: Path) -> tuple[str, ...]:
        return tuple(map(normalize_name, self._source.parts(path)[:-1]))


def _decode_name(name: str) -> str:
    """Reverses URL encoding, which may be applied twice and may include the directories."""
    if "%" in name:
        name = get_file_name(urllib.parse.unquote(urllib.parse.unquote(name)))
    return normalize_name(name).translate(_SPACE_SUBSTITUTES)


def _decode_stem(name: str) -> str:
    return normalize_stem(_decode_name(name))


def _iterate_lookup_keys(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields the index keys for file `names`, strictest first.

    The upload prefix is removed from only one side of a comparison, because a date such as
    `20240101-` has the same form.
    """
    yield from (("exact", normalize_stem(name)) for name in names)
    # Label Studio's local storage states a path as `?d=PATH`; other query strings are signatures.
    stems = [_decode_stem(name.removeprefix("?d=").partition("?")[0]) for name in names]
    yield from (("decoded", stem) for stem in stems)
    yield from (("decoded", _UPLOAD_PREFIX.sub("", stem)) for stem in stems)
    yield from (("unprefixed", stem) for stem in stems)


def _drop_label_directories(directories: Sequence[str]) -> list[str]:
    return [directory for directory in directories if directory not in LABEL_DIRECTORIES]


def _drop_distant_matches(matches: list[_Match | None]) -> list[_Match | None]:
    """Drops each match to a duplicate file name that stands in for a missing image.

    Such a match has a lower proximity than the best match of its group, and than the best match
    into its image's directory.
    """
    max_proximity: dict[Hashable, Rank] = collections.defaultdict(tuple)
    for match in filter(None, matches):
        for key in (match.group, match.path.parent):
            max_proximity[key] = max(max_proximity[key], match.proximity)
    return [
        match
        if match
        and match.proximity >= min(max_proximity[match.group], max_proximity[match.path.parent])
        else None
        for match in matches
    ]


def _accept_match(match: _Match, winner: _Match, log: ConversionLog) -> bool:
    """Returns whether `match` gets its image. Logs an ambiguity between files that differ."""
    reference, path = match.reference, match.path
    annotation, winning_annotation = reference.annotation, winner.reference.annotation
    if match.priority < winner.priority:
        return False
    if reference.is_sidecar and winning_annotation != annotation:
        if not filecmp.cmp(winning_annotation, annotation, shallow=False):
            conflict = f"it and {log.name(winning_annotation)} both describe {log.name(path)}"
            log.problem(annotation, f"{conflict}. Remove one of them.")
        return False
    if tie := next((p for p in match.ties if not filecmp.cmp(path, p, shallow=False)), None):
        log.problem(annotation, f"its image could be {log.name(tie)} or {log.name(path)}")
    if winning_annotation == annotation and _have_different_parents(reference, winner.reference):
        stated_paths = f"{winner.reference.stated_path} and {reference.stated_path}"
        log.problem(annotation, f"it names {stated_paths}, but there is only {log.name(path)}")
    if (stated_name := get_file_name(reference.stated_path)) not in ("", path.name, path.stem):
        log.repair(path, "image found under another name", f"stated as {stated_name}")
    return True


def _have_different_parents(first: ImageReference, second: ImageReference) -> bool:
    parents = [split_path(normalize_name(r.stated_path))[-2:-1] for r in (first, second)]
    return all(parents) and parents[0] != parents[1]
