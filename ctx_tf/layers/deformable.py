"""Deformable convolution and deformable position-sensitive RoI pooling (Dai et al., 2017).

Both use a sparse product that XLA lacks, so they do not run under `jit_compile`.
"""

from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from ctx_tf.ops.deformable_sampling import get_position_dtype, sample_grids


def deform_conv2d(
    maps: tf.Tensor, offsets: tf.Tensor, kernel: tf.Tensor, dilation: int = 1
) -> tf.Tensor:
    """A convolution of stride 1, padded with zeros, whose taps move by `offsets`.

    Args:
        maps: [B, H, W, C].
        offsets: [B, H, W, G * kh * kw * 2] in cells, ordered by group, tap and then dy, dx.
            Each of the G groups moves C / G consecutive channels.
        kernel: [kh, kw, C, F], with kh and kw odd.
        dilation: The distance between taps before they move.

    Returns:
        [B, H, W, F].
    """
    rows, columns, channels, filters = kernel.shape
    taps = rows * columns
    groups, remainder = divmod(offsets.shape[-1], 2 * taps)
    if rows % 2 == 0 or columns % 2 == 0:
        raise ValueError(f"The sides of kernel must be odd; got {rows}x{columns}.")
    if remainder or not groups or channels % groups:
        raise ValueError(
            f"offsets must have {2 * taps} channels per group, and the group count must divide "
            f"the {channels} channels of maps; got {offsets.shape[-1]} offset channels."
        )
    batch_size, height, width = tf.unstack(tf.shape(maps)[:3])
    grid_shape = [batch_size, height * width * taps, groups]

    def compute_positions(cells: tf.Tensor, steps: np.ndarray) -> tf.Tensor:
        undeformed = tf.cast(cells[..., None] + dilation * steps.ravel(), get_position_dtype(maps))
        return tf.broadcast_to(tf.reshape(undeformed, [-1, 1]), grid_shape)[None]

    ys, xs = tf.meshgrid(tf.range(height), tf.range(width), indexing="ij")
    steps_y, steps_x = np.indices([rows, columns])
    shifts = tf.transpose(tf.reshape(offsets, [-1, groups, taps, 2]), [0, 2, 1, 3])
    samples = sample_grids(
        tf.reshape(maps, [batch_size, height, width, groups, channels // groups]),
        compute_positions(ys, steps_y - rows // 2),
        compute_positions(xs, steps_x - columns // 2),
        tf.reshape(shifts, [*grid_shape, 2]),
        extend_edges=False,
    )
    return tf.nn.conv2d(
        tf.reshape(samples, [batch_size, height, width, taps * channels]),
        tf.reshape(kernel, [1, 1, taps * channels, filters]),
        1,
        "VALID",
    )


def build_offset_predictor(
    kernel_size: int, dilation: int, groups: int, **kwargs: Any
) -> tf_keras.layers.Conv2D:
    """The convolution that gives `deform_conv2d` its offsets, initialized to zero."""
    return tf_keras.layers.Conv2D(
        groups * kernel_size**2 * 2,
        kernel_size,
        padding="same",
        dilation_rate=dilation,
        kernel_initializer="zeros",
        **kwargs,
    )


@tf_keras.utils.register_keras_serializable("ctx_tf")
class DeformableConv2D(tf_keras.layers.Layer):
    """Maps [B, H, W, C] to [B, H, W, filters], moving its taps by offsets that it predicts.

    It starts as a regular convolution of stride 1 with "same" padding.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int = 3,
        dilation: int = 1,
        offset_groups: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.kernel_size = kernel_size
        self.dilation = dilation
        self.offset_groups = offset_groups
        self.offsets = build_offset_predictor(
            kernel_size, dilation, offset_groups, name="offsets", dtype=self.dtype_policy
        )

    def build(self, input_shape: tf.TensorShape) -> None:
        shape = (self.kernel_size, self.kernel_size, input_shape[-1], self.filters)
        self.kernel = self.add_weight("kernel", shape, initializer="he_uniform")
        self.bias = self.add_weight("bias", (self.filters,), initializer="zeros")

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        outputs = deform_conv2d(maps, self.offsets(maps), self.kernel, self.dilation)
        return tf.nn.bias_add(outputs, self.bias)

    def get_config(self) -> dict[str, Any]:
        names = ("filters", "kernel_size", "dilation", "offset_groups")
        return super().get_config() | {name: getattr(self, name) for name in names}


@tf_keras.utils.register_keras_serializable("ctx_tf")
class DeformablePositionSensitivePooling(tf_keras.layers.Layer):
    """Pools each bin of a box from that bin's own channels, after moving it by a learned offset.

    Args:
        bins: A box is divided into bins x bins parts.
        samples: Each bin is the mean of samples x samples bilinear samples.
        offset_scale: An offset of 1 moves a bin by this fraction of the box's height or width.
    """

    def __init__(
        self, bins: int = 7, samples: int = 4, offset_scale: float = 0.1, **kwargs: Any
    ) -> None:
        # Without autocast, boxes keep their precision under a mixed policy.
        super().__init__(autocast=False, **kwargs)
        self.bins = bins
        self.samples = samples
        self.offset_scale = offset_scale

    def call(
        self, score_maps: tf.Tensor, boxes: tf.Tensor, offset_maps: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Pools the boxes. Gradients flow to both kinds of maps, not to the boxes.

        Args:
            score_maps: [B, H, W, bins * bins * C], ordered by the bin's row, its column, then C.
            boxes: [B, R, 4] as ymin, xmin, ymax, xmax in cells. Cell i spans i to i + 1.
            offset_maps: [B, H, W, bins * bins * 2] in the same order, dy before dx. The offsets
                are pooled from them with undeformed bins. Without them no bin moves.

        Returns:
            [B, R, bins, bins, C], of the type of `score_maps`.
        """
        bin_count = self.bins**2
        channels, remainder = divmod(score_maps.shape[-1], bin_count)
        if remainder:
            raise ValueError(
                f"score_maps must have a multiple of {bin_count} channels; "
                f"got {score_maps.shape[-1]}."
            )
        if offset_maps is not None and offset_maps.shape[-1] != 2 * bin_count:
            raise ValueError(
                f"offset_maps must have {2 * bin_count} channels; got {offset_maps.shape[-1]}."
            )
        boxes = tf.stop_gradient(tf.cast(boxes, get_position_dtype(score_maps)))
        batch_size, box_count = tf.unstack(tf.shape(boxes)[:2])
        corners = boxes[:, :, None, :2] - 0.5
        sizes = boxes[:, :, None, 2:] - boxes[:, :, None, :2]
        within_bin = (np.arange(self.samples) + 0.5).reshape(-1, 1, 1, 1) / self.samples
        ys, xs = (
            corners[..., axis] + sizes[..., axis] * ((bin_indices.ravel() + within_bin) / self.bins)
            for axis, bin_indices in enumerate(np.indices([self.bins, self.bins]))
        )

        def pool_bins(maps: tf.Tensor, shifts: tf.Tensor) -> tf.Tensor:
            shape = [*tf.unstack(tf.shape(maps)[:3]), bin_count, maps.shape[-1] // bin_count]
            return sample_grids(tf.reshape(maps, shape), ys, xs, shifts, extend_edges=True)

        shifts = tf.zeros([batch_size, box_count, bin_count, 2], boxes.dtype)
        if offset_maps is not None:
            shifts = (
                pool_bins(tf.cast(offset_maps, boxes.dtype), shifts) * self.offset_scale * sizes
            )
        return tf.reshape(
            pool_bins(score_maps, shifts), [batch_size, box_count, self.bins, self.bins, channels]
        )

    def get_config(self) -> dict[str, Any]:
        names = ("bins", "samples", "offset_scale")
        return super().get_config() | {name: getattr(self, name) for name in names}
