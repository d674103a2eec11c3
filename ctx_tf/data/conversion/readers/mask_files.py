"""Pairing of mask files with their images by name, so that no reader takes a mask for an image."""

import collections
import dataclasses
import functools
import re
from collections.abc import Hashable, Iterator
from pathlib import Path

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.image_index import LABEL_DIRECTORIES, normalize_name, normalize_stem
from ctx_tf.data.conversion.readers.label_maps import is_piecewise_constant, read_label_map
from ctx_tf.data.conversion.source import Source
from ctx_tf.data.conversion.splits import infer_split

type Words = tuple[str, ...]

_MASK_SUFFIXES = (".png", ".tif", ".tiff")
_SIDECAR_SUFFIXES = (".json", ".txt", ".xml")
_MASK_WORD = re.compile(
    r"(inst|seg|ped)?masks?|inst(ances?)?|seg(mentation)?s?|semantic|label(map)?s?|ann(ot)?s?|gt"
    r"|annotations?|groundtruth|truth|targets?"
)
_NEUTRAL_WORD = re.compile(r"(jpeg|png)?(image|img)s?|jpe?g|png|rgb|ground|ped|objects?|class|ids?")
_SEMANTIC_WORDS = frozenset({"semantic", "class"})
_INSTANCE_WORD = re.compile(r"inst(ances?|masks?)?|object")
_FACE_MASK_CLASS = re.compile(r"\b(no|non|with|without|wearing) masks?\b")
_ID_WORD = re.compile(r"\d+|[a-f]{1,2}")
_MAX_EXTRA_WORD_COUNT = 3


@dataclasses.dataclass(frozen=True, slots=True)
class MaskFile:
    image: Path | None  # None if the image is missing
    class_name: str = ""  # from the mask's name or directory
    is_single_object: bool = False  # The image has a numbered file for each object.
    is_semantic: bool = False  # Its name says that the values are classes.
    is_instance: bool = False  # Its name says that the values are objects.


@dataclasses.dataclass(frozen=True, slots=True)
class _Name:
    words: Words  # without those that mark a mask or an image
    mask_word_count: int
    is_semantic: bool = False
    is_instance: bool = False


def find_mask_files(source: Source) -> dict[Path, MaskFile]:
    """Returns the masks among `source.images`.

    A mask's path has more words such as "mask" or "label" than its image's, and is otherwise
    named after it. One file of each directory is decoded, to exclude photographs of face masks.
    """
    if not any(path.suffix.lower() in _MASK_SUFFIXES for path in source.images):
        return {}
    parse_name = functools.cache(_parse_name)
    names = {
        path: [*map(parse_name, source.parts(path)[:-1]), _parse_name(path.stem)]
        for path in source.images
    }
    counts = {path: sum(name.mask_word_count for name in names[path]) for path in names}
    candidates = [p for p in names if counts[p] and p.suffix.lower() in _MASK_SUFFIXES]
    if not candidates:
        return {}
    # Under each key, only the paths with the fewest mask words can be the image.
    images: dict[Hashable, list[Path]] = {}
    for path in sorted(names, key=counts.__getitem__):
        *directories, stem = names[path]
        for key in _list_keys(directories, stem.words):
            group = images.setdefault(key, [])
            if not group or counts[group[0]] == counts[path]:
                group.append(path)

    sidecars: dict[str, set[Path]] = collections.defaultdict(set)
    for path in source.list_files(*_SIDECAR_SUFFIXES):
        sidecars[normalize_stem(path.stem)].add(path.parent)
    by_directory: dict[Path, dict[Path, MaskFile]] = collections.defaultdict(dict)
    for path in candidates:
        is_semantic = any(name.is_semantic for name in names[path][-3:])
        is_instance = any(name.is_instance for name in names[path][-2:])
        mask = MaskFile(None)
        for key, extra_words, is_single_object in _iterate_lookups(names[path]):
            group = images.get(key, [])
            if len(group) == 1 and counts[group[0]] < counts[path]:
                class_name = _find_class_name(extra_words, names[path], names[group[0]])
                mask = MaskFile(group[0], class_name, is_single_object, is_semantic, is_instance)
                break
        if not _is_labelled_image(path, mask, sidecars.get(normalize_stem(path.name), set())):
            by_directory[path.parent][path] = mask

    masks: dict[Path, MaskFile] = {}
    for group_masks in by_directory.values():
        paired = {path: mask.image for path, mask in group_masks.items() if mask.image}
        if paired and _is_mask_content(next(iter(paired))):
            image_word_count = max(counts[image] for image in paired.values())
            masks |= {
                p: m for p, m in group_masks.items() if m.image or counts[p] > image_word_count
            }
    return masks


