"""Infers the coordinate frame of each sample's labels, and maps them onto the upright image.

Tools disagree about EXIF orientation: current ones label the image as it is displayed, older ones
the pixels as they are stored. Images are also resized after they are labelled. The stated size
and the extent of the boxes are the evidence.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.samples import Sample
from ctx_tf.images.inspection import ImageInfo

type Size = tuple[float, float]  # Width and height.

_FIT_TOLERANCE = 1.05  # Boxes that end within this multiple of a size fit it.
_X_FLIP_ORIENTATIONS, _Y_FLIP_ORIENTATIONS = (2, 3, 6, 7), (3, 4, 7, 8)


@dataclasses.dataclass(frozen=True, slots=True)
class CoordinateFrame:
    """Coordinates span `extent`, and are upright once the EXIF `orientation` is applied."""

    extent: Size
    orientation: int

    def map_points(self, points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Maps points [..., 2], as x, y, to pixels of the upright image of `size`."""
        extent = self.extent
        if self.orientation >= 5:
            points, extent = points[..., ::-1], extent[::-1]
        if extent != size:
            points = points * np.divide(size, extent)
        if self.orientation == 1:
            return points
        flips = [self.orientation in _X_FLIP_ORIENTATIONS, self.orientation in _Y_FLIP_ORIENTATIONS]
        return np.where(flips, np.subtract(size, points), points)


def has_same_aspect_ratio(first: Size, second: Size) -> bool:
    """Whether one size is the other scaled, within rounding."""
    tolerance = 0.01 + 1 / min(*first, *second)
    return math.isclose(first[0] * second[1], first[1] * second[0], rel_tol=tolerance)


def infer_frames(
    images: Mapping[Sample, ImageInfo], log: ConversionLog
) -> dict[Sample, CoordinateFrame]:
    """Boxes near the top left fit any frame, so such images follow others with the same sizes."""
    uses_stored = _infer_uses_stored_frame(images)
    actual = {x: info.stored_size if uses_stored[x] else info.size for x, info in images.items()}
    misstated = {
        sample: sample.stated_size
        for sample, info in images.items()
        if sample.stated_size and sample.instances
        if sample.stated_size not in (info.size, info.stored_size)
    }
    overflows: dict[Size, list[bool]] = collections.defaultdict(list)
    resized: set[Size] = set()
    for sample, stated in misstated.items():
        fits_stated, fits_actual = _boxes_fit(sample, stated), _boxes_fit(sample, actual[sample])
        overflows[stated].append(fits_actual and not fits_stated)
        if fits_stated and not fits_actual:
            resized.add(actual[sample])
    placeholders = {size for size, votes in overflows.items() if 2 * sum(votes) >= len(votes)}

    frames = {}
    for sample, info in images.items():
        if uses_stored[sample] and info.orientation != 1 and sample.instances:
            log.repair(sample.image, "objects turned upright with their image")
        extent: Size = (1, 1) if sample.normalized else actual[sample]
        if size := misstated.get(sample):
            extent = _select_extent(
                sample, size, extent, size in placeholders, extent in resized, log
            )
        frames[sample] = CoordinateFrame(extent, info.orientation if uses_stored[sample] else 1)
    return frames


def _infer_uses_stored_frame(images: Mapping[Sample, ImageInfo]) -> dict[Sample, bool]:
    """Whether each sample's labels refer to the pixels before the EXIF orientation is applied.

    Boxes take priority over the stated size: some tools display the image upright, yet state its
    stored size.
    """
    by_size = {sample: _infer_from_size(sample, info) for sample, info in images.items()}
    by_boxes = {sample: _infer_from_boxes(sample, info) for sample, info in images.items()}
    counts = collections.Counter((by_size[sample], by_boxes[sample]) for sample in images)
    evidence = {}
    for sample, size_vote in by_size.items():
        margin = counts[size_vote, True] - counts[size_vote, False]
        vote = margin > 0 if margin and size_vote is not None and sample.stated_size else size_vote
        evidence[sample] = vote if by_boxes[sample] is None else by_boxes[sample]
    # A rotation by 180 degrees or a square image gives no evidence, so it follows the majority.
    votes = list(evidence.values())
    majority = votes.count(True) > votes.count(False)
    return {sample: majority if vote is None else vote for sample, vote in evidence.items()}


def _changes_aspect_ratio(info: ImageInfo) -> bool:
    return not has_same_aspect_ratio(info.stored_size, info.size)


def _infer_from_size(sample: Sample, info: ImageInfo) -> bool | None:
    if info.orientation != 1 and (sample.ignores_exif or sample.normalized):
        return sample.ignores_exif
    if sample.stated_size and _changes_aspect_ratio(info):
        return has_same_aspect_ratio(sample.stated_size, info.stored_size)
    return None


def _infer_from_boxes(sample: Sample, info: ImageInfo) -> bool | None:
    if not _changes_aspect_ratio(info):
        return None
    if sample.stated_size not in (None, info.size, info.stored_size):
        return None
    fits_stored = _boxes_fit(sample, info.stored_size)
    if fits_stored == _boxes_fit(sample, info.size):
        return None
    # A tool that states the upright size applied the orientation, and its boxes may cross the edge.
    if fits_stored and sample.stated_size == info.size and _box_centers_fit(sample, info.size):
        return None
    return fits_stored


def _select_extent(
    sample: Sample,
    stated: Size,
    actual: Size,
    is_placeholder: bool,
    is_resized: bool,
    log: ConversionLog,
) -> Size:
    """Returns the one of two sizes that the boxes refer to.

    Other images' boxes may show that `stated` is a placeholder, or that images were resized to
    `actual`.
    """
    sizes = "stated as {:g}x{:g}, but is {:g}x{:g}".format(*stated, *actual)
    fits_stated, fits_actual = _boxes_fit(sample, stated), _boxes_fit(sample, actual)
    is_swapped = stated == actual[::-1]
    if fits_actual and (is_swapped or is_placeholder or not fits_stated):
        log.repair(sample.image, "wrong stated size ignored", sizes)
        return actual
    if has_same_aspect_ratio(stated, actual) or (fits_stated and is_resized and not is_swapped):
        log.repair(sample.image, "objects scaled to a resized image", sizes)
        return stated
    log.problem(
        sample.annotation,
        f"{sample.image.name} is {sizes}, so it is unclear where its boxes belong. "
        "Correct the size, or restore the image that was labelled.",
    )
    return actual


def _boxes_fit(sample: Sample, size: Size) -> bool:
    width, height = size[0] * _FIT_TOLERANCE, size[1] * _FIT_TOLERANCE
    return all(
        max(instance.box[::2]) <= width and max(instance.box[1::2]) <= height
        for instance in sample.instances
    )


def _box_centers_fit(sample: Sample, size: Size) -> bool:
    return all(
        sum(instance.box[::2]) / 2 <= size[0] and sum(instance.box[1::2]) / 2 <= size[1]
        for instance in sample.instances
    )
