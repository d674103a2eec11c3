"""Resizing, normalizing and padding an image, the same way in training and serving."""

from collections.abc import Sequence

import tensorflow as tf

DEFAULT_SIZE_DIVISIBILITY = 32
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


class Preprocessor:
    """Fits images into `input_size`, in either orientation, keeping their aspect ratio.

    Sizes are int32 [2]: height, width. An image's canvas depends on that image alone, so it
    gets the same detections in any batch.

    Args:
        pixel_mean, pixel_std: by RGB channel, for pixel values from 0 to 255.
        size_divisibility: both sides of a canvas are multiples of it.
        tile_scale: the factor that an image is resized by before it is cut into tiles of at most
            `input_size`. 0 disables tiling.
    """

    def __init__(
        self,
        input_size: Sequence[int],
        pixel_mean: Sequence[float] = IMAGENET_MEAN,
        pixel_std: Sequence[float] = IMAGENET_STD,
        size_divisibility: int = DEFAULT_SIZE_DIVISIBILITY,
        tile_scale: float = 0,
    ) -> None:
        self.pixel_mean = tuple(map(float, pixel_mean))
        self.pixel_std = tuple(map(float, pixel_std))
        self.size_divisibility = size_divisibility
        self.tile_scale = float(tile_scale)
        self._short_side, self._long_side = sorted(input_size[:2])

    def compute_target_size(self, size: tf.Tensor) -> tf.Tensor:
        """The size that an image is resized to."""
        size = tf.cast(size, tf.float32)
        scale = tf.minimum(
            self._short_side / tf.reduce_min(size), self._long_side / tf.reduce_max(size)
        )
        return tf.maximum(tf.cast(tf.round(size * scale), tf.int32), 1)

    def compute_tiled_size(self, size: tf.Tensor) -> tf.Tensor:
        """The size that an image is resized to before it is cut into tiles.

        It is the target size if tiling is off, or if the image fits in one tile at `tile_scale`.
        """
        target = self.compute_target_size(size)
        if not self.tile_scale:
            return target
        scaled = tf.cast(tf.round(tf.cast(size, tf.float32) * self.tile_scale), tf.int32)
        is_tiled = tf.reduce_any(scaled > self._orient_input_size(size))
        return tf.where(is_tiled, tf.maximum(scaled, target), target)

    def compute_tile_size(self, size: tf.Tensor) -> tf.Tensor:
        """The size of every tile of an image, in pixels of its tiled size."""
        return tf.minimum(self.compute_tiled_size(size), self._orient_input_size(size))

    def _orient_input_size(self, size: tf.Tensor) -> tf.Tensor:
        landscape = [self._short_side, self._long_side]
        return tf.where(size[0] > size[1], landscape[::-1], landscape)

    def compute_canvas_size(self, target: tf.Tensor) -> tf.Tensor:
        """The size that a resized image is padded to."""
        multiple = self.size_divisibility
        return (target + multiple - 1) // multiple * multiple

    def compute_max_canvas_size(self) -> tuple[int, int]:
        """The height and width of the largest canvas in landscape."""
        return self.compute_canvas_size(self._short_side), self.compute_canvas_size(self._long_side)

    def resize(self, pixels: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """uint8 [h, w, 3] to normalized float32 [*target, 3]."""
        # Bilinear sampling skips pixels once it shrinks by more than half.
        image = tf.cond(
            tf.reduce_any(tf.shape(pixels)[:2] > 2 * target),
            lambda: tf.image.resize(pixels, target, method="area"),
            lambda: tf.image.resize(pixels, target),
        )
        # Broadcasting over whole rows is several times faster than over three channels.
        rows = tf.reshape(image, [target[0], -1])
        mean = tf.tile(self.pixel_mean, target[1:])
        std = tf.tile(self.pixel_std, target[1:])
        return tf.reshape((rows - mean) / std, [target[0], target[1], 3])

    def pad(self, image: tf.Tensor) -> tf.Tensor:
        """Pads [h, w, 3] at the bottom and right, to its canvas."""
        size = tf.shape(image)[:2]
        margin = self.compute_canvas_size(size) - size
        padded = tf.pad(image, [[0, margin[0]], [0, margin[1]], [0, 0]])
        return tf.ensure_shape(padded, [None, None, 3])

    def __call__(self, pixels: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """uint8 [h, w, 3] to the detector's input, float32 [*canvas, 3]."""
        return self.pad(self.resize(pixels, target))