def _is_labelled_image(path: Path, mask: MaskFile, sidecar_directories: set[Path]) -> bool:
    """Whether an annotation file with the stem of `path` describes it rather than `mask.image`."""
    if not mask.image or normalize_stem(path.name) != normalize_stem(mask.image.name):
        return bool(mask.image and sidecar_directories)
    return (
        path.parent in sidecar_directories
        and path.suffix == mask.image.suffix
        and normalize_name(path.parent.name) not in LABEL_DIRECTORIES
    )


def _parse_name(name: str) -> _Name:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    words = re.findall(r"[^\W\d_]+|\d+", normalize_name(spaced))
    if _FACE_MASK_CLASS.search(" ".join(words)):
        return _Name(tuple(words), 0)
    other_words = [word for word in words if not _MASK_WORD.fullmatch(word)]
    mask_word_count = len(words) - len(other_words)
    is_semantic = bool(mask_word_count) and not _SEMANTIC_WORDS.isdisjoint(words)
    kept_words = tuple(word for word in other_words if not _NEUTRAL_WORD.fullmatch(word))
    is_instance = bool(mask_word_count) and any(map(_INSTANCE_WORD.fullmatch, words))
    return _Name(kept_words, mask_word_count, is_semantic, is_instance)


def _list_keys(directories: list[_Name], stem: Words) -> list[Hashable]:
    """Returns the keys of an image, strictest first: its directories, its split, its stem."""
    location = tuple(word for name in directories for word in name.words)
    return [("location", location, stem), ("split", infer_split(location), stem), ("stem", stem)]


def _iterate_lookups(names: list[_Name]) -> Iterator[tuple[Hashable, Words, bool]]:
    """Yields an image key, the stem's words beyond it, and whether the file is one object's."""
    *directories, stem = names
    strict_key, *loose_keys = _list_keys(directories, stem.words)
    yield strict_key, (), False
    # masks/IMAGE/1.png, or IMAGE/masks/1.png beside IMAGE/images/IMAGE.png
    for index in range(len(directories) - 1, max(len(directories) - 3, -1), -1):
        if image_words := directories[index].words:
            keys = [_list_keys(directories[:end], image_words) for end in (index, index + 1)]
            own_keys = [keys[0][0], keys[1][0], _list_keys(directories[: index + 1], ())[0]]
            yield from ((key, stem.words, True) for key in own_keys)
    yield from ((key, (), False) for key in loose_keys if stem.words)
    # masks/IMAGE_1.png, or masks/IMAGE_CLASS_1.png
    for count in range(1, min(_MAX_EXTRA_WORD_COUNT + 1, len(stem.words))):
        extra_words = stem.words[-count:]
        is_numbered = any(word.isdecimal() for word in extra_words)
        for key in _list_keys(directories, stem.words[:-count]):
            yield key, extra_words, is_numbered


def _find_class_name(extra_words: Words, mask_names: list[_Name], image_names: list[_Name]) -> str:
    """Returns the words of IMAGE_CLASS_1.png, or the directory of masks/CLASS/IMAGE.png."""
    words = [word for word in extra_words if not _ID_WORD.fullmatch(word)]
    if words and len(extra_words) <= _MAX_EXTRA_WORD_COUNT:  # A long hash has more words.
        return " ".join(words)
    if len(mask_names) < 3 or not mask_names[-3].mask_word_count:
        return ""
    directory_words = mask_names[-2].words
    is_image_directory = any(name.words == directory_words for name in image_names)
    is_class = not is_image_directory and not infer_split(directory_words)
    return " ".join(directory_words) if is_class else ""


def _is_mask_content(path: Path) -> bool:
    try:
        return is_piecewise_constant(read_label_map(path))
    except InvalidInputError, OSError:
        return True  # The mask reader reports it.
