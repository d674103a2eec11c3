"""Conversion between boxes and regression deltas (dy, dx, dh, dw)."""

from dataclasses import dataclass

import tensorflow as tf
from official.vision.ops import box_ops

from ctx_tf.ops.boxes import compute_coordinate_limits


@dataclass(frozen=True)
class BoxCoder:
    """Faster R-CNN's parameterization, with each delta multiplied by its entry of `weights`."""

    weights: tuple[float, float, float, float] | None = None

    def compute_deltas(self, boxes: tf.Tensor, target_boxes: tf.Tensor) -> tf.Tensor:
        """The deltas [B, N, 4] that transform `boxes` into `target_boxes`."""
        return box_ops.encode_boxes(target_boxes, boxes, self.weights)

    def decode_deltas(self, boxes: tf.Tensor, deltas: tf.Tensor) -> tf.Tensor:
        """The inverse of `compute_deltas`, without clipping. No gradient flows to `deltas`."""
        return box_ops.decode_boxes(tf.stop_gradient(deltas), boxes, self.weights)

    def apply_deltas(
        self, boxes: tf.Tensor, deltas: tf.Tensor, image_sizes: tf.Tensor
    ) -> tf.Tensor:
        """As `decode_deltas`, with the result finite and clipped to the image."""
        decoded = self.decode_deltas(boxes, deltas)
        # Diverged weights must cause a non-finite loss, not an error in a pooling kernel.
        decoded = tf.where(tf.math.is_finite(decoded), decoded, 0.0)
        return tf.clip_by_value(decoded, 0.0, compute_coordinate_limits(image_sizes))


RPN_BOX_CODER = BoxCoder()
ROI_BOX_CODER = BoxCoder((10.0, 10.0, 5.0, 5.0))
