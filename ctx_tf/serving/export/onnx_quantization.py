"""Post-training int8 quantization of an ONNX export's backbone and FPN.

The heads stay in float32, so scores and coordinates are never rounded to 8 bits. ONNX Runtime's
own quantizer calibrates by operator type, which would include the heads' tensors, some of them
empty.
"""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ctx_tf.serving.onnx_backend import PIXELS_NAME, create_session

# These run in int8 when all their inputs are int8, which avoids conversions between convolutions.
_PROPAGATING_OPS = ("Add", "MaxPool", "Pad", "Relu")
_MAX_ACTIVATION = 255
_MAX_WEIGHT = 64  # Without VNNI, x86 adds two products in 16 bits, which larger weights overflow.
_MIN_SCALE = 1e-8  # For a tensor or a filter that is all zero.
_MAX_BIAS = 2**30


def quantize_convolutions(path: Path, calibration_images: Sequence[np.ndarray]) -> None:
    """Rewrites the model at `path` with QuantizeLinear and DequantizeLinear nodes.

    Activations become uint8 with one scale for each tensor, and kernels int8 with one scale for
    each filter. Each calibration image is uint8 [h, w, 3].
    """
    model = onnx.load(path)
    graph = _find_network(model)
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    selected = _select_nodes(graph)
    ranges = _calibrate_ranges(model, _list_activations(selected), calibration_images)
    scales = {name: max(np.ptp(x) / _MAX_ACTIVATION, _MIN_SCALE) for name, x in ranges.items()}
    selected_names = {node.name for node in selected}
    nodes: list[onnx.NodeProto] = []

    def add_node(op_type: str, output: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Arrays among the `inputs` become initializers. Returns the name of the output."""
        names = [x if isinstance(x, str) else f"{output}/{i}" for i, x in enumerate(inputs)]
        for name, value in zip(names, inputs, strict=True):
            if not isinstance(value, str):
                graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        nodes.append(onnx.helper.make_node(op_type, names, [output], **attributes))
        return output

    for node in graph.node:
        if node.op_type == "Conv" and node.name in selected_names:
            parameters = [weights[name] for name in node.input[1:]]
            for index, arrays in enumerate(
                _quantize_weights(scales[node.input[0]], *parameters), 1
            ):
                name = f"{node.name}/parameter_{index}"
                node.input[index] = add_node("DequantizeLinear", name, *arrays, axis=0)
        nodes.append(node)
        if (name := node.output[0]) in ranges:
            scale = np.array(scales[name], np.float32)
            zero_point = np.array(round(-ranges[name][0] / scales[name]), np.uint8)
            node.output[0] = f"{name}/float"
            quantized = add_node(
                "QuantizeLinear", f"{name}/uint8", node.output[0], scale, zero_point
            )
            add_node("DequantizeLinear", name, quantized, scale, zero_point)

    replaced = {name for node in selected if node.op_type == "Conv" for name in node.input}
    unused = (set(weights) & replaced) - {name for node in nodes for name in node.input}
    initializers = [x for x in graph.initializer if x.name not in unused]
    graph.CopyFrom(
        onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers)
    )
    onnx.checker.check_model(model)
    onnx.save(model, path)


def _find_loop(model: onnx.ModelProto) -> onnx.NodeProto | None:
    return next((node for node in model.graph.node if node.op_type == "Loop"), None)


def _find_network(model: onnx.ModelProto) -> onnx.GraphProto:
    """With tiling, the network is the body of the loop over tiles."""
    loop = _find_loop(model)
    return model.graph if loop is None else onnx.helper.get_node_attr_value(loop, "body")


def _select_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Returns copies of the nodes to quantize, which compute the maps that RoIs are pooled from."""
    required = {node.input[0] for node in graph.node if node.op_type == "RoiAlign"}
    for node in reversed(graph.node):
        if required.intersection(node.output):
            required.update(node.input)
    selected = []
    selected_outputs: set[str] = set()
    for node in graph.node:
        if (node.op_type == "Conv" and node.output[0] in required) or (
            node.op_type in _PROPAGATING_OPS and selected_outputs.issuperset(_get_operands(node))
        ):
            selected.append(copy.deepcopy(node))
            selected_outputs.update(node.output)
    return selected


def _list_activations(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """Leaves out what only a ReLU reads, because quantizing its output has the same effect."""
    operands = {x for node in nodes if node.op_type != "Relu" for x in _get_operands(node)}
    relu_inputs = {node.input[0] for node in nodes if node.op_type == "Relu"}
    return sorted(operands | ({node.output[0] for node in nodes} - relu_inputs))


def _get_operands(node: onnx.NodeProto) -> list[str]:
    """Returns the inputs that are feature maps."""
    return node.input[: 2 if node.op_type == "Add" else 1]


def _calibrate_ranges(
    model: onnx.ModelProto, names: Sequence[str], images: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    """Returns each tensor's minimum and maximum, widened to hold 0 and averaged over all tiles."""
    probe = copy.deepcopy(model)
    network = _find_network(probe)
    reductions = [
        onnx.helper.make_node(op_type, [name], [f"{name}/{op_type}"], keepdims=0)
        for name in names
        for op_type in ("ReduceMin", "ReduceMax")
    ]
    network.node.extend(reductions)
    output_names = [node.output[0] for node in reductions]
    network.output.extend(onnx.ValueInfoProto(name=name) for name in output_names)
    if (loop := _find_loop(probe)) is not None:  # It stacks the body's additional outputs.
        output_names = [f"{name}/stacked" for name in output_names]
        loop.output.extend(output_names)
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names)
    session = create_session(probe.SerializeToString())
    extremes = np.concatenate(
        [
            np.reshape(session.run(output_names, {PIXELS_NAME: pixels[None]}), [len(names), 2, -1])
            for pixels in images
        ],
        axis=2,
    )
    widened = np.stack([np.minimum(extremes[:, 0], 0), np.maximum(extremes[:, 1], 0)], axis=1)
    return dict(zip(names, widened.mean(axis=2), strict=True))


def _quantize_weights(
    input_scale: float, kernel: np.ndarray, bias: np.ndarray | None = None
) -> list[tuple[np.ndarray, ...]]:
    """Returns the integers, scales and zero points of `kernel` [D, C, h, w] and of `bias` [D]."""
    scales = np.maximum(np.abs(kernel).max(axis=(1, 2, 3)) / _MAX_WEIGHT, _MIN_SCALE)
    if bias is None:
        return [_quantize_filters(kernel, scales, np.int8)]
    # The tiny scale of a dead filter would make its bias overflow.
    scales = np.maximum(scales, np.abs(bias) / (input_scale * _MAX_BIAS))
    return [
        _quantize_filters(kernel, scales, np.int8),
        _quantize_filters(bias, scales * input_scale, np.int32),
    ]


def _quantize_filters(
    values: np.ndarray, scales: np.ndarray, dtype: type
) -> tuple[np.ndarray, ...]:
    integers = np.round(values.T / scales).T.astype(dtype)
    return integers, scales.astype(np.float32), np.zeros(len(scales), dtype)
