"""The second stage's predictions for its regions."""

from typing import NamedTuple

import tensorflow as tf

from ctx_tf.ops.box_coder import ROI_BOX_CODER


class Regions(NamedTuple):
    """RoIs with the box head's classification and regression. Class 0 is the background."""

    rois: tf.Tensor  # [B, M, 4]
    valid: tf.Tensor  # [B, M]
    features: tf.Tensor  # [B, M, D]
    logits: tf.Tensor  # [B, M, K + 1]
    deltas: tf.Tensor  # [B, M, K + 1, 4], or [B, M, 1, 4] if regression is class-agnostic

    def compute_class_scores(self) -> tf.Tensor:
        """Foreground probabilities [B, M, K]."""
        return tf.nn.softmax(self.logits)[..., 1:]

    def compute_final_scores(self, threshold: float, quality: tf.Tensor | None = None) -> tf.Tensor:
        """Class scores [B, M, K] times `quality` [B, M], or zero where below `threshold`."""
        scores = self.compute_class_scores()
        eligible = self.valid[..., tf.newaxis] & (scores >= threshold)
        if quality is not None:
            scores *= quality[..., tf.newaxis]
        return tf.where(eligible, scores, 0.0)

    def gather_deltas(self, labels: tf.Tensor) -> tf.Tensor:
        """The deltas [B, M, 4] of each region's label [B, M]."""
        if self.deltas.shape[2] == 1:
            return self.deltas[:, :, 0]
        return tf.gather(self.deltas, labels, batch_dims=2)


class Refinement(NamedTuple):
    """Regions after context refinement."""

    regions: Regions  # With the refined class logits, and the features that they came from.
    boxes: tf.Tensor  # [B, M, 4], each region's box before this refinement
    class_scores: tf.Tensor  # [B, M, K], before this refinement
    corrections: tf.Tensor  # [B, M, 4], deltas to apply after the box head's
    quality_logits: tf.Tensor | None  # [B, M]

    def compute_final_boxes(self, image_sizes: tf.Tensor) -> tf.Tensor:
        return ROI_BOX_CODER.apply_deltas(self.boxes, self.corrections, image_sizes)

    def replace_final_boxes(self, boxes: tf.Tensor) -> Refinement:
        """The same regions, with the corrections that result in `boxes` [B, M, 4]."""
        return self._replace(corrections=ROI_BOX_CODER.compute_deltas(self.boxes, boxes))
