"""Finds adjacent video frames and near duplicates by the distances between thumbnails.

Thresholds are fractions of the dataset's own typical distance, so images that are merely all alike,
such as blood smears or scanned pages, are not matched.
"""

import numpy as np

# Measured on real datasets: adjacent frames of drone video are within 0.25 of the typical distance,
# and no two distinct blood smears are within 0.4.
_ADJACENT_THRESHOLD = 0.4
_DUPLICATE_THRESHOLD = 0.15
_TYPICAL_PERCENTILE = 75  # Above the median, which in a set of two videos lies within a video.
_SAMPLED_PAIR_COUNT = 4096
_NEIGHBOR_COUNT = 8
_PROJECTION_SIZE = 12
_PROJECTION_MARGIN = 2  # A random projection preserves distances only approximately.
_CHUNK_SIZE = 2048


def find_similar_pairs(thumbnails: np.ndarray, may_be_adjacent: np.ndarray) -> np.ndarray:
    """Returns pairs of indices, [P, 2], with a few pairs for each image at most.

    Args:
        thumbnails: uint8 [N, height, width, 3], in the order of the file names.
        may_be_adjacent: bool [N - 1], whether images i and i + 1 could be frames of one video.
    """
    count = len(thumbnails)
    random = np.random.default_rng(0)
    first, offsets = random.integers([[0], [1]], count, (2, _SAMPLED_PAIR_COUNT))
    sampled = np.stack([first, (first + offsets) % count], axis=1)
    typical = float(np.percentile(_compute_distances(thumbnails, sampled), _TYPICAL_PERCENTILE))

    adjacent = np.flatnonzero(may_be_adjacent)[:, None] + [0, 1]
    radius = _DUPLICATE_THRESHOLD * typical
    neighbors = _find_neighbors(thumbnails, radius, random)
    return np.concatenate(
        [
            adjacent[_compute_distances(thumbnails, adjacent) < _ADJACENT_THRESHOLD * typical],
            neighbors[_compute_distances(thumbnails, neighbors) < radius],
        ]
    )


def _compute_features(thumbnails: np.ndarray) -> np.ndarray:
    """Returns [N, D]. The mean color is subtracted, so that exposure has little effect."""
    pixels = thumbnails.astype(np.float32)
    return (pixels - pixels.mean(axis=(1, 2), keepdims=True)).reshape(len(pixels), -1)


def _compute_distances(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    distances = np.empty(len(pairs), np.float32)
    for start in range(0, len(pairs), _CHUNK_SIZE):
        first, second = pairs[start : start + _CHUNK_SIZE].T
        differences = _compute_features(thumbnails[first].astype(np.int16) - thumbnails[second])
        distances[start : start + _CHUNK_SIZE] = np.linalg.norm(differences, axis=1)
    return distances


def _find_neighbors(
    thumbnails: np.ndarray, radius: float, random: np.random.Generator
) -> np.ndarray:
    """Returns candidate pairs [P, 2]: each image's approximate nearest neighbors near `radius`."""
    from scipy.spatial import KDTree  # Slow to import, and only an automatic split needs it.

    projection = random.normal(0, _PROJECTION_SIZE**-0.5, (thumbnails[0].size, _PROJECTION_SIZE))
    points = np.concatenate(
        [
            _compute_features(thumbnails[start : start + _CHUNK_SIZE]) @ projection
            for start in range(0, len(thumbnails), _CHUNK_SIZE)
        ]
    )
    # A tree cannot divide equal points, so it holds one of each.
    unique, first_indices = np.unique(points, axis=0, return_index=True)
    distances, indices = KDTree(unique).query(
        points, _NEIGHBOR_COUNT, eps=3, distance_upper_bound=_PROJECTION_MARGIN * radius
    )
    rows, ranks = np.isfinite(distances).nonzero()
    pairs = np.stack([rows, first_indices[indices[rows, ranks]]], axis=1)
    return pairs[pairs[:, 0] != pairs[:, 1]]
