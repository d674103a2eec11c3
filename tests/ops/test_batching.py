import pytest
import tensorflow as tf

from ctx_tf.ops.batching import map_images, round_up_count


@pytest.mark.parametrize(
    ("gpus", "expected"), [([], [4, 4, 16, 20, 100, 800]), (["GPU"], [16, 16, 16, 32, 128, 1024])]
)
def test_round_up_count_gives_gpus_powers_of_two(monkeypatch, gpus, expected):
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda device_type: gpus)
    counts = tf.constant([0, 3, 16, 17, 100, 799])
    assert [int(round_up_count(count, 4)) for count in counts] == expected


@pytest.mark.parametrize(("batch_size", "has_loop"), [(3, False), (None, True)])
def test_map_images_unrolls_batches_of_known_size(batch_size, has_loop):
    @tf.function(input_signature=[tf.TensorSpec([batch_size, 2])], autograph=False)
    def subtract_maxima(rows):
        return map_images(lambda a, b: a - tf.reduce_max(b), [rows, 2 * rows], tf.TensorSpec([2]))

    result = subtract_maxima([[1.0, 2], [3, 0], [0, 0]])
    assert result.numpy().tolist() == [[-3, -2], [-3, -6], [0, 0]]
    operations = subtract_maxima.get_concrete_function().graph.get_operations()
    assert any("While" in op.type for op in operations) == has_loop
