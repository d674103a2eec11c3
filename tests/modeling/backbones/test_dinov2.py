"""The reference features are those of transformers, from tools/record_dinov2_reference.py."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import ctx_tf
from ctx_tf.configs.experiments import build_experiment
from ctx_tf.modeling.backbones import weights
from ctx_tf.modeling.backbones.dinov2 import DINOv2
from ctx_tf.modeling.factory import check_pretrained_weights
from ctx_tf.runtime.precision import use_compute_dtype
from ctx_tf.serving.export.onnx_converter import convert_graph
from ctx_tf.serving.export.passes.onnx_lowering import lower_function
from ctx_tf.serving.onnx_backend import create_session
from ctx_tf.utils.errors import UserError
from tests import tiny
from tests.modeling.backbones import seeded

REFERENCE = dict(np.load(Path(__file__).with_name("dinov2_reference.npz")))
TENSORS = seeded.generate_state_dict(json.loads(REFERENCE["seeded/shapes"].item()))
IMAGES = seeded.generate_images()
IMAGE_SIZES = np.float32([[64, 96], [64, 96]])
WIDTH = 4


def load_transformer(backbone, tensors, directory):
    path = directory / "dinov2.safetensors"
    safetensors.numpy.save_file(tensors, path)
    weights.load_weights([backbone.transformer], weights.PretrainedTensors([path]))


def pad_image(image, height, width):
    return np.pad(image, [(0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)])


def assert_matches_reference(outputs, case, tolerance):
    for level in ("4", "5"):
        actual = seeded.select_channels(np.asarray(outputs[level], np.float32))
        expected = REFERENCE[f"{case}/{level}"]
        np.testing.assert_allclose(actual, expected, atol=tolerance * expected.max(), rtol=0)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    backbone = DINOv2(width=WIDTH)
    load_transformer(backbone, TENSORS, tmp_path_factory.mktemp("weights"))
    return backbone


def test_call_matches_transformers(backbone):
    outputs = backbone(IMAGES, IMAGE_SIZES)
    assert_matches_reference(outputs, "seeded", 2e-5)
    assert outputs.keys() == backbone.output_specs.keys()
    for level, spec in backbone.output_specs.items():
        assert outputs[level].shape == (2, 64 >> int(level), 96 >> int(level), spec[-1])


@pytest.mark.skipif(
    "CTX_TF_TEST_ALL_WEIGHTS" not in os.environ, reason="CTX_TF_TEST_ALL_WEIGHTS is not set"
)
def test_call_matches_transformers_with_pretrained_weights():
    files = DINOv2.get_pretrained_weights(build_experiment("ctx_fasterrcnn_base").task.model)
    backbone = DINOv2()
    tensors = weights.PretrainedTensors([weights.download_weights(file) for file in files])
    weights.load_weights([backbone], tensors)
    assert_matches_reference(backbone(IMAGES, IMAGE_SIZES), "pretrained", 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_call_matches_transformers_in_half_precision(tmp_path, dtype, tolerance):
    with use_compute_dtype(dtype):
        backbone = DINOv2(width=WIDTH)
    load_transformer(backbone, TENSORS, tmp_path)
    outputs = backbone(IMAGES, IMAGE_SIZES)
    assert {maps.dtype.name for maps in outputs.values()} == {dtype}
    assert_matches_reference(outputs, "seeded", tolerance)


@pytest.mark.parametrize(("height", "width"), [(64, 96), (41, 70), (1, 17)])
def test_call_is_independent_of_padding_and_batch(backbone, height, width):
    image, size = IMAGES[0, :height, :width], np.float32([[height, width]])
    canvas = (-(-side // 32) * 32 for side in (height, width))
    alone = backbone(pad_image(image, *canvas)[None], size)
    batch = np.stack([pad_image(IMAGES[1], 96, 160), pad_image(image, 96, 160)])
    batched = backbone(batch, np.concatenate([IMAGE_SIZES[:1], size]))
    for level in ("4", "5"):
        expected = pad_image(alone[level][0], *batched[level].shape[1:3])
        np.testing.assert_allclose(batched[level][1], expected, atol=2e-5)
    # The receptive field of res3 extends 49 pixels, less than 7 cells, towards the padding.
    rows, columns = (max(side - 6, 0) for side in alone["3"].shape[1:3])
    np.testing.assert_allclose(
        batched["3"][1, :rows, :columns], alone["3"][0, :rows, :columns], atol=2e-5
    )


def test_call_averages_only_valid_cells_into_level_5(backbone):
    image = pad_image(IMAGES[0, :48, :80], 64, 96)
    outputs = backbone(image[None], np.float32([[48, 80]]))
    last_block = outputs["4"][0, ..., -backbone.transformer.width :]
    np.testing.assert_allclose(outputs["5"][0, 1, 2], last_block[2, 4], atol=1e-6)


@pytest.mark.parametrize(("trainable_blocks", "variable_count"), [(0, 0), (2, 38), (12, 222)])
def test_gradients_reach_only_trainable_blocks(trainable_blocks, variable_count):
    backbone = DINOv2(width=WIDTH, trainable_blocks=trainable_blocks)
    with tf.GradientTape() as tape:
        outputs = backbone(IMAGES, IMAGE_SIZES)
        loss = sum(tf.reduce_sum(tf.sin(maps)) for maps in outputs.values())
    gradients = tape.gradient(loss, backbone.variables)
    reached = {x.name for x, y in zip(backbone.variables, gradients, strict=True) if y is not None}
    assert reached == {variable.name for variable in backbone.trainable_variables}
    assert len(reached) == variable_count
    assert any("layer.11." in name for name in reached) == (trainable_blocks > 0)


def test_onnx_conversion_matches_tensorflow_at_any_size(backbone):
    specs = tf.TensorSpec([1, None, None, 3]), tf.TensorSpec([1, 2])
    function = tf.function(backbone, autograph=False).get_concrete_function(*specs)
    lowered = lower_function(function, backbone.variables)
    with tf.Graph().as_default() as graph:
        images = tf.compat.v1.placeholder(tf.float32, specs[0].shape, "images")
        outputs = lowered(images, tf.compat.v1.placeholder(tf.float32, [1, 2], "sizes"))
        names = [tf.identity(outputs[level], f"level{level}").op.name for level in ("4", "5")]
    session = create_session(convert_graph(graph, ["images", "sizes"], names).SerializeToString())
    for images, sizes in [(IMAGES[:1], IMAGE_SIZES[:1]), (IMAGES[:1, :32], np.float32([[9, 70]]))]:
        expected = backbone(images, sizes)
        level4, level5 = session.run(names, {"images": images, "sizes": sizes})
        np.testing.assert_allclose(level4, expected["4"], atol=5e-5)
        np.testing.assert_allclose(level5, expected["5"], atol=5e-5)


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("embeddings.register_tokens", (1, 4, 24), "also has embeddings.register_tokens"),
        ("encoder.layer.12.norm1.bias", (24,), "also has encoder.layer.12"),
        ("embeddings.cls_token", (1, 1, 48), "cls_token has the shape"),
    ],
)
def test_read_pretrained_values_rejects_other_networks(backbone, tmp_path, name, shape, cause):
    with pytest.raises(UserError, match=cause):
        load_transformer(backbone, TENSORS | {name: np.zeros(shape, np.float32)}, tmp_path)


def test_get_pretrained_weights_rejects_narrow_network():
    task = build_experiment("ctx_fasterrcnn_base").task
    task.model.backbone.dinov2.depth_multiplier = 0.5
    with pytest.raises(UserError, match=r"depth_multiplier=1; got 0\.5"):
        check_pretrained_weights(task)


def test_base_experiment_starts_from_directory_of_weights(backbone, scenes, tmp_path):
    shapes = json.loads(
        np.load(Path(__file__).with_name("reference.npz"))["resnet34/shapes"].item()
    )
    resnet_shapes = {  # The first two blocks of each stage are ResNet-18's.
        name: [size * WIDTH // 64 if size >= 64 else size for size in shape]
        for name, shape in shapes.items()
        if not re.match(r"layer\d\.[2-9]", name)
    }
    resnet_tensors = seeded.generate_state_dict(resnet_shapes)
    for name, tensors in {"dinov2": TENSORS, "resnet18": resnet_tensors}.items():
        (tmp_path / name).mkdir()
        safetensors.numpy.save_file(tensors, tmp_path / name / "model.safetensors")
    overrides = {
        "task.model.backbone_weights": str(tmp_path),
        "task.model.backbone.dinov2.depth_multiplier": WIDTH / 64,
        "task.model.backbone.dinov2.trainable_blocks": 2,
    }
    config = ctx_tf.experiment_config(
        scenes.path, experiment="ctx_maskrcnn_base", params_override=overrides
    )
    task, model = tiny.build_task_and_model(config)
    task.initialize(model)
    assert_matches_reference(model.backbone(IMAGES, IMAGE_SIZES), "seeded", 2e-5)
    stem_kernel = resnet_tensors["conv1.weight"].transpose(2, 3, 1, 0)
    np.testing.assert_array_equal(model.backbone.resnet.stages[0].conv.kernel, stem_kernel)
    assert len(model.backbone.trainable_variables) == 38
    # The default `exclude_from_weight_decay` matches this name scope.
    assert all("backbone/" in variable.name for variable in model.backbone.trainable_variables)
