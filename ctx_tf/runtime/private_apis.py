"""Every call of a private TensorFlow or Orbit API, each with the reason that it is needed.

Check these first when upgrading either library. Nothing is imported until it is called.

Subclasses that use their base class's private members are in
`modeling/garden_layers.py` and in `optimization/`.
"""

import contextlib
import gc
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

_KEYS_PER_STRATEGY = 1000
_SIMPLIFYING_PASSES = (
    "arithmetic_optimization",
    "constant_folding",
    "layout_optimizer",
    "loop_optimization",
    "shape_optimization",
)


def is_onednn_enabled() -> bool:
    """TensorFlow reads TF_ENABLE_ONEDNN_OPTS once, and has no public query for its choice."""
    from tensorflow.python.util import _pywrap_util_port

    return _pywrap_util_port.IsMklEnabled()


@contextlib.contextmanager
def limit_graph_optimization(simplify: bool = True) -> Iterator[None]:
    """Skips two Grappler passes that slow a graph's first call and speed up no later one.

    It applies to this thread only. `tf.config.optimizer` reaches neither pass. The memory pass
    also logs a long warning for each RoI crop, at any log level.

    Args:
        simplify: if false, the passes that rewrite small operations are skipped too. Each infers
            every shape again, and the time of a training step on a CPU is in its large products.
    """
    import tensorflow as tf
    from tensorflow.python.eager import context

    state = context.context()
    previous = state.function_call_options
    config = tf.compat.v1.ConfigProto.FromString(previous.config_proto_serialized)
    rewrites = config.graph_options.rewrite_options
    rewrites.meta_optimizer_iterations = rewrites.ONE
    rewrites.memory_optimization = rewrites.NO_MEM_OPT
    if not simplify:
        rewrites.disable_tfg_optimizer = True
        for name in _SIMPLIFYING_PASSES:
            setattr(rewrites, name, rewrites.OFF)
    state.function_call_options = context.FunctionCallOptions(previous.executor_type, config)
    try:
        yield
    finally:
        state.function_call_options = previous


@contextlib.contextmanager
def use_op_determinism() -> Iterator[None]:
    """Enables op determinism within the block. The public API cannot read or disable it."""
    from tensorflow.python.framework import config

    was_enabled = config.is_op_determinism_enabled()
    config.enable_op_determinism()
    try:
        yield
    finally:
        if not was_enabled:
            config.disable_op_determinism()


@contextlib.contextmanager
def use_scratch_graph() -> Iterator[None]:
    """A graph that never runs, in which layers create eager variables in a single trace.

    `tf.function` traces twice when variables are created.
    """
    import tensorflow as tf

    graph = tf.__internal__.FuncGraph("build")
    with graph.as_default(), share_constants(), release_custom_gradients():
        yield


@contextlib.contextmanager
def share_constants() -> Iterator[None]:
    """Makes the graph being traced create each distinct constant once, within the block.

    Otherwise a third of its operations are repeated constants, and the time to trace, optimize and
    instantiate a graph is proportional to its size. It replaces a method of this graph only.
    """
    import tensorflow as tf

    graph = tf.compat.v1.get_default_graph()
    create_op, constants = graph._create_op_internal, {}

    def create_or_reuse_op(op_type: str, *args: Any, **kwargs: Any) -> Any:
        if op_type != "Const" or graph._control_dependencies_stack or "attrs" not in kwargs:
            return create_op(op_type, *args, **kwargs)
        key = (
            kwargs["attrs"]["value"].SerializeToString(),
            *(spec.display_name for spec in graph._device_function_stack.peek_objs()),
            *(op.device for op in graph._colocation_stack.peek_objs()),
        )
        if key not in constants:
            constants[key] = create_op(op_type, *args, **kwargs)
        return constants[key]

    graph._create_op_internal = create_or_reuse_op
    try:
        yield
    finally:
        del graph._create_op_internal


