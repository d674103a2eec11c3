import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from official.core import config_definitions

from ctx_tf.configs import schema
from ctx_tf.modeling.parameter_groups import ParameterGroup, assign_parameter_groups
from ctx_tf.optimization import optimizers
from tests import tiny


def build_optimizer(optimizer_type, runtime=None, **settings):
    learning_rate = {"type": "constant", "constant": {"learning_rate": 0.1}}
    config = schema.Optimization()
    config.override({"optimizer": {"type": optimizer_type}, "learning_rate": learning_rate})
    config.override(settings)
    return optimizers.build_optimizer(config, runtime)


@pytest.mark.parametrize("optimizer_type", ["sgd", "adam", "adamw"])
def test_build_optimizer_scales_learning_rate_of_backbone_group(optimizer_type):
    backbone, head = tf.Variable(1.0, name="a"), tf.Variable(1.0, name="backbone/kernel")
    assign_parameter_groups({ParameterGroup.BACKBONE: [backbone]})
    optimizer = build_optimizer(optimizer_type, backbone_learning_rate_factor=0.25)
    optimizer.apply_gradients([(tf.constant(1.0), backbone), (tf.constant(1.0), head)])
    np.testing.assert_allclose([backbone.numpy(), head.numpy()], [0.975, 0.9], atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("replica_count", [None, 2])
def test_build_optimizer_applies_groups_to_mixed_precision_replicas(dtype, replica_count):
    """The optimizer gets no model and creates its slots in the step, as under `train_lib`."""
    strategy = tiny.get_strategy(replica_count) if replica_count else tf.distribute.get_strategy()
    with strategy.scope():
        layer = tf_keras.layers.Layer(dtype=f"mixed_{dtype}")
        variables = [layer.add_weight(name, (2, 2), initializer="zeros") for name in "abc"]
        groups = {
            ParameterGroup.BACKBONE: variables[:1],
            ParameterGroup.HIDDEN_KERNEL: variables[2:],
        }
        assign_parameter_groups(groups)
        runtime = config_definitions.RuntimeConfig(mixed_precision_dtype=dtype)
        optimizer = build_optimizer(
            "adamw", runtime, backbone_learning_rate_factor=0.25, muon_rate_factor=2.0
        )

    def apply_step():
        optimizer.apply_gradients([(tf.ones([2, 2]), variable) for variable in variables])

    tf.function(lambda: strategy.run(apply_step), autograph=False)()
    for variable, step in zip(variables, [0.025, 0.1, 0.1 * 2 * 0.2], strict=True):
        for copy in strategy.experimental_local_results(variable):
            np.testing.assert_allclose(copy.numpy(), -step, rtol=1e-3)


def test_swap_weights_twice_changes_no_bit():
    model = tf_keras.Sequential([tf_keras.layers.Dense(50, use_bias=False, input_shape=[4])])
    (kernel,) = model.trainable_variables
    optimizer = build_optimizer("sgd", ema={"average_decay": 0.5, "dynamic_decay": False})
    optimizer.shadow_copy(model)
    optimizer.apply_gradients([(tf.ones_like(kernel), kernel)])
    trained = kernel.numpy()
    optimizer.swap_weights()
    np.testing.assert_allclose(kernel, trained / 2)
    optimizer.swap_weights()
    np.testing.assert_array_equal(kernel, trained)
