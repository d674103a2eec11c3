"""Passes that change how a serving graph's float32 convolutions run on a CPU.

Both select convolutions by their shapes when the graph's inputs have `typical_shapes`, by tensor
name. The rewritten graph still accepts any shape, and runs on any device.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import tensorflow as tf

from ctx_tf.ops import winograd
from ctx_tf.runtime.private_apis import branch_on_device

# Below either limit, Winograd's transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS = 256
_MIN_WINOGRAD_CELLS = 2000

type Shapes = Mapping[str, Sequence[int]]


def apply_winograd(graph_def: tf.compat.v1.GraphDef, typical_shapes: Shapes) -> None:
    """Makes a CPU run the largest 3x3 convolutions by Winograd's method."""
    kernel_shapes = {
        name: tuple(op.inputs[1].shape)
        for name, op in _find_convolutions(graph_def, typical_shapes).items()
        if _benefits_from_winograd(op)
    }
    call_nodes = {
        shape: _add_winograd_function(graph_def, shape)
        for shape in dict.fromkeys(kernel_shapes.values())
    }
    for node in graph_def.node:
        if node.name in kernel_shapes:
            call_node = call_nodes[kernel_shapes[node.name]]
            call_node.name, call_node.input[:] = node.name, node.input
            node.CopyFrom(call_node)


def bypass_onednn(graph_def: tf.compat.v1.GraphDef, typical_shapes: Shapes) -> None:
    """Replaces each `Conv2D` of a single image by the equivalent `Conv`, which oneDNN never runs.

    Given a batch of one and a float32 kernel that is not a constant, TensorFlow requires oneDNN to
    read the kernel in HWIO layout. Without AVX-512, only oneDNN's reference loop can, and it is
    hundreds of times slower. `Conv` uses the same Eigen and cuDNN kernels as `Conv2D`.
    """
    convolutions = _find_convolutions(graph_def, typical_shapes)
    for node in graph_def.node:
        if node.name in convolutions and convolutions[node.name].inputs[0].shape[0] == 1:
            node.op = "Conv"
            node.attr["data_format"].s = b"CHANNELS_LAST"
            node.attr.pop("use_cudnn_on_gpu", None)


def _find_convolutions(
    graph_def: tf.compat.v1.GraphDef, typical_shapes: Shapes
) -> dict[str, tf.Operation]:
    """Returns the float32 NHWC `Conv2D` operations by node name, with inferred shapes."""
    with tf.Graph().as_default() as graph:
        inputs = {name: tf.zeros(shape) for name, shape in typical_shapes.items()}
        tf.import_graph_def(graph_def, inputs, name="graph")
    return {
        op.name.removeprefix("graph/"): op
        for op in graph.get_operations()
        if op.type == "Conv2D" and _has_attributes(op, T=tf.float32, data_format=b"NHWC")
    }


def _has_attributes(op: tf.Operation, **expected: object) -> bool:
    return all(op.get_attr(name) == value for name, value in expected.items())


def _benefits_from_winograd(op: tf.Operation) -> bool:
    feature_shape, kernel_shape = (tensor.shape.as_list() for tensor in op.inputs)
    # The number of RoIs is unknown, and usually large.
    cell_count = math.inf if None in feature_shape else math.prod(feature_shape[:3])
    return (
        _has_attributes(op, padding=b"SAME", strides=[1] * 4, dilations=[1] * 4)
        and kernel_shape[:2] == [3, 3]
        and min(kernel_shape[2:]) >= _MIN_WINOGRAD_CHANNELS
        and cell_count >= _MIN_WINOGRAD_CELLS
    )


def _add_winograd_function(
    graph_def: tf.compat.v1.GraphDef, kernel_shape: tuple[int, ...]
) -> tf.compat.v1.NodeDef:
    """Adds `_convolve_by_device` to the graph's library, and returns a node that calls it."""
    specs = tf.TensorSpec([None, None, None, kernel_shape[2]]), tf.TensorSpec(kernel_shape)
    with tf.Graph().as_default() as graph:
        placeholders = (tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs)
        outputs = tf.function(_convolve_by_device, autograph=False)(*placeholders)
    graph_def.library.MergeFrom(graph.as_graph_def().library)
    return outputs.op.node_def


def _convolve_by_device(features: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """A GPU convolves directly, because TensorFloat-32 is too imprecise for Winograd's method."""
    # The ops of a branch get oneDNN's kernels only from within a function call of their own.
    convolve = tf.function(
        winograd.convolve, autograph=False, experimental_attributes={"_noinline": True}
    )
    return branch_on_device(
        {"CPU": functools.partial(convolve, features, kernel)},
        functools.partial(tf.nn.conv2d, features, kernel, 1, "SAME"),
    )
