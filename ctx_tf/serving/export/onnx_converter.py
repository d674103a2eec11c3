"""Converts an inference function to an ONNX model with tf2onnx."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tf2onnx import tfonnx

from ctx_tf.serving.export.inference import InferenceFunction
from ctx_tf.serving.export.passes.onnx_lowering import lower_function
from ctx_tf.serving.onnx_backend import (
    IMAGE_SIZE_NAME,
    PIXELS_NAME,
    create_session,
    import_onnxruntime,
)
from ctx_tf.utils.errors import UserError

OPSET = 17


def convert_to_onnx(inference: InferenceFunction, path: Path) -> None:
    """Writes a model of standard operators, whose only input is `pixels`."""
    graph, output_names = _build_lowered_graph(inference)
    converted = convert_graph(graph, [PIXELS_NAME, IMAGE_SIZE_NAME], output_names)
    create_session(converted.SerializeToString(), simplified_path=path)
    model = onnx.load(path)
    del model.graph.input[:], model.opset_import[:]
    pixels_shape: list[int | str] = [1, "height", "width", 3]
    model.graph.input.append(
        onnx.helper.make_tensor_value_info(PIXELS_NAME, onnx.TensorProto.UINT8, pixels_shape)
    )
    default_size = onnx.numpy_helper.from_array(np.zeros(2, np.int32), IMAGE_SIZE_NAME)
    model.graph.initializer.append(default_size)
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    document = inference.metadata.to_json()
    onnx.helper.set_model_props(
        model, {key: json.dumps(value, ensure_ascii=False) for key, value in document.items()}
    )
    onnx.checker.check_model(model)
    onnx.save(model, path)


def _build_lowered_graph(inference: InferenceFunction) -> tuple[tf.Graph, list[str]]:
    """Returns the graph and the names of its output operations."""
    detect = lower_function(inference.detect, inference.weights)
    with tf.Graph().as_default() as graph:
        pixels = tf.compat.v1.placeholder(tf.uint8, [1, None, None, 3], PIXELS_NAME)
        image_size = tf.compat.v1.placeholder(tf.int32, [2], IMAGE_SIZE_NAME)
        outputs = detect(tf.squeeze(pixels, 0), tf.maximum(image_size, tf.shape(pixels)[1:3]))
        outputs = inference.add_class_names(outputs)
        return graph, [tf.expand_dims(outputs[name], 0, name).op.name for name in sorted(outputs)]


def convert_graph(
    graph: tf.Graph, input_names: list[str], output_names: list[str]
) -> onnx.ModelProto:
    """Converts a graph that `lower_function` built. The names are those of its operations."""
    import_onnxruntime()  # Before tf2onnx imports it.
    converted = tfonnx.process_tf_graph(
        graph,
        opset=OPSET,
        input_names=[f"{name}:0" for name in input_names],
        output_names=[f"{name}:0" for name in output_names],
        tensors_to_rename={f"{name}:0": name for name in input_names + output_names},
        use_default=[x.name for x in graph.get_operations() if x.type == "PlaceholderWithDefault"],
        custom_op_handlers={
            "CropAndResize": (_convert_crop_and_resize, []),
            # tf2onnx's own remainder is negative for a negative integer.
            "FloorMod": (_keep_node, ["Mod"]),
            # tf2onnx would multiply by the condition, which lets NaN through.
            "SelectV2": (_keep_node, ["Where"]),
        },
    )
    model = converted.make_model("ctx-tf detector")
    nodes = list(iterate_nodes(model.graph))
    if unsupported := {x.op_type for x in nodes if not onnx.defs.has(x.op_type)}:
        raise UserError(
            f"Cannot export to onnx: ONNX lacks the operations {', '.join(sorted(unsupported))}."
        )
    for node in nodes:
        _replace_removed_resize_mode(node)
        if node.op_type == "Loop":
            _hoist_loop_invariants(node)
    return model


def iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yields the nodes of `graph` and of its branches and loop bodies."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from iterate_nodes(attribute.g)


def _hoist_loop_invariants(loop: onnx.NodeProto) -> None:
    """Makes the body read unchanged values from the outer graph, instead of copying them."""
    body = onnx.helper.get_node_attr_value(loop, "body")
    sources: dict[str, str] = {}
    for node in body.node:
        if node.op_type == "Identity":
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
    replacements = {}
    for index in reversed(range(len(loop.output))):
        # A trip count and a condition precede the inputs, and a condition the body's outputs.
        name, output_name = body.input[index + 2].name, body.output[index + 1].name
        if sources.get(output_name, output_name) == name:
            replacements[name] = loop.input[index + 2]
            del loop.input[index + 2], loop.output[index]
            del body.input[index + 2], body.output[index + 1]
    for node in iterate_nodes(body):
        node.input[:] = [replacements.get(name, name) for name in node.input]


def _keep_node(graph: Any, node: Any, name: str, args: list) -> None:
    """For an operation that ONNX has under another name, which tf2onnx has already assigned."""


def _convert_crop_and_resize(graph: Any, node: Any, name: str, args: list) -> None:
    """The lowering has already put the boxes in RoiAlign's convention."""
    images, rois, batch_indices, _ = node.input
    height, width = node.inputs[3].get_tensor_value()
    crops = graph.make_node(
        "RoiAlign",
        [
            graph.make_node("Transpose", [images], {"perm": [0, 3, 1, 2]}).output[0],
            rois,
            graph.make_node("Cast", [batch_indices], {"to": onnx.TensorProto.INT64}).output[0],
        ],
        {"output_height": height, "output_width": width, "sampling_ratio": 1},
    )
    outputs = {"outputs": node.output, "shapes": node.output_shapes, "dtypes": node.output_dtypes}
    graph.remove_node(name)
    graph.make_node("Transpose", crops.output, {"perm": [0, 2, 3, 1]}, name=name, **outputs)


def _replace_removed_resize_mode(node: onnx.NodeProto) -> None:
    """tf2onnx writes a nearest-neighbor mode that opset 13 removed. This pair is equivalent."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    mode = attributes.get("coordinate_transformation_mode")
    if mode is not None and mode.s == b"tf_half_pixel_for_nn":
        mode.s, attributes["nearest_mode"].s = b"half_pixel", b"round_prefer_ceil"
