"""Copies a traced detector into a graph that tf2onnx converts exactly, with no loop over boxes.

The copy holds its weights as constants. Each operation that tf2onnx lacks, converts to a loop or
converts inexactly is replaced by simpler TensorFlow operations.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ctx_tf.runtime.private_apis import get_branch_graph, get_loop_graph
from ctx_tf.utils.registry import Registry

# The neighbor search's two branches give the same result, and only the dense one has no loop.
_DENSE_OR_TILED = "dense_or_tiled"

# A lowering takes the original operation and its copied inputs, and returns the copied outputs.
_LOWERINGS = Registry[Callable[..., Any]]("lowering")


def lower_function(function: Any, weights: Sequence[tf.Variable]) -> Callable[..., Any]:
    """Returns an equivalent of a concrete `function` that adds its body to the default graph."""
    variable_by_handle = {id(weight.handle): weight for weight in weights}
    values = [variable_by_handle.get(id(x), x).numpy() for x in function.captured_inputs]

    def inline_function(*inputs: tf.Tensor) -> Any:
        outputs = _inline_graph(function.graph, [*inputs, *map(tf.constant, values)])
        return tf.nest.pack_sequence_as(function.structured_outputs, outputs)

    return inline_function


def _inline_graph(graph: Any, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    copies = {tensor.name: copy for tensor, copy in zip(graph.inputs, inputs, strict=True)}
    outputs_by_key: dict[tuple, list[tf.Tensor]] = {}  # Merges common subexpressions.
    for op in _list_required_ops(graph):
        if op.outputs[0].name in copies:
            continue
        op_inputs = [copies[tensor.name] for tensor in op.inputs]
        definition = tf.compat.v1.NodeDef(op=op.type, attr=_get_attributes(op))
        key = (definition.SerializeToString(deterministic=True), *(x.ref() for x in op_inputs))
        if key not in outputs_by_key:
            outputs = tf.nest.flatten(_LOWERINGS.entries.get(op.type, _copy_op)(op, *op_inputs))
            outputs_by_key[key] = list(map(_fold_shape_arithmetic, outputs))
        for original, copy in zip(op.outputs, outputs_by_key[key], strict=True):
            is_variable = original.dtype == tf.resource  # Its copy is the variable's value.
            copies[original.name] = copy if is_variable else _declare_shape(copy, original.shape)
    return [copies[tensor.name] for tensor in graph.outputs]


def _declare_shape(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """As `set_shape`, which tf2onnx loses when it rebuilds the body of a loop from its nodes."""
    shape = tensor.shape.merge_with(shape)
    graph = tf.compat.v1.get_default_graph()
    if graph.building_function and shape != tensor.shape:
        shapes = tf.compat.v1.AttrValue.ListValue(shape=[shape.as_proto()])
        attributes = {"_output_shapes": tf.compat.v1.AttrValue(list=shapes)}
        (tensor,) = graph.create_op("Identity", [tensor], attrs=attributes).outputs
    tensor.set_shape(shape)
    return tensor


def _list_required_ops(graph: Any) -> list[tf.Operation]:
    """Returns the operations that the outputs depend on for data, in topological order."""
    required = {tensor.op for tensor in graph.outputs}
    for op in reversed(graph.get_operations()):
        if op in required:
            required.update(tensor.op for tensor in op.inputs)
    return [op for op in graph.get_operations() if op in required]


def _fold_shape_arithmetic(tensor: tf.Tensor) -> tf.Tensor:
    """Several of tf2onnx's handlers need constant shapes and axes."""
    if tensor.op.type == "Const" or not tensor.dtype.is_integer or tensor.shape.rank not in (0, 1):
        return tensor
    value = tf.get_static_value(tensor)
    return tensor if value is None else tf.constant(value, tensor.dtype)


def _get_attributes(op: tf.Operation) -> dict[str, tf.compat.v1.AttrValue]:
    return {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}


def _copy_op(op: tf.Operation, *inputs: tf.Tensor) -> list[tf.Tensor]:
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(op.type, list(inputs), attrs=_get_attributes(op)).outputs


