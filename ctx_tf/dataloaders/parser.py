"""Parses one serialized tf.train.Example into the detector's input and targets."""

import tensorflow as tf

from ctx_tf.configs import schema
from ctx_tf.data.records import BOX_KEYS
from ctx_tf.dataloaders.augmentations import (
    LabelledImage,
    apply_augmentations,
    crop_window,
    scale_size,
)
from ctx_tf.images.graph_decoding import decode_image
from ctx_tf.ops import roi_align
from ctx_tf.ops.boxes import has_area
from ctx_tf.ops.preprocessing import Preprocessor

type Example = dict[str, tf.Tensor]

# An object with less of its area inside the image is ignored, like a crowd.
_MIN_VISIBLE_FRACTION = 0.25
# With tiling, the other examples are tiles that hold the center of a random object.
_WHOLE_IMAGE_FRACTION, _RANDOM_TILE_FRACTION = 0.1, 0.25


def parse_image_size(serialized: tf.Tensor) -> tf.Tensor:
    """Returns the height and width, int32 [..., 2], of examples [...] without decoding them."""
    features = parse_features(serialized, {"image/height": tf.int64, "image/width": tf.int64})
    return tf.cast(tf.stack([features["image/height"], features["image/width"]], -1), tf.int32)


def parse_training_example(
    serialized: tf.Tensor,
    label_map: tf.Tensor,
    seed: tf.Tensor,
    preprocessor: Preprocessor,
    config: schema.Parser,
    include_mask: bool,
    view_index: tf.Tensor | None = None,
) -> Example:
    """Returns an augmented image and its G objects, followed by one row of padding.

    Args:
        label_map: the model's label for each label of the image's dataset.
        seed: int64 [2], for the augmentations and, later, the sampling of anchors and RoIs.
        view_index: int64 [], consecutive for the image's fixed views.

    Returns:
        `image` [H, W, 3], `size` [2], `seed`, `source_id`, `boxes` [G + 1, 4] as ymin, xmin, ymax,
        xmax in pixels, and `labels` and `crowd` [G + 1]. With `include_mask` also `has_mask` and
        uint8 `masks` [G + 1, m, m], which span the unclipped `mask_boxes`.
    """
    list_dtypes = dict.fromkeys(BOX_KEYS, tf.float32)
    list_dtypes |= {"image/object/class/label": tf.int64, "image/object/is_crowd": tf.int64}
    if include_mask:
        list_dtypes["image/object/mask"] = tf.string
    scalar_dtypes = {"image/encoded": tf.string, "image/source_id": tf.string}
    features = parse_features(serialized, scalar_dtypes, list_dtypes)

    pixels, size = decode_image(
        features["image/encoded"],
        lambda size: scale_size(preprocessor.compute_tiled_size(size), config.aug_scale_max),
    )
    target_size = preprocessor.compute_target_size(size)
    boxes = tf.stack([features[key] for key in BOX_KEYS], axis=-1)
    masks = None
    if include_mask:
        masks = _decode_masks(features["image/object/mask"], boxes, size, config.mask_crop_size)
    image = LabelledImage(
        pixels=pixels,
        output_size=target_size,
        max_size=target_size,
        boxes=boxes,
        labels=tf.gather(label_map, features["image/object/class/label"]),
        is_crowd=features["image/object/is_crowd"] > 0,
        masks=masks,
        view_index=view_index,
    )
    if preprocessor.tile_scale:
        image = _sample_tile(image, size, seed, preprocessor)
    image = apply_augmentations(image, seed, config)
    return {
        "image": preprocessor(image.pixels, image.output_size),
        "size": tf.cast(image.output_size, tf.float32),
        "seed": seed,
        "source_id": tf.strings.to_number(features["image/source_id"], tf.int64),
        **_build_targets(image),
    }


