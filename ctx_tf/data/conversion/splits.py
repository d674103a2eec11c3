"""Recognizes the names of splits in the names of files and directories."""

import collections
import functools
import re
from collections.abc import Collection, Iterable, Sequence

SPLITS = ("train", "val", "test")

_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training", "trainval", "trainset", "valminusminival"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "valset", "minival"], "val"),
    **dict.fromkeys(["eval", "evaluation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}
# These also occur in class names: valid_tickets, train_station, test_tubes.
_AMBIGUOUS_WORDS = {"dev", "test", "testing", "train", "training", "valid"}
# These do so only as the first word: evaluation_forms beside tax_forms.
_MODIFIER_WORDS = {"eval", "evaluation", "validation"}
_GENERIC_WORD = re.compile(
    r"(annotation|image|img|instance|label|(tf)?rec(ord)?)s?|coco|data(set)?|obj|of|set|voc"
    r"|json|[ct]sv|xml"
)

type RelativePath = tuple[str, ...]


def infer_split(names: Sequence[str]) -> str | None:
    """Returns the split of the last name that has one, as val2017 or instances_Train does."""
    return next(filter(None, map(_parse_split, reversed(names))), None)


def is_split_name(name: str) -> bool:
    """True for val_list and train2017, but not for VOC's list of one class, such as cat_val."""
    return re.sub(r"autosplit|files|list|[\d_ -]", "", name.lower()) in _SPLIT_BY_WORD


class SplitNames:
    """Distinguishes the names of splits from class names that contain the same words."""

    def __init__(
        self, image_directories: Iterable[RelativePath], other_paths: Iterable[RelativePath]
    ) -> None:
        """`other_paths` are the directories of labels and the files that describe many images."""
        # For each directory, its entries and whether they hold images.
        entries: dict[RelativePath, dict[str, bool]] = collections.defaultdict(dict)
        for paths, holds_images in [(other_paths, False), (image_directories, True)]:
            for path in paths:
                for depth, name in enumerate(path):
                    entries[path[:depth]][name] = holds_images
        self._class_names = {name for x in entries.values() for name in _find_class_names(x)}
        names = {name for x in entries.values() for name in x if _parse_split(name)}
        names -= self._class_names
        # If no other split is named, blood_test and test_tubes are not splits.
        if all(_parse_split(name) == "test" and _list_subject_words(name) for name in names):
            self._class_names |= names
        self._split_counts = {
            parent: len(_list_splits(siblings.keys() - self._class_names))
            for parent, siblings in entries.items()
        }

    def get_split(self, path: RelativePath) -> str | None:
        """A name whose sibling names another split takes priority over one without."""
        names = {depth: name for depth, name in enumerate(path) if name not in self._class_names}
        paired = [x for depth, x in names.items() if self._split_counts.get(path[:depth], 0) > 1]
        return infer_split(paired) or infer_split(list(names.values()))


def _find_class_names(siblings: dict[str, bool]) -> list[str]:
    """Finds names such as valid_tickets beside forged_tickets, or valid beside expired.

    `siblings` maps each name to whether it holds images.
    """
    splits = _list_splits(siblings)
    if not splits or _has_train_counterpart(siblings):
        return []
    others = {name: _list_subject_words(name) for name in siblings if not _parse_split(name)}

    def is_class_name(name: str) -> bool:
        words, subject = _list_words(name), _list_subject_words(name)
        if (not subject and words != ["valid"]) or subject in others.values():
            return False  # As in train_images, or in cats_valid beside cats.
        shares_subject = any(subject & other_subject for other_subject in others.values())
        if not set(words) & _SPLIT_BY_WORD.keys() <= _AMBIGUOUS_WORDS:
            return shares_subject and words[0] in _MODIFIER_WORDS
        has_image_sibling = any(others[other] and siblings[other] for other in others)
        return shares_subject or (has_image_sibling and len(splits) == 1)

    return [name for name in siblings if _parse_split(name) and is_class_name(name)]


def _has_train_counterpart(names: Collection[str]) -> bool:
    """True for train_cats beside val_cats or val, but not beside valid_tickets."""
    train_subjects = [_list_subject_words(x) for x in names if _parse_split(x) == "train"]
    other_subjects = [_list_subject_words(x) for x in names if _parse_split(x) in ("val", "test")]
    return any(a & b or not a or not b for a in train_subjects for b in other_subjects)


def _list_splits(names: Collection[str]) -> set[str]:
    return set(filter(None, map(_parse_split, names)))


def _list_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _list_subject_words(name: str) -> set[str]:
    """Returns the words that name neither a split nor a kind of file."""
    return {
        x for x in _list_words(name) if x not in _SPLIT_BY_WORD and not _GENERIC_WORD.fullmatch(x)
    }


@functools.lru_cache(maxsize=4096)
def _parse_split(name: str) -> str | None:
    words = _list_words(name)
    splits = {_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD}
    if splits == {"test", "val"} and "dev" in words:
        return "test"
    return splits.pop() if len(splits) == 1 else None