@contextlib.contextmanager
def release_custom_gradients() -> Iterator[None]:
    """Unregisters the custom gradients of the graph being traced, at the end of the block.

    `tf.custom_gradient` adds each call's closure to a global registry for good, which would keep
    the graph and all its variables alive. The graph cannot be differentiated afterwards.
    """
    import tensorflow as tf
    from tensorflow.python.framework.ops import gradient_registry

    graph = tf.compat.v1.get_default_graph()
    try:
        yield
    finally:
        nodes = [op.node_def for op in graph.get_operations() if op.type == "IdentityN"]
        for function in graph._functions.values():
            nodes += [x for x in function.cached_definition.node_def if x.op == "IdentityN"]
        for node in nodes:
            if "_gradient_op_type" in node.attr:
                gradient_registry._registry.pop(node.attr["_gradient_op_type"].s.decode(), None)


def branch_on_device(branches: Mapping[str, Callable[[], Any]], default: Callable[[], Any]) -> Any:
    """Runs the branch for the type of device that a loaded graph is placed on.

    The public API can select a device only while tracing.
    """
    import tensorflow as tf

    return tf.__internal__.execute_fn_for_device(branches, default)


@contextlib.contextmanager
def silence_orbit() -> Iterator[None]:
    """Orbit's controller prints the logs of every loop to stdout, and has no option not to."""
    from orbit import controller

    previous, controller._log = controller._log, lambda message: None
    try:
        yield
    finally:
        controller._log = previous


@contextlib.contextmanager
def disable_device_autotuning() -> Iterator[None]:
    """Distributed iterators created within the block start no autotuner for their devices.

    A dataset's options do not reach the iterator of each device, which has nothing to tune. On a
    CPU its autotuner can miss the signal to stop, and closing it then blocks for up to a minute.
    """
    import tensorflow as tf
    from tensorflow.python.data.ops import multi_device_iterator_ops as module

    options = tf.data.Options()
    options.autotune.enabled = False
    create_dataset = module._create_device_dataset
    module._create_device_dataset = lambda *args: create_dataset(*args).with_options(options)
    try:
        yield
    finally:
        module._create_device_dataset = create_dataset


def create_mirrored_strategy(device_names: Sequence[str]) -> Any:
    """A `MirroredStrategy` whose collective keys differ from those of every earlier one.

    Each numbers its keys from 1, so a second strategy on other devices would join the first one's
    group and fail. There is no public way to set the first key.
    """
    import tensorflow as tf

    tf.distribute.MirroredStrategy._collective_key_base += _KEYS_PER_STRATEGY
    return tf.distribute.MirroredStrategy(list(device_names))


def get_branch_graph(op: Any, attribute_name: str) -> Any:
    """The graph of an `If` operation's `then_branch` or `else_branch`. No public API opens one."""
    from tensorflow.python.ops import control_flow_util_v2

    input_shapes = [tensor.shape for tensor in op.inputs[1:]]
    return control_flow_util_v2.get_func_graph(op, input_shapes, op.get_attr(attribute_name).name)


def get_loop_graph(op: Any, attribute_name: str) -> Any:
    """The traced graph of a `While` operation's `cond` or `body`. No public API opens one.

    A graph that is rebuilt from the function's definition would lack the declared shapes.
    """
    return getattr(op, f"_{attribute_name}_graph")


@contextlib.contextmanager
def use_random_seed(seed: int) -> Iterator[None]:
    """Seeds Python, NumPy, TensorFlow and Keras within the block, and restores them afterwards.

    The public API can read neither TensorFlow's global seed nor Keras's seed generator.
    """
    import numpy as np
    import tensorflow as tf
    import tf_keras
    from tensorflow.python.eager import context
    from tf_keras.src.backend import _SEED_GENERATOR

    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(tf.random.set_seed, context.global_seed())
        generator = getattr(_SEED_GENERATOR, "generator", None)
        stack.callback(setattr, _SEED_GENERATOR, "generator", generator)
        tf_keras.utils.set_random_seed(seed)
        yield


@contextlib.contextmanager
def close_training_iterator(trainer: Any) -> Iterator[None]:
    """Stops the input threads of an Orbit trainer after the block. Orbit never does.

    A thread that calls the feature cache while Python exits would crash or hang the process.
    """
    try:
        yield
    finally:
        trainer._train_iter = None
        gc.collect()  # A distributed iterator has reference cycles.


def create_optimizer_slots(optimizer: Any, variables: Sequence[Any]) -> None:
    """A legacy Keras optimizer has no public way to create its slots before the first update."""
    optimizer._create_all_weights(variables)
