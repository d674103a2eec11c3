import functools
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import yaml

from ctx_tf.modeling import factory
from ctx_tf.modeling.detector import REQUIRED_PARTS
from ctx_tf.modeling.parameter_groups import ParameterGroup, get_parameter_group
from ctx_tf.ops.convolution import use_training_convolutions
from tests import tiny

MODEL, POOLING = "task.model.", "task.model.context.pooling"
CONV_HEAD = {MODEL + "detection_head.num_convs": 1, MODEL + "detection_head.num_filters": 16}
R50 = CONV_HEAD | {MODEL + "min_level": 2, MODEL + "mask_head.class_agnostic": False}
SEPARABLE = {
    f"{MODEL}{part}.use_separable_conv": True
    for part in ("decoder.fpn", "rpn_head", "detection_head", "mask_head")
}
# The family, context and settings of each case of checkpoint_keys.yaml.
CASES = {
    "mask-full": ("mask", "full", {}),
    "fpn-paper": ("fpn", "paper", {POOLING: "weighted_rap"}),
    "vgg-paper": ("vgg", "paper", {POOLING: "gap"}),
    "res5-full": ("res5", "full", {}),
    "drfcn-paper": ("drfcn", "paper", {}),
    "r50-none": ("mask", "none", R50),
    "separable-none": ("mask", "none", R50 | SEPARABLE),
    "stock-none": ("mask", "none", R50),
}
each_family = pytest.mark.parametrize("case", list(CASES)[:5])


@pytest.fixture(scope="module")
def build_case(scenes):
    """Returns a case's task and model, with context parts that are not the identity."""

    @functools.cache
    def build(case):
        family, context, settings = CASES[case]
        config = tiny.build_config(scenes, family, context, settings | {MODEL + "frozen_stages": 1})
        if case == "stock-none":
            config.task.model.override({"stock_layers": True, "standardised": False})
        task, model = tiny.build_task_and_model(config)
        for name, part in model.get_parts().items():
            if name not in (*REQUIRED_PARTS, "mask_head"):
                tiny.perturb_variables(part.trainable_variables, 0.02)
        return task, model

    return build


@pytest.fixture(scope="module")
def batch(build_case):
    return tiny.read_first_batch(build_case("mask-full")[0])


def describe_training(variable, model, adamw_config):
    if variable.ref() not in {x.ref() for x in model.trainable_variables}:
        return "frozen"
    names = {ParameterGroup.BACKBONE: "backbone", ParameterGroup.HIDDEN_KERNEL: "muon"}
    is_excluded = any(re.search(x, variable.name) for x in adamw_config.exclude_from_weight_decay)
    return names.get(get_parameter_group(variable), "default") + ("" if is_excluded else "+decay")


def read_pinned_keys(case):
    parts = yaml.safe_load(Path(__file__).with_name("checkpoint_keys.yaml").read_text())[case]
    pinned = {f"model/{name}": group for name, group in parts.items() if isinstance(group, str)}
    return pinned | {
        f"model/{part}/{layer}/{variable}".replace("/./", "/"): group
        for part, layers in parts.items()
        if isinstance(layers, dict)
        for layer, variables in layers.items()
        for variable, group in variables.items()
    }


@pytest.mark.parametrize("case", CASES)
def test_build_detector_keeps_checkpoint_keys_and_optimizer_groups(
    build_case, scenes, tmp_path, case
):
    _, model = build_case(case)
    adamw_config = tiny.build_config(scenes).trainer.optimizer_config.optimizer.adamw
    checkpoint = tf.train.Checkpoint(model=model)
    prefix = checkpoint.write(tmp_path / "ckpt")
    view = tf.train.CheckpointView(prefix)
    nodes = view._object_graph_proto.nodes
    actual = {
        nodes[node_id].attributes[0].checkpoint_key.partition("/.ATTRIBUTES")[0]: describe_training(
            variable, model, adamw_config
        )
        for node_id, variable in view.match(checkpoint).items()
        if isinstance(variable, tf.Variable)
    }
    assert actual == read_pinned_keys(case)


