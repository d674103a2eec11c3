"""Augmentations: registered functions that `task.train_data.parser.augmentations` lists in order.

Each runs inside the `tf.data` graph without AutoGraph, and must draw its random numbers from the
seed that it is given, with `tf.random.stateless_*`.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from ctx_tf.configs import schema
from ctx_tf.utils.registry import Registry

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class LabelledImage(NamedTuple):
    """An image and its G objects, before resizing and normalization."""

    pixels: tf.Tensor  # uint8 [h, w, 3]
    output_size: tf.Tensor  # int32 [2], the height and width that `pixels` will be resized to
    max_size: tf.Tensor  # int32 [2], the output size that this image has without augmentation
    # float32 [G, 4]: ymin, xmin, ymax, xmax as fractions of the image. They are clipped afterwards.
    boxes: tf.Tensor
    labels: tf.Tensor  # int32 [G], from 1
    is_crowd: tf.Tensor  # bool [G]
    masks: tf.Tensor | None  # uint8 [G, m, m], each spanning its box; None without a mask head
    # int64 [], consecutive for the image's fixed views; None if every draw is new.
    view_index: tf.Tensor | None = None


# From an image, an int64 [2] seed and the parser's settings to the augmented image.
type Augmentation = Callable[[LabelledImage, tf.Tensor, schema.Parser], LabelledImage]

AUGMENTATIONS = Registry[Augmentation]("augmentation")
register_augmentation = AUGMENTATIONS.register


def apply_augmentations(
    image: LabelledImage, seed: tf.Tensor, config: schema.Parser
) -> LabelledImage:
    """Derives each augmentation's seed from its name, so adding one changes no other's draws."""
    for name in config.augmentations:
        named_seed = tf.random.experimental.stateless_fold_in(seed, zlib.crc32(name.encode()))
        image = AUGMENTATIONS.get(name)(image, named_seed, config)
    return image


def scale_size(size: tf.Tensor, factor: float | tf.Tensor) -> tf.Tensor:
    """Multiplies int32 [2] by a scalar or by [2], rounding to at least 1."""
    return tf.maximum(tf.cast(tf.round(tf.cast(size, tf.float32) * factor), tf.int32), 1)


@register_augmentation("scale_jitter")
def jitter_scale(image: LabelledImage, seed: tf.Tensor, config: schema.Parser) -> LabelledImage:
    factor = tf.random.stateless_uniform([], seed, config.aug_scale_min, config.aug_scale_max)
    return image._replace(output_size=scale_size(image.output_size, factor))


@register_augmentation("vertical_flip")
def flip_vertically(image: LabelledImage, seed: tf.Tensor, config: schema.Parser) -> LabelledImage:
    return _flip_randomly(image, seed, axis=0) if config.aug_rand_vflip else image


@register_augmentation("horizontal_flip")
def flip_horizontally(
    image: LabelledImage, seed: tf.Tensor, config: schema.Parser
) -> LabelledImage:
    return _flip_randomly(image, seed, axis=1) if config.aug_rand_hflip else image


@register_augmentation("crop")
def crop_to_max_size(image: LabelledImage, seed: tf.Tensor, config: schema.Parser) -> LabelledImage:
    """Keeps a random window of an image whose `output_size` has grown past its `max_size`."""
    return crop_window(image, tf.random.stateless_uniform([2], seed))


@register_augmentation("color_jitter")
def jitter_color(image: LabelledImage, seed: tf.Tensor, config: schema.Parser) -> LabelledImage:
    """Keeps the hue, which can define a class."""
    if not (strength := config.aug_color_jitter):
        return image
    factors = tf.random.stateless_uniform([3], seed, 1 - strength, 1 + strength)
    brightness, contrast, saturation = tf.unstack(factors)
    colors = tf.reshape(tf.cast(image.pixels, tf.float32), [-1, 3])
    mixing = saturation * tf.eye(3) + (1 - saturation) * tf.constant(_LUMA_WEIGHTS)[:, tf.newaxis]
    offset = brightness * (1 - contrast) * tf.reduce_mean(colors)
    colors = colors @ (brightness * contrast * mixing) + (offset + 0.5)
    pixels = tf.reshape(tf.saturate_cast(colors, tf.uint8), tf.shape(image.pixels))
    return image._replace(pixels=tf.ensure_shape(pixels, image.pixels.shape))


def crop_window(
    image: LabelledImage, position: tf.Tensor, anchor: tf.Tensor | None = None
) -> LabelledImage:
    """Keeps the part of an image that fits `max_size` at the scale of `output_size`.

    Args:
        position: float32 [2] in [0, 1), from the first to the last possible window.
        anchor: float32 [2], y and x as fractions of the image. If given, the window holds this
            point at `position`, unless it would then extend past the image.
    """
    size, output_size = tf.shape(image.pixels)[:2], tf.minimum(image.output_size, image.max_size)
    window = scale_size(size, tf.cast(output_size / image.output_size, tf.float32))
    if anchor is None:
        origin = position * tf.cast(size - window + 1, tf.float32)
    else:
        origin = anchor * tf.cast(size, tf.float32) - position * tf.cast(window, tf.float32)
    origin = tf.clip_by_value(tf.cast(origin, tf.int32), 0, size - window)
    pixels = tf.slice(image.pixels, tf.pad(origin, [[0, 1]]), tf.concat([window, [3]], 0))
    scale, shift = (tf.tile(tf.cast(x / window, tf.float32), [2]) for x in (size, origin))
    return image._replace(pixels=pixels, output_size=output_size, boxes=image.boxes * scale - shift)


def _flip_randomly(image: LabelledImage, seed: tf.Tensor, axis: int) -> LabelledImage:
    if image.view_index is None:
        is_flipped = tf.random.stateless_uniform([], seed) < 0.5
    else:  # Two consecutive views differ in either flip, and four have every combination.
        index = image.view_index
        is_flipped = tf.equal((index if axis else index + index // 2) % 2, 1)
    edges = tf.unstack(image.boxes, axis=1)
    edges[axis], edges[axis + 2] = 1 - edges[axis + 2], 1 - edges[axis]
    masks = image.masks
    return image._replace(
        pixels=tf.cond(is_flipped, lambda: tf.reverse(image.pixels, [axis]), lambda: image.pixels),
        boxes=tf.where(is_flipped, tf.stack(edges, axis=1), image.boxes),
        masks=None if masks is None else tf.where(is_flipped, tf.reverse(masks, [axis + 1]), masks),
    )
