"""Maps a sample's objects onto the upright image, clips them, and drops those without an area."""

import dataclasses

import numpy as np
from PIL import Image

from ctx_tf.data.conversion.coordinate_frames import CoordinateFrame, has_same_aspect_ratio
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.samples import Instance, Sample
from ctx_tf.images.decoding import apply_orientation
from ctx_tf.structures.mask_codec import (
    Rle,
    array_to_rle,
    compute_rle_area,
    polygons_to_rle,
    rle_to_array,
)

_ROUNDING_TOLERANCE = 0.01  # Pixels. Smaller differences come from the digits that a format keeps.


@dataclasses.dataclass(frozen=True)
class RepairedObjects:
    instances: list[Instance]
    boxes: np.ndarray  # [N, 4] as ymin, xmin, ymax, xmax in pixels.
    areas: np.ndarray  # [N]
    masks: list[Rle | None]


def repair_objects(
    sample: Sample, frame: CoordinateFrame, size: tuple[int, int], log: ConversionLog
) -> RepairedObjects:
    """`size` is the upright image's width and height."""
    stated = np.array([instance.box for instance in sample.instances], float).reshape(-1, 2, 2)
    corners = np.sort(frame.map_points(stated, size), axis=1)
    clipped = corners.clip(0, size)
    box_sizes = clipped[:, 1] - clipped[:, 0]
    is_empty = (corners[:, 1] - corners[:, 0]).min(axis=1) < _ROUNDING_TOLERANCE
    is_kept = box_sizes.min(axis=1) >= _ROUNDING_TOLERANCE
    is_clipped = np.abs(corners - clipped).max(axis=(1, 2)) > _ROUNDING_TOLERANCE
    is_reversed = (stated[:, 0] > stated[:, 1]).any(axis=1)
    for add_entry, cause, is_affected in [
        (log.omit, "box with no area", is_empty),
        (log.omit, "box outside its image", ~is_kept & ~is_empty),
        (log.repair, "box clipped to its image", is_kept & is_clipped),
        (log.repair, "box corners put in order", is_kept & is_reversed),
    ]:
        for index in np.flatnonzero(is_affected):
            add_entry(sample.image, cause, f"object {index + 1}, {sample.instances[index].name}")

    instances = [sample.instances[index] for index in np.flatnonzero(is_kept)]
    area_scale = 1 if sample.normalized else np.prod(size) / np.prod(frame.extent)
    areas = [
        instance.area * area_scale if instance.area else width * height
        for instance, (width, height) in zip(instances, box_sizes[is_kept], strict=True)
    ]
    masks = [_map_mask(instance, frame, size) for instance in instances]
    for instance, mask in zip(instances, masks, strict=True):
        if mask is None and (instance.polygons or instance.rle):
            cause = "mask that is empty or of another shape than its image (box kept)"
            log.omit(sample.image, cause, instance.name)
    boxes = clipped[is_kept, :, ::-1].reshape(-1, 4)
    return RepairedObjects(instances, boxes, np.array(areas), masks)


def _map_mask(instance: Instance, frame: CoordinateFrame, size: tuple[int, int]) -> Rle | None:
    width, height = size
    rle = instance.rle
    if instance.polygons:
        polygons = [frame.map_points(polygon, size) for polygon in instance.polygons]
        rle = polygons_to_rle(polygons, height, width)
    elif rle and (frame.orientation != 1 or rle["size"] != [height, width]):
        mask = apply_orientation(Image.fromarray(rle_to_array(rle)), frame.orientation)
        if not has_same_aspect_ratio(mask.size, size) and tuple(rle["size"][::-1]) != frame.extent:
            return None
        rle = array_to_rle(np.asarray(mask.resize(size, Image.Resampling.NEAREST)))
    return rle if rle and compute_rle_area(rle) else None
