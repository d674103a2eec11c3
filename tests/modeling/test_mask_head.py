import numpy as np
import pytest
import tensorflow as tf
from official.vision.modeling.heads import instance_heads

from ctx_tf.modeling.heads.mask_head import MaskHead


@pytest.mark.parametrize("setting", ["class_agnostic", "use_separable_conv", None])
def test_mask_head_equals_stock_head(setting):
    options = {"num_classes": 5, "num_convs": 2, "num_filters": 6}
    options |= {setting: True} if setting else {}
    head, stock = MaskHead(14, use_batch_norm=True, **options), instance_heads.MaskHead(**options)
    rng = np.random.default_rng(0)
    maps, labels = tf.constant(rng.normal(size=(3, 4, 4, 7)), tf.float32), tf.constant([4, 1, 4])
    head(maps, labels), stock([maps[None], labels[None]])
    stock_weights = {weight.name.partition("/")[2]: weight for weight in stock.weights}
    for weight in head.weights:
        weight.assign(rng.uniform(0 if "variance" in weight.name else -1, 1, weight.shape))
        stock_weights.pop(weight.name.partition("/")[2]).assign(weight)
    assert not stock_weights

    expected = stock([maps[None], labels[None]])[0]
    np.testing.assert_allclose(head(maps, labels), expected, atol=1e-4)