@each_family
def test_detect_gives_same_detections_alone_and_in_batch(build_case, batch, case):
    _, model = build_case(case)
    batched = model.detect(batch["image"], batch["size"])
    single = model.detect(batch["image"][2:3], batch["size"][2:3])
    assert single["num_detections"][0] > 0
    # Random weights give near ties, whose order rounding can change.
    np.testing.assert_allclose(
        single["detection_scores"][0, :5], batched["detection_scores"][2, :5], atol=1e-5
    )
    np.testing.assert_allclose(
        single["detection_boxes"][0, 0], batched["detection_boxes"][2, 0], atol=0.01
    )
    limits = np.tile(batch["size"], 2)[:, np.newaxis]
    assert (batched["detection_boxes"] <= limits).numpy().all()
    assert (batched["proposal_boxes"] <= limits).numpy().all()


@each_family
def test_compute_losses_gives_every_variable_a_nonzero_gradient(build_case, batch, case):
    task, model = build_case(case)
    batch = {name: values[:2] for name, values in batch.items()}
    # Image 0 gets an object on a detection, so that every loss has positives. Image 1 has none.
    boxes = batch["boxes"].numpy()
    boxes[0, 0] = model.detect(batch["image"], batch["size"])["detection_boxes"][0, 0]
    batch |= {"boxes": tf.constant(boxes), "labels": batch["labels"] * [[1], [0]]}
    with tf.GradientTape() as tape:
        losses = model.compute_losses(batch, task.task_config)
    assert losses.keys() == factory.get_loss_weights(task.task_config).keys()
    for name, loss in losses.items():
        assert loss.shape == [2] and np.isfinite(loss).all() and loss[0] > 0, name
    assert losses["frcnn_box_loss"][1] == 0
    gradients = tape.gradient(losses, model.trainable_variables, unconnected_gradients="zero")
    for variable, gradient in zip(model.trainable_variables, gradients, strict=True):
        gradient = tf.convert_to_tensor(gradient)
        assert np.isfinite(gradient).all() and np.any(gradient), variable.name


@each_family
def test_compute_losses_keeps_ground_truth_out_of_context(build_case, batch, monkeypatch, case):
    task, model = build_case(case)
    batch = {name: values[:1] for name, values in batch.items()}
    calls = []
    refine = model.refiner.refine

    def record_refinement(first_stage, regions):
        refinement = refine(first_stage, regions)
        calls.append([first_stage.pooled_context, first_stage.proposals, refinement])
        return refinement

    monkeypatch.setattr(model.refiner, "refine", record_refinement)
    other = batch | {"boxes": batch["boxes"] * 0.7, "seed": batch["seed"] + 99}
    losses = [model.compute_losses(inputs, task.task_config) for inputs in (batch, other)]
    with use_training_convolutions():  # They round differently.
        model.detect(batch["image"], batch["size"])
    assert not np.allclose(losses[0]["frcnn_box_loss"], losses[1]["frcnn_box_loss"])
    training, other_training, inference = (
        [np.asarray(x) for x in tf.nest.flatten(call)] for call in calls
    )
    np.testing.assert_equal(other_training, training)
    np.testing.assert_equal(inference, training)


def test_detect_uses_boxes_of_boundary_head(build_case, batch, monkeypatch):
    _, model = build_case("mask-full")
    box = tf.constant([3.0, 5, 20, 30])
    monkeypatch.setattr(model.edge_reader, "refine_boxes", lambda _, boxes, *__: 0 * boxes + box)
    outputs = model.detect(batch["image"][:2], batch["size"][:2])
    np.testing.assert_allclose(outputs["detection_boxes"][:, 0], [box] * 2, atol=0.01)


def test_detect_gives_same_outputs_with_padding_of_gpus(build_case, batch, monkeypatch):
    _, model = build_case("mask-full")
    images, image_sizes = batch["image"][:2], batch["size"][:2]
    expected = model.detect(images, image_sizes)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda device_type: [device_type])
    for name, values in model.detect(images, image_sizes).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-4, err_msg=name)


def test_detect_returns_zeros_without_detections(scenes):
    settings = {MODEL + "detection_generator.pre_nms_score_threshold": 0.99}
    _, model = tiny.build_task_and_model(tiny.build_config(scenes, "mask", "full", settings))
    outputs = model.detect(tf.zeros([1, 32, 32, 3]), tf.constant([[1.0, 30.0]]))
    del outputs["proposal_boxes"]
    assert outputs["detection_masks"].shape == [1, 100, 28, 28]
    assert not any(np.any(values) for values in outputs.values())