@_LOWERINGS.register("Identity")
@_LOWERINGS.register("IdentityN")
@_LOWERINGS.register("EnsureShape")
@_LOWERINGS.register("ReadVariableOp")
@_LOWERINGS.register("StopGradient")
def _forward_inputs(op: tf.Operation, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
    return inputs


@_LOWERINGS.register("If")
@_LOWERINGS.register("StatelessIf")
def _lower_if(op: tf.Operation, condition: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
    def inline_branch(attribute_name: str) -> list[tf.Tensor]:
        return _inline_graph(get_branch_graph(op, attribute_name), inputs)

    if _DENSE_OR_TILED in op.name:
        return inline_branch("then_branch")
    return tf.cond(
        condition, lambda: inline_branch("then_branch"), lambda: inline_branch("else_branch")
    )


@_LOWERINGS.register("While")
@_LOWERINGS.register("StatelessWhile")
def _lower_while(op: tf.Operation, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """Copies constants into the body, where tf2onnx needs them to convert a convolution."""
    condition, body = get_loop_graph(op, "cond"), get_loop_graph(op, "body")
    state_indices = [i for i, x in enumerate(body.outputs) if _find_source(x) is not body.inputs[i]]

    def merge_state(state: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        state_by_index = dict(zip(state_indices, state, strict=True))
        return [state_by_index.get(index, x) for index, x in enumerate(inputs)]

    def run_body(*state: tf.Tensor) -> list[tf.Tensor]:
        with tf.name_scope("body"):  # In ONNX, its names must differ from the outer graph's.
            copies = [_copy_op(x.op)[0] if x.op.type == "Const" else x for x in merge_state(state)]
            outputs = _inline_graph(body, copies)
        return [outputs[index] for index in state_indices]

    # tf2onnx takes the shapes of the initial state for those of every iteration.
    initial_state = [
        tf.compat.v1.placeholder_with_default(inputs[index], op.outputs[index].shape)
        for index in state_indices
    ]
    final_state = tf.while_loop(
        lambda *state: _inline_graph(condition, merge_state(state))[0],
        run_body,
        initial_state,
    )
    return merge_state(final_state)


def _find_source(tensor: tf.Tensor) -> tf.Tensor:
    return _find_source(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor


@_LOWERINGS.register("AddN")
def _lower_add_n(op: tf.Operation, *terms: tf.Tensor) -> tf.Tensor:
    """ONNX Runtime can quantize `Add`, but not `Sum`."""
    return sum(terms[1:], terms[0])


@_LOWERINGS.register("MulNoNan")
def _lower_multiply_no_nan(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(y, 0.0), 0.0, x * y)


@_LOWERINGS.register("DivNoNan")
def _lower_divide_no_nan(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(y, 0.0), 0.0, x / y)


@_LOWERINGS.register("FloorDiv")
def _lower_floor_divide(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """ONNX rounds an integer quotient towards zero, which changes no exact quotient."""
    return (x - x % y) // y if x.dtype.is_integer else x // y


@_LOWERINGS.register("GatherV2")
def _lower_gather(op: tf.Operation, params: tf.Tensor, indices: tf.Tensor, axis: tf.Tensor) -> Any:
    """A plain gather is faster than the `GatherND` that a batch dimension converts to."""
    if op.get_attr("batch_dims") == 1 == tf.get_static_value(axis) and params.shape[0] == 1:
        return tf.gather(tf.squeeze(params, 0), indices)
    return _copy_op(op, params, indices, axis)


@_LOWERINGS.register("ScatterNd")
def _lower_scatter(
    op: tf.Operation, indices: tf.Tensor, updates: tf.Tensor, shape: tf.Tensor
) -> tf.Tensor:
    return tf.tensor_scatter_nd_add(tf.zeros(shape, updates.dtype), indices, updates)


@_LOWERINGS.register("UnsortedSegmentSum")
def _lower_segment_sum(
    op: tf.Operation, data: tf.Tensor, segment_ids: tf.Tensor, segment_count: tf.Tensor
) -> tf.Tensor:
    """The ids must not be negative."""
    shape = tf.concat([[segment_count], tf.shape(data)[segment_ids.shape.rank :]], 0)
    return _lower_scatter(op, tf.expand_dims(segment_ids, -1), data, shape)


@_LOWERINGS.register("DynamicStitch")
def _lower_stitch(op: tf.Operation, *inputs: tf.Tensor) -> tf.Tensor:
    """The index vectors must form a permutation."""
    part_count = op.get_attr("N")
    indices = tf.concat(inputs[:part_count], 0)
    inverse = tf.tensor_scatter_nd_update(
        indices, tf.expand_dims(indices, 1), tf.range(tf.size(indices))
    )
    return tf.gather(tf.concat(inputs[part_count:], 0), inverse)


@_LOWERINGS.register("ResizeBilinear")
def _lower_resize_bilinear(op: tf.Operation, images: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """ONNX would round the result to the input's dtype."""
    return tf.raw_ops.ResizeBilinear(
        images=tf.cast(images, tf.float32),
        size=size,
        align_corners=op.get_attr("align_corners"),
        half_pixel_centers=op.get_attr("half_pixel_centers"),
    )


@_LOWERINGS.register("ResizeArea")
def _lower_resize_area(op: tf.Operation, images: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """`images` is [1, h, w, C]. The box filter is separable."""
    image = tf.squeeze(images, 0)
    for axis in range(2):
        image = tf.transpose(_resample_rows(image, size[axis]), [1, 0, 2])
    return tf.expand_dims(image, 0)


def _resample_rows(image: tf.Tensor, row_count: tf.Tensor) -> tf.Tensor:
    """Maps [h, w, C] to float32 [row_count, w, C]. A row is the mean of the rows that it covers."""
    height = tf.shape(image)[0]
    scale = tf.cast(height, tf.float32) / tf.cast(row_count, tf.float32)
    rows = tf.expand_dims(tf.cast(tf.range(row_count), tf.float32), 1)
    start, end = rows * scale, (rows + 1) * scale
    taps = tf.floor(start) + tf.range(tf.math.ceil(scale) + 1)  # [row_count, tap count]
    weights = tf.nn.relu(tf.minimum(taps + 1, end) - tf.maximum(taps, start)) / scale
    indices = tf.minimum(tf.cast(taps, tf.int32), height - 1)
    sources = tf.cast(tf.gather(tf.reshape(image, [height, -1]), indices), tf.float32)
    return tf.reshape(tf.expand_dims(weights, 1) @ sources, [row_count, -1, image.shape[2]])


@_LOWERINGS.register("CropAndResize")
def _lower_crop_and_resize(
    op: tf.Operation, images: tf.Tensor, boxes: tf.Tensor, box_indices: tf.Tensor, size: tf.Tensor
) -> tf.Tensor:
    """Leaves a `CropAndResize` whose boxes are RoiAlign's: xmin, ymin, xmax, ymax in pixels.

    The converter renames it. With one sample for each bin, RoiAlign reads the same points. It
    clamps those within one pixel of the image, for which TensorFlow returns zero, so they are
    masked.
    """
    height, width = tf.get_static_value(size)
    last_pixel = tf.cast(tf.shape(images)[1:3] - 1, tf.float32)
    first, last = (corner * last_pixel for corner in tf.split(boxes, 2, axis=1))
    step = (last - first) / [height - 1, width - 1]
    corners = tf.concat([first - step / 2, last + step / 2], 1) + 0.5
    rois = tf.gather(corners, [1, 0, 3, 2], axis=1)
    crops = tf.image.crop_and_resize(tf.cast(images, tf.float32), rois, box_indices, size)

    steps = np.arange(max(height, width), dtype=np.float32)[:, np.newaxis]
    points = tf.expand_dims(first, 1) + tf.expand_dims(step, 1) * steps  # [N, steps, 2]
    rows, columns = tf.split(tf.cast((points >= 0) & (points <= last_pixel), tf.float32), 2, axis=2)
    inside = tf.expand_dims(rows[:, :height], 2) * tf.expand_dims(columns[:, :width], 1)
    return crops * inside
