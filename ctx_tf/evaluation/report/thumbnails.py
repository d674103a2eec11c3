"""Thumbnails with box overlays. The page draws the boxes and labels, so that names stay text."""

import dataclasses
import io

import numpy as np
from PIL import Image

from ctx_tf.data.records import Record
from ctx_tf.evaluation.error_analysis import DetectionError
from ctx_tf.evaluation.matching import classify_matches, match_image
from ctx_tf.evaluation.report.charts import encode_data_url
from ctx_tf.evaluation.scored_split import ScoredSplit
from ctx_tf.structures.detections import ContextTrace, Detections

_THUMBNAIL_SIZE = np.array([420, 560])  # Height and width.
_BACKGROUND_COLOR = "#0f172a"
_MAX_DETECTIONS = 12


@dataclasses.dataclass(frozen=True)
class Overlay:
    box: np.ndarray  # ymin, xmin, ymax, xmax: in image pixels, or in a thumbnail from 0 to 1.
    css_class: str
    text: str = ""
    opacity: float = 1.0


@dataclasses.dataclass(frozen=True)
class Thumbnail:
    data_url: str
    overlays: list[Overlay]
    caption: str


def render_error(split: ScoredSplit, error: DetectionError, image: Image.Image) -> Thumbnail:
    record, detections = split.ground_truth[error.image_index], split.detections[error.image_index]
    overlays = []
    if error.object_index is not None:
        name = split.classes[record.labels[error.object_index] - 1]
        overlays.append(Overlay(record.boxes[error.object_index], "ground-truth", name))
    if error.detection_index is not None:
        overlays.append(_build_overlay(split, detections, error.detection_index, "false-positive"))
    return _render_thumbnail(record, image, overlays, record.file_name, crop=True)


def render_context_trace(
    split: ScoredSplit, image_index: int, trace: ContextTrace, image: Image.Image, min_score: float
) -> list[Thumbnail]:
    """Renders the detections before and after refinement, and the top region with its neighbors."""
    record = split.ground_truth[image_index]
    # Refinement changes the scale of the scores, so both sides show the same number of detections.
    count = int(np.clip((trace.after.scores >= min_score).sum(), 1, _MAX_DETECTIONS))
    thumbnails = []
    for stage, detections in (("Before", trace.before), ("After", trace.after)):
        classified = classify_matches(match_image(record, detections)[:count])
        is_true = classified.is_true_positive
        css_classes = np.full(min(count, len(detections.scores)), "ignored", object)
        css_classes[classified.matches["detection"]] = np.where(
            is_true, "true-positive", "false-positive"
        )
        overlays = [_build_overlay(split, detections, *item) for item in enumerate(css_classes)]
        caption = f"{stage}: {is_true.sum()} true and {(~is_true).sum()} false positives"
        thumbnails.append(_render_thumbnail(record, image, overlays[::-1], caption, crop=False))

    weights = trace.neighbor_weights
    overlays = [
        Overlay(box, "neighbor", opacity=0.15 + 0.85 * weight / weights.max())
        for box, weight in zip(trace.neighbor_boxes, weights, strict=True)
        if weight > 0
    ]
    caption = f"The top-scoring region and its context of {len(overlays)}"
    overlays.append(Overlay(trace.region_box, "region"))
    return [*thumbnails, _render_thumbnail(record, image, overlays, caption, crop=True)]


def _build_overlay(
    split: ScoredSplit, detections: Detections, index: int, css_class: str
) -> Overlay:
    text = f"{split.classes[detections.labels[index] - 1]} {detections.scores[index]:.2f}"
    return Overlay(detections.boxes[index], css_class, text)


def _render_thumbnail(
    record: Record, image: Image.Image, overlays: list[Overlay], caption: str, *, crop: bool
) -> Thumbnail:
    """Shows the surroundings of the overlays if `crop`, and otherwise the whole image."""
    size = np.array([record.height, record.width], float)
    origin, extent = _compute_window(size, np.array([x.box for x in overlays]) if crop else None)
    low, high = np.maximum(origin, 0), np.minimum(origin + extent, size)
    scale = _THUMBNAIL_SIZE / extent
    height, width = np.maximum(((high - low) * scale).round().astype(int), 1).tolist()
    top, left = ((low - origin) * scale).round().astype(int).tolist()
    # The caller may have decoded the image at a reduced size.
    ymin, xmin, ymax, xmax = (np.array([low, high]) / size * image.size[::-1]).ravel().tolist()
    patch = image.convert("RGB").resize(
        (width, height), box=(xmin, ymin, xmax, ymax), reducing_gap=2
    )
    canvas = Image.new("RGB", _THUMBNAIL_SIZE[::-1].tolist(), _BACKGROUND_COLOR)
    canvas.paste(patch, (left, top))
    jpeg = io.BytesIO()
    canvas.save(jpeg, "JPEG", quality=78)
    normalized = [
        dataclasses.replace(overlay, box=((overlay.box.reshape(2, 2) - origin) / extent).ravel())
        for overlay in overlays
    ]
    return Thumbnail(encode_data_url("image/jpeg", jpeg.getvalue()), normalized, caption)


def _compute_window(size: np.ndarray, boxes: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the origin and extent [2] of a window that has the thumbnail's aspect ratio.

    It contains `boxes` [N, 4] with a margin, or the whole image if `boxes` is None.
    """
    center, scale = size / 2, (size / _THUMBNAIL_SIZE).max()
    if boxes is not None:
        low, high = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
        center = (low + high) / 2
        scale = min(scale, max(1.6 * ((high - low) / _THUMBNAIL_SIZE).max(), 0.4))
    extent = _THUMBNAIL_SIZE * scale
    max_origin = size - extent
    clipped = np.clip(center - extent / 2, 0, max_origin)
    return np.where(max_origin > 0, clipped, max_origin / 2), extent
