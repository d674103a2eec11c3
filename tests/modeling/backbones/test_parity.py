"""Features against torchvision's, as written by tools/record_reference_values.py."""

import json
import os
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from ctx_tf.configs import schema
from ctx_tf.modeling.backbones.resnet import Res5Head, ResNet
from ctx_tf.modeling.backbones.vgg import VGG16, VGGHead
from ctx_tf.modeling.backbones.weights import PretrainedTensors, download_weights, load_weights
from tests.modeling.backbones import seeded

RECORDED = dict(np.load(Path(__file__).with_name("reference.npz")))

downloads_large_file = pytest.mark.skipif(
    "CTX_TF_TEST_ALL_WEIGHTS" not in os.environ, reason="CTX_TF_TEST_ALL_WEIGHTS is not set"
)


def generate_tensors(case):
    return seeded.generate_state_dict(json.loads(RECORDED[f"{case}/shapes"].item()))


def assert_parity(case, backbone, head=None):
    # As a graph, which runs the fused operations.
    outputs = tf.function(backbone, autograph=False)(seeded.generate_images())
    outputs = {level: seeded.select_channels(maps.numpy()) for level, maps in outputs.items()}
    if head is not None:
        outputs["head"] = head(seeded.generate_roi_maps(backbone.output_specs["4"][-1]))
    for name, values in outputs.items():
        expected = RECORDED[f"{case}/{name}"]
        assert expected.any()
        np.testing.assert_allclose(values, expected, atol=1e-4 * expected.max(), err_msg=name)


@pytest.fixture
def load_tensors(tmp_path):
    def load_tensors(layers, tensors):
        path = tmp_path / "weights.safetensors"
        safetensors.numpy.save_file(tensors, path)
        load_weights(layers, PretrainedTensors([path]))
        path.unlink()

    return load_tensors


def load_imagenet_weights(layers, **config):
    """Skips only if the file is not cached and a request that bypasses ctx-tf fails too."""
    model_config = schema.Detector()
    model_config.override(config)
    ((repository, _, filename),) = files = layers[0].get_pretrained_weights(model_config)
    if not huggingface_hub.try_to_load_from_cache(repository, filename):
        try:
            url = huggingface_hub.hf_hub_url(repository, filename)
            huggingface_hub.get_hf_file_metadata(url, timeout=10)
        except Exception as error:
            pytest.skip(f"the hub does not serve {url}: {error}")
    load_weights(layers, PretrainedTensors([download_weights(file) for file in files]))


@pytest.mark.parametrize(
    "depth", [18, *(pytest.param(depth, marks=downloads_large_file) for depth in (34, 50))]
)
def test_imagenet_resnet_equals_torchvision(depth):
    layers = [ResNet(depth), Res5Head(depth)]
    load_imagenet_weights(layers, backbone={"resnet": {"model_id": depth}})
    assert_parity(f"imagenet_resnet{depth}", *layers)


@downloads_large_file
def test_imagenet_vgg_equals_torchvision():
    layers = [VGG16(), VGGHead()]
    load_imagenet_weights(layers)
    assert_parity("imagenet_vgg16", *layers)


@pytest.mark.parametrize(("depth", "last_level"), [(34, 5), (101, 4)])
def test_resnet_and_res5_head_equal_torchvision(load_tensors, depth, last_level):
    layers = [ResNet(depth, last_level=last_level), Res5Head(depth)]
    load_tensors(layers, generate_tensors(f"resnet{depth}"))
    assert_parity(f"resnet{depth}", *layers)


def test_deformable_resnet_equals_dilated_resnet_when_untrained(load_tensors):
    backbone = ResNet(50, deformable=True)
    load_tensors([backbone], generate_tensors("dilated_resnet50"))
    assert_parity("dilated_resnet50", backbone)


@pytest.mark.parametrize("naming", ["torchvision", "timm"])
def test_vgg_and_vgg_head_equal_torchvision(load_tensors, naming):
    tensors = generate_tensors("vgg16")
    if naming == "timm":
        for index, name, shape in [(0, "fc1", (16, 512, 7, 7)), (3, "fc2", (16, 16, 1, 1))]:
            kernel = tensors.pop(f"classifier.{index}.weight")
            tensors[f"pre_logits.{name}.weight"] = kernel.reshape(shape)
            tensors[f"pre_logits.{name}.bias"] = tensors.pop(f"classifier.{index}.bias")
    layers = [VGG16(), VGGHead(16)]  # A full fc6 has 400 MB.
    load_tensors(layers, tensors)
    assert_parity("vgg16", *layers)
