"""Decides from a sample of the data which flips keep its labels and its appearance."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctx_tf.data.descriptors import HORIZONTAL, VERTICAL, Appearance, Descriptors

_OPPOSITE_WORDS = {
    HORIZONTAL: [
        ("left", "right"),
        ("l", "r"),
        ("east", "west"),
        ("cw", "ccw"),
        ("clockwise", "counterclockwise"),
        ("clockwise", "anticlockwise"),
    ],
    VERTICAL: [("up", "down"), ("upper", "lower"), ("top", "bottom"), ("north", "south")],
}
# See `_find_mirrored_pair`. Without such classes, the evidence of photographs stays under 1.5.
_MIN_SWAP_RATE, _MIN_SWAP_EVIDENCE = 0.25, 2.2
# See `_measure_agreement`. It is under 0.06 for photographs and over 0.3 for characters.
_MIN_AGREEMENT, _MIN_CHARACTER_AGREEMENT, _MIN_CLASS_AGREEMENT = 0.2, 0.1, 0.3
_MIN_AGREEMENT_OBJECTS = 6
# See `_bound_vertical_contrast`. It is about 0.35 for photographs and 0 for views from above.
_MAX_VERTICAL_CONTRAST = 0.17
_MIN_VERTICAL_IMAGES = 8


class Flip(NamedTuple):
    is_enabled: bool
    reason: str


def choose_flips(descriptors: Descriptors | None, classes: Sequence[str]) -> tuple[Flip, Flip]:
    """Returns the horizontal flip, which is on unless it does harm, and the vertical one."""
    if reason := next(_find_flip_conflicts(descriptors, classes, HORIZONTAL), None):
        return Flip(False, reason), Flip(False, "it mirrors objects too")
    horizontal = Flip(True, "no class depends on left and right")
    if reason := next(_find_flip_conflicts(descriptors, classes, VERTICAL), None):
        return horizontal, Flip(False, reason)
    if descriptors is None or len(descriptors.images.colors) < _MIN_VERTICAL_IMAGES:
        return horizontal, Flip(False, "too few images to tell whether they are upright")
    if reason := next(_find_upright_evidence(descriptors, classes), None):
        return horizontal, Flip(False, reason)
    return horizontal, Flip(True, "the images have no preferred vertical orientation")


def _find_flip_conflicts(
    descriptors: Descriptors | None, classes: Sequence[str], axis: int
) -> Iterator[str]:
    """Yields the reasons why a flip of `axis` would change what an object is."""
    if names := _find_opposite_names(classes, axis):
        yield f"the classes {names[0]!r} and {names[1]!r} name opposite directions"
    if descriptors is None:
        return
    objects, boxes = descriptors.objects, descriptors.boxes
    layouts = np.hstack([boxes[:, :2] + boxes[:, 2:] - 1, boxes[:, 2:] - boxes[:, :2]])
    flipped_layouts = layouts * np.where(np.arange(4) == axis, -1, 1)
    for features, flipped, relation in [
        (objects.gradients, objects.flip(axis).gradients, "mirror each other"),
        (layouts, flipped_layouts, "lie on opposite sides of the image"),
    ]:
        if labels := _find_mirrored_pair(features, flipped, descriptors):
            first, second = (classes[label - 1] for label in labels)
            yield f"the classes {first!r} and {second!r} {relation}"
    # Names such as 0, 1, 2 are often placeholders, so they only lower the threshold.
    has_characters = 2 * sum(len(name) == 1 for name in classes) > len(classes)
    agreement = _measure_agreement(objects, axis, descriptors.labels, descriptors.image_indices)
    if _compute_mean_agreement(agreement) >= (
        _MIN_CHARACTER_AGREEMENT if has_characters else _MIN_AGREEMENT
    ):
        yield "the objects of each class have one orientation"


def _find_upright_evidence(descriptors: Descriptors, classes: Sequence[str]) -> Iterator[str]:
    labels = descriptors.labels
    agreement = _measure_agreement(descriptors.objects, VERTICAL, labels, descriptors.image_indices)
    for label in np.unique(labels):
        if _compute_mean_agreement(agreement[labels == label]) >= _MIN_CLASS_AGREEMENT:
            yield f"the objects of class {classes[label - 1]!r} are upright"
    # The frames of a fixed camera agree along both axes, wherever it points.
    indices = np.arange(len(descriptors.images.colors))
    vertical, horizontal = (
        _compute_mean_agreement(
            _measure_agreement(descriptors.images, axis, np.zeros_like(indices), indices)
        )
        for axis in (VERTICAL, HORIZONTAL)
    )
    contrast = _bound_vertical_contrast(descriptors)
    if vertical - horizontal >= _MIN_AGREEMENT or contrast > _MAX_VERTICAL_CONTRAST:
        yield "the images have a top and a bottom"


def _find_opposite_names(classes: Sequence[str], axis: int) -> tuple[str, str] | None:
    """Returns two names that differ only in a direction, as leftHand and right_hand do."""
    names = {_split_words(name): name for name in classes}
    for words, name in names.items():
        for word, opposite in _OPPOSITE_WORDS[axis]:
            swapped = tuple(opposite if x == word else x for x in words)
            if word in words and swapped in names:
                return name, names[swapped]
    return None


def _split_words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _find_mirrored_pair(
    features: np.ndarray, flipped: np.ndarray, descriptors: Descriptors
) -> tuple[int, int] | None:
    """Returns two labels whose flipped objects resemble the other class more than their own.

    Each of `flipped` [K, ...] takes the class of its nearest neighbor among the `features` of
    other images. A pair's swap rate is the fraction that takes the other class, minus the fraction
    that keeps its own, averaged over both classes. Chance gives 0, also with unequal classes or
    repeated images, and perfect mirror images give 1. The evidence is that rate times its z-score.
    """
    features, flipped = (x.reshape(len(x), -1) for x in (features, flipped))
    distances = (features**2).sum(axis=1) - 2 * flipped @ features.T
    distances[descriptors.image_indices[:, None] == descriptors.image_indices] = np.inf
    has_neighbor = np.isfinite(distances.min(axis=1))
    labels, classes = np.unique(descriptors.labels, return_inverse=True)
    counts = np.zeros((len(labels), len(labels)))
    np.add.at(counts, (classes, classes[distances.argmin(axis=1)]), has_neighbor)
    totals = np.maximum(counts.sum(axis=1, keepdims=True), 1)
    rates = counts / totals
    own_rates = np.diag(rates)[:, None]
    gains, variances = rates - own_rates, (rates + own_rates) / totals
    swap_rates = (gains + gains.T) / 2
    evidence = 2 * swap_rates**2 / np.sqrt(variances + variances.T + 1e-9)
    evidence *= (np.minimum(gains, gains.T) > 0) & (swap_rates >= _MIN_SWAP_RATE)
    first, second = np.unravel_index(evidence.argmax(), evidence.shape)
    return (labels[first], labels[second]) if evidence.max() >= _MIN_SWAP_EVIDENCE else None


def _isolate_asymmetry(appearance: Appearance, axis: int) -> list[np.ndarray]:
    """Returns the gradients and colors [K, D] that a flip of `axis` negates and the other keeps.

    A diagonal object is asymmetric along both axes without facing either way, so it drops out.
    """
    flipped = appearance.flip(axis)
    parts = zip(appearance, appearance.flip(1 - axis), flipped, flipped.flip(1 - axis), strict=True)
    return [(a + b - c - d).reshape(len(a), -1) for a, b, c, d in parts]


def _measure_agreement(
    appearance: Appearance, axis: int, labels: np.ndarray, image_indices: np.ndarray
) -> np.ndarray:
    """Returns [K]: 1 for a crop that faces as those of its class in other images do, 0 for chance.

    It is the mean cosine of their asymmetries along `axis`, and NaN without such crops.
    """
    asymmetry = _isolate_asymmetry(appearance, axis)[0]
    asymmetry /= np.maximum(np.linalg.norm(asymmetry, axis=1, keepdims=True), 0.1)
    is_pair = (labels[:, None] == labels) & (image_indices[:, None] != image_indices)
    pair_counts = np.where(is_pair.any(axis=1), is_pair.sum(axis=1), np.nan)
    return (asymmetry @ asymmetry.T * is_pair).sum(axis=1) / pair_counts


def _compute_mean_agreement(agreement: np.ndarray) -> float:
    """Returns 0 if too few values are defined."""
    defined = agreement[np.isfinite(agreement)]
    return float(defined.mean()) if len(defined) >= _MIN_AGREEMENT_OBJECTS else 0.0


def _bound_vertical_contrast(descriptors: Descriptors) -> float:
    """Returns an upper confidence bound on the log ratio of vertical to horizontal contrast.

    Under gravity, the top of an image or object differs from its bottom more than its left does
    from its right. The mean over the crops is removed first, since it includes uneven illumination.
    """
    means, variances = [], []
    for appearance in (descriptors.images, descriptors.objects):
        centered = appearance._replace(colors=appearance.colors - appearance.colors.mean(axis=0))
        vertical, horizontal = (
            np.linalg.norm(_isolate_asymmetry(centered, axis)[1], axis=1) + 1
            for axis in (VERTICAL, HORIZONTAL)
        )
        log_ratios = np.log(vertical / horizontal)
        means.append(log_ratios.mean())
        variances.append(log_ratios.var() / len(log_ratios))
    return float(sum(means) + 1.5 * np.sqrt(sum(variances))) / 2
