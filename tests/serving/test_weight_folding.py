import pytest
import tensorflow as tf

from ctx_tf.serving.export.passes.weight_folding import detach_function


@pytest.mark.parametrize(
    ("mirrored", "fold_weights", "expected_weights"),
    [(False, True, [5, 6]), (True, True, [5, 6]), (False, False, [2, 3, 5])],
)
def test_detach_function_copies_used_weights(mirrored, fold_weights, expected_weights):
    strategy = (
        tf.distribute.MirroredStrategy(["CPU:0"]) if mirrored else tf.distribute.get_strategy()
    )
    with strategy.scope():
        kernel, scale, shift, unused = (tf.Variable([value]) for value in (2.0, 3.0, 5.0, 9.0))
    offset = tf.constant([100.0])

    def compute_outputs(x):
        y = x * (kernel * scale) + offset
        return {"y": tf.cond(x[0] > 0, lambda: y + shift, lambda: y), "z": (x + 1, x + unused)[0]}

    detached, weights = detach_function(
        compute_outputs, [tf.TensorSpec([1])], fold_weights=fold_weights
    )
    assert sorted(weight.numpy()[0] for weight in weights) == expected_weights
    run = tf.function(detached, autograph=False)
    assert run(tf.constant([1.0]))["y"] == 111
    assert run(tf.constant([-1.0]))["y"] == 94