def _sample_tile(
    image: LabelledImage, size: tf.Tensor, seed: tf.Tensor, preprocessor: Preprocessor
) -> LabelledImage:
    """Returns a tile of an image of `size`, or sometimes the whole image, as inference has both."""
    draws = tf.random.stateless_uniform([6], tf.random.experimental.stateless_fold_in(seed, 0))
    is_whole = draws[0] < _WHOLE_IMAGE_FRACTION
    image = image._replace(
        output_size=tf.where(is_whole, image.output_size, preprocessor.compute_tiled_size(size)),
        max_size=tf.where(is_whole, image.max_size, preprocessor.compute_tile_size(size)),
    )
    # A random point follows the objects' centers, so an image without objects gets any tile.
    points = tf.concat([(image.boxes[:, :2] + image.boxes[:, 2:]) / 2, [draws[1:3]]], axis=0)
    object_count = tf.shape(image.boxes)[0]
    index = tf.cast(draws[3] * tf.cast(object_count, tf.float32), tf.int32)
    index = tf.where(draws[0] < _WHOLE_IMAGE_FRACTION + _RANDOM_TILE_FRACTION, object_count, index)
    return crop_window(image, draws[4:], anchor=points[index])


def parse_features(
    serialized: tf.Tensor,
    scalar_dtypes: dict[str, tf.DType],
    list_dtypes: dict[str, tf.DType] | None = None,
) -> Example:
    features = {key: tf.io.FixedLenFeature([], dtype) for key, dtype in scalar_dtypes.items()} | {
        key: tf.io.FixedLenSequenceFeature([], dtype, allow_missing=True)
        for key, dtype in (list_dtypes or {}).items()
    }
    return tf.io.parse_example(serialized, features)


def _build_targets(image: LabelledImage) -> Example:
    """Clips the boxes to the image, and drops the objects that are left without area."""
    limits = tf.tile(tf.cast(image.output_size, tf.float32), [2])
    unclipped = image.boxes * limits
    boxes = tf.clip_by_value(unclipped, 0.0, limits)
    visible_fractions = tf.reduce_prod(
        (boxes[:, 2:] - boxes[:, :2]) / (unclipped[:, 2:] - unclipped[:, :2]), axis=1
    )
    targets = {
        "boxes": boxes,
        "labels": image.labels,
        "crowd": image.is_crowd | (visible_fractions < _MIN_VISIBLE_FRACTION),
    }
    if image.masks is not None:
        has_mask = tf.reduce_any(image.masks > 0, axis=[1, 2])
        targets |= {"masks": image.masks, "mask_boxes": unclipped, "has_mask": has_mask}
    indices = tf.where(has_area(boxes))[:, 0]
    return {name: _append_padding_row(tf.gather(rows, indices)) for name, rows in targets.items()}


def _append_padding_row(rows: tf.Tensor) -> tf.Tensor:
    """Target assignment needs at least one row, also in a batch without objects."""
    return tf.concat([rows, tf.zeros([1, *rows.shape[1:]], rows.dtype)], axis=0)


def _decode_masks(pngs: tf.Tensor, boxes: tf.Tensor, size: tf.Tensor, side: int) -> tf.Tensor:
    """Returns uint8 [G, side, side], from 0 to 255, within normalized `boxes` [G, 4].

    Only one full-size mask is in memory at a time.
    """

    def crop_mask(png_and_box: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        png, box = png_and_box
        mask = tf.minimum(tf.io.decode_png(png, channels=1), 1)[tf.newaxis, ..., 0]
        coverage = roi_align.crop_masks(mask, box[tf.newaxis], tf.zeros([1], tf.int32), side)[0]
        return tf.cast(tf.round(coverage * 255), tf.uint8)

    boxes *= tf.cast(tf.tile(size, [2]), tf.float32)
    masks = tf.cond(
        tf.size(pngs) > 0,
        lambda: tf.map_fn(crop_mask, (pngs, boxes), fn_output_signature=tf.uint8),
        lambda: tf.zeros([tf.shape(boxes)[0], side, side], tf.uint8),
    )
    return tf.ensure_shape(masks, [None, side, side])
