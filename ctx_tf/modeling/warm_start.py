"""Initialization from another detector's checkpoint: ours or the stock Model Garden's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import yaml
from tensorflow.core.protobuf import trackable_object_graph_pb2

from ctx_tf.modeling.class_layout import ClassRemapper
from ctx_tf.modeling.detector import REQUIRED_PARTS, Detector
from ctx_tf.modeling.part import DetectorPart
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import use_glob_safe_path
from ctx_tf.utils.yaml_loading import read_yaml_file


def warm_start(model: Detector, prefix: str, classes: Sequence[str]) -> None:
    """Copies every variable that fits from the checkpoint `prefix`, or its moving average.

    The model's `classes` are matched to the checkpoint's by name. A stock checkpoint has no names,
    so its class-indexed layers are copied only if the class counts are equal.

    The checkpoint must hold the required parts and every frozen part. Other variables that it
    lacks keep their initial values.
    """
    parts = model.get_parts()
    try:
        with use_glob_safe_path(Path(prefix).parent) as directory:
            stored_values = _read_values(str(directory / Path(prefix).name), parts)
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        raise UserError(f"{prefix} is corrupt or not a detector's checkpoint: {error}") from error
    source_classes = _read_source_classes(Path(prefix).parent)
    remapper = ClassRemapper(source_classes, classes) if source_classes and classes else None
    layouts = model.detection_head.get_class_layouts()
    class_indexed = {
        target.variable.ref(): target
        for part in parts.values()
        if isinstance(part, DetectorPart)
        for target in part.get_class_indexed_variables(layouts)
    }
    for name, part in parts.items():
        for variable in part.variables:
            value = stored = stored_values.get(variable.ref())
            target = class_indexed.get(variable.ref())
            if stored is not None and target is not None and remapper is not None:
                value = remapper.remap(target, stored)
            if value is not None and variable.shape == value.shape:
                variable.assign(value)
            elif not part.trainable or (
                name in REQUIRED_PARTS and (stored is None or target is None)
            ):
                actual = "no value" if stored is None else f"the shape {stored.shape}"
                raise UserError(
                    f"{prefix} holds another detector: for {variable.name} of {name}, with the "
                    f"shape {variable.shape}, it has {actual}."
                )


def _read_source_classes(directory: Path) -> list[str]:
    """`task.classes` of the run that wrote the checkpoints in `directory`, if it is stored."""
    path = directory / "params.yaml"
    if directory.name == "best" and not path.is_file():
        path = directory.parent / "params.yaml"
    if not path.is_file():
        return []
    try:
        # This loader reads every scalar as a string, and ignores the Model Garden's Python tags.
        params = read_yaml_file(path, yaml.BaseLoader)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read task.classes from {path}: {error}") from error
    match params:
        case {"task": {"classes": [*names]}}:
            return list(map(str, names))
    return []


def _read_values(prefix: str, parts: Mapping[str, Any]) -> dict[Any, np.ndarray]:
    """The stored value of each variable that the checkpoint has, by the variable's reference."""
    reader = tf.train.load_checkpoint(prefix)
    graph = trackable_object_graph_pb2.TrackableObjectGraph.FromString(
        reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
    )
    # The stock detector keeps its box head in a list, and its parts at the root as well.
    if any(child.local_name == "backbone" for child in graph.nodes[0].children):
        root = tf.train.Checkpoint(**{**parts, "detection_head": [parts["detection_head"]]})
    else:
        root = tf.train.Checkpoint(model=tf.train.Checkpoint(**parts))
    average_ids = {
        slot.original_variable_node_id: slot.slot_variable_node_id
        for node in graph.nodes
        for slot in node.slot_variables
        if slot.slot_name == "average"
    }
    keys = {
        variable.ref(): graph.nodes[average_ids.get(node_id, node_id)].attributes[0].checkpoint_key
        for node_id, variable in tf.train.CheckpointView(prefix).match(root).items()
        if isinstance(variable, tf.Variable)
    }
    return {reference: reader.get_tensor(key) for reference, key in keys.items()}
