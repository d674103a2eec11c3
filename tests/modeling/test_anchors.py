import numpy as np
import tensorflow as tf
from official.vision.ops import anchor

from ctx_tf.configs import schema
from ctx_tf.modeling.rpn.anchors import AnchorGenerator


def test_anchor_generator_equals_model_garden():
    config = schema.Anchor(num_scales=2, aspect_ratios=[0.5, 1.0, 3.0], anchor_size=5.0)
    stock = anchor.Anchor(3, 4, 2, config.aspect_ratios, 5.0, [64, 96]).multilevel_boxes
    for level in (3, 4):
        cells = tf.zeros([1, 64 >> level, 96 >> level, 1])
        boxes, _ = AnchorGenerator(config)(level, cells, tf.constant([[64.0, 96.0]]))
        np.testing.assert_allclose(boxes, np.reshape(stock[str(level)], [-1, 4]), atol=1e-4)


def test_anchor_generator_doubles_size_per_octave():
    config = schema.Anchor(aspect_ratios=[1.0], anchor_size=8.0, num_octaves=3)
    boxes, _ = AnchorGenerator(config)(4, tf.zeros([1, 1, 1, 1]), tf.constant([[16.0, 16.0]]))
    np.testing.assert_allclose(boxes[:, 2] - boxes[:, 0], [128, 256, 512])


def test_anchor_generator_masks_padding():
    image_sizes = tf.constant([[32.0, 48.0], [16.0, 17.0]])
    _, valid = AnchorGenerator(schema.Anchor())(4, tf.zeros([2, 2, 3, 1]), image_sizes)
    expected = np.repeat([[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0]], 3, axis=1)
    np.testing.assert_array_equal(valid, expected)
