"""Copies a function's weights out of its model, and precomputes the arithmetic on them.

The backbones scale each kernel by its frozen batch norm, and half precision casts it. The results
become variables, not constants: constants run no faster, take many times their size in memory to
save and load, and cannot exceed the 2 GB limit of a graph.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

import tensorflow as tf

type TensorFunction = Callable[..., dict[str, tf.Tensor]]
type GraphRewrite = Callable[[tf.compat.v1.GraphDef, list[str]], None]


def detach_function(
    function: TensorFunction,
    input_specs: Sequence[tf.TensorSpec],
    rewrite_graph: GraphRewrite | None = None,
    fold_weights: bool = True,
) -> tuple[TensorFunction, list[tf.Variable]]:
    """Traces `function`. Returns an equivalent for use in a graph, and the variables that it reads.

    The variables are plain copies, which refer to no Keras layer or distribution strategy.

    Args:
        rewrite_graph: Edits the traced graph in place, given the names of its input tensors.
        fold_weights: Whether products and casts of variables are stored in place of their operands.
    """
    traced = tf.compat.v1.wrap_function(function, input_specs)
    graph = traced.graph
    input_names = [tensor.name for tensor in graph.inputs[: len(input_specs)]]
    output_names = {key: tensor.name for key, tensor in graph.structured_outputs.items()}
    foldable = _find_foldable_tensors(graph) if fold_weights else {}
    captures = {inner.name: outer for outer, inner in graph.captures}

    graph_def = graph.as_graph_def(add_shapes=True)
    if rewrite_graph is not None:
        rewrite_graph(graph_def, input_names)
    _merge_constants(graph_def)
    fed_names = _prune_graph(graph_def, output_names.values(), {*input_names, *foldable, *captures})
    for node in graph_def.node:
        node.attr.pop("_gradient_op_type", None)  # Loading would warn of each custom gradient.

    folded = {name: tensor for name, tensor in foldable.items() if name in fed_names}
    folded_values = traced.prune([], folded)() if folded else {}
    feeds = {name: _copy_to_variable(value) for name, value in folded_values.items()}
    weights = list(feeds.values())
    # A distributed variable is read through its first component.
    primaries = (getattr(variable, "values", [variable])[0] for variable in graph.variables)
    variable_by_handle = {id(variable.handle): variable for variable in primaries}
    for name, outer in captures.items():
        if name in fed_names and outer.dtype == tf.resource:
            weights.append(_copy_to_variable(variable_by_handle[id(outer)]))
            feeds[name] = weights[-1].handle
        elif name in fed_names:
            feeds[name] = outer

    def call_graph(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        values = dict(zip(input_names, inputs, strict=True)) | feeds
        input_map = {
            name: tf.convert_to_tensor(value) for name, value in values.items() if name in fed_names
        }
        outputs = tf.import_graph_def(
            graph_def, input_map, list(output_names.values()), name="detector"
        )
        return dict(zip(output_names, outputs, strict=True))

    return call_graph, weights


def _find_foldable_tensors(graph: tf.Graph) -> dict[str, tf.Tensor]:
    foldable: dict[str, tf.Tensor] = {}
    for op in graph.get_operations():  # In topological order.
        if op.type in ("Mul", "Cast") and all(
            tensor.op.type == "ReadVariableOp" or tensor.name in foldable for tensor in op.inputs
        ):
            foldable[op.outputs[0].name] = op.outputs[0]
    return foldable


def _copy_to_variable(value: tf.Tensor) -> tf.Variable:
    return tf.Variable(tf.convert_to_tensor(value), trainable=False)


def _merge_constants(graph_def: tf.compat.v1.GraphDef) -> None:
    """About 40% of the nodes repeat a constant, and every node slows loading and the first call."""
    name_by_value: dict[bytes, str] = {}
    replacements = {
        node.name: name_by_value.setdefault(node.attr["value"].SerializeToString(), node.name)
        for node in graph_def.node
        if node.op == "Const" and not node.input
    }
    for node in graph_def.node:
        node.input[:] = [replacements.get(name, name) for name in node.input]


def _prune_graph(
    graph_def: tf.compat.v1.GraphDef, output_names: Iterable[str], feedable_names: Collection[str]
) -> set[str]:
    """Keeps the nodes between the feedable tensors and the outputs. Returns the names to feed."""
    inputs_by_node = {node.name: node.input for node in graph_def.node}
    required_nodes, fed_names, stack = set(), set(), list(output_names)
    while stack:
        node_name, _, output_index = stack.pop().lstrip("^").partition(":")
        if (tensor_name := f"{node_name}:{output_index or 0}") in feedable_names:
            fed_names.add(tensor_name)
        elif node_name not in required_nodes:
            required_nodes.add(node_name)
            stack.extend(inputs_by_node[node_name])
    for index in reversed(range(len(graph_def.node))):
        if graph_def.node[index].name not in required_nodes:
            del graph_def.node[index]
    return fed_names
