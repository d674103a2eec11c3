import gc
import random
import weakref

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from ctx_tf.runtime.private_apis import (
    disable_device_autotuning,
    limit_graph_optimization,
    release_custom_gradients,
    share_constants,
    use_random_seed,
)


def read_call_config():
    serialized = context.context().function_call_options.config_proto_serialized
    return tf.compat.v1.ConfigProto.FromString(serialized)


def test_limit_graph_optimization_changes_two_passes_within_the_block_only():
    before = read_call_config()
    with pytest.raises(KeyError), limit_graph_optimization():
        inside = read_call_config()
        raise KeyError
    assert read_call_config() == before != inside
    rewrites = before.graph_options.rewrite_options
    rewrites.meta_optimizer_iterations = rewrites.ONE
    rewrites.memory_optimization = rewrites.NO_MEM_OPT
    assert inside == before


def test_share_constants_merges_equal_values_on_one_device_within_the_block():
    @tf.function(autograph=False)
    def scale(x):
        with share_constants():
            results = [x * 2.0, x * 2.0, x * 3.0, x * [2.0], tf.cast(x, tf.int32) * 2]
            with tf.device("CPU:1"):
                results.append(x * 2.0)
        return [*results, x * 2.0]

    assert [x.numpy().tolist() for x in scale(tf.constant(5.0))] == [10, 10, 15, [10], 10, 10, 10]
    operations = scale.get_concrete_function(tf.constant(5.0)).graph.get_operations()
    assert sum(op.type == "Const" for op in operations) == 6


@pytest.mark.parametrize("in_branch", [False, True])
def test_release_custom_gradients_keeps_gradient_and_frees_graph(in_branch):
    @tf.custom_gradient
    def triple_gradient(x):
        return x + 0, lambda upstream: 3 * upstream

    def differentiate(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = triple_gradient(x)
        return tape.gradient(y, x)

    def run(x):
        with release_custom_gradients():
            if in_branch:
                return tf.cond(x > 0, lambda: differentiate(x), lambda: x)
            return differentiate(x)

    function = tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec([]))
    assert function(tf.constant(1.0)) == 3
    graph = weakref.ref(function.graph)
    del function
    gc.collect()
    assert graph() is None


def test_disable_device_autotuning_applies_to_iterators_created_within_the_block():
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")
    dataset = strategy.distribute_datasets_from_function(lambda _: tf.data.Dataset.range(3))

    def read_autotune_option():
        iterator = iter(dataset)
        assert list(map(int, iterator)) == [0, 1, 2]
        (device_iterator,) = iterator._iterators[0]._iterator._device_iterators
        return device_iterator._dataset.options().autotune.enabled

    with disable_device_autotuning():
        assert read_autotune_option() is False
    assert read_autotune_option() is None


def test_use_random_seed_repeats_its_draws_and_restores_the_callers_state():
    def draw_numbers():
        return random.random(), np.random.random(), float(tf.random.uniform([]))

    random.seed(1)
    np.random.seed(1)
    draws = []
    for _ in range(2):
        with use_random_seed(7):
            draws.append(draw_numbers())
    assert draws[0] == draws[1]
    assert draw_numbers()[:2] == (random.Random(1).random(), np.random.RandomState(1).random())
