"""Looks up a graph's operations in TensorFlow's kernel registry, which needs no GPU."""

import functools

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

requires_cuda_build = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this build of TensorFlow registers no GPU kernels"
)


@functools.cache
def list_gpu_constraints(op_type):
    """For each GPU kernel of the operation, the allowed dtypes by attribute."""
    return [
        {constraint.name: constraint.allowed_values.list.type for constraint in kernel.constraint}
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if kernel.device_type in ("GPU", "DEFAULT") and not kernel.label
    ]


def find_ops_without_gpu_kernel(concrete_function, substitutions=None):
    """Strings such as "GatherNd(Tindices=int32, Tparams=uint8)", nested functions included.

    `substitutions` maps dtypes of the graph to those to look up in their place.
    """
    graph = concrete_function.graph.as_graph_def()
    nested = [node for function in graph.library.function for node in function.node_def]
    missing = set()
    for node in [*graph.node, *nested]:
        dtypes = {name: tf.as_dtype(x.type) for name, x in sorted(node.attr.items()) if x.type}
        dtypes = {name: (substitutions or {}).get(dtype, dtype) for name, dtype in dtypes.items()}
        # Strings are the messages of assertions, and a cast to the same dtype is never traced.
        if tf.string in dtypes.values() or (node.op == "Cast" and dtypes["SrcT"] == dtypes["DstT"]):
            continue
        if not any(
            all(dtypes[name].as_datatype_enum in kernel[name] for name in kernel.keys() & dtypes)
            for kernel in list_gpu_constraints(node.op)
        ):
            missing.add(f"{node.op}({', '.join(f'{k}={v.name}' for k, v in dtypes.items())})")
    return missing
