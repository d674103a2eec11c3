from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import tf_keras
from official.modeling import hyperparams

from ctx_tf.configs import schema
from ctx_tf.configs.schema import backbone as backbone_configs
from ctx_tf.modeling import factory
from ctx_tf.modeling.backbones import Backbone, HubFile, register_backbone, weights
from ctx_tf.modeling.backbones.registry import BACKBONES
from ctx_tf.modeling.parameter_groups import ParameterGroup, get_parameter_group
from ctx_tf.utils.errors import UserError
from tests import tiny


@dataclass
class PatchConfig(hyperparams.Config):
    width: int = 4


class PatchBackbone(Backbone):
    """Embeds patches at three strides. Levels 3 and 4 have weights, each in its own file."""

    pixel_mean, pixel_std, size_divisibility = (100, 110, 120), (2, 4, 8), 64

    def __init__(self, width):
        super().__init__()
        self.width = width
        self.convs = {str(n): tf_keras.layers.Conv2D(width, 2**n, 2**n) for n in (3, 4, 5)}

    @classmethod
    def from_detector_config(cls, config):
        return cls(config.backbone.get().width)

    @property
    def output_specs(self):
        return {level: tf.TensorShape([None, None, None, self.width]) for level in self.convs}

    def call(self, images, image_sizes):
        scale = tf.reshape(image_sizes[:, 0], [-1, 1, 1, 1])
        return {level: conv(images) + scale for level, conv in self.convs.items()}

    @classmethod
    def get_pretrained_weights(cls, config):
        return [HubFile(f"test/level{level}", "a" * 40) for level in "34"]

    def read_pretrained_values(self, tensors):
        for level in "34":
            yield self.convs[level].bias, tensors.read_tensor(f"bias{level}", self.width)


@pytest.fixture(autouse=True)
def restore_registries(monkeypatch):
    monkeypatch.setattr(BACKBONES, "entries", dict(BACKBONES.entries))
    monkeypatch.setattr(backbone_configs, "_REGISTERED_CONFIGS", {})


def test_register_backbone_makes_detector_use_its_declarations(scenes, tmp_path, monkeypatch):
    def download_weights(file):
        level, path = file.repository[-1], tmp_path / file.repository[-1]
        safetensors.numpy.save_file({f"bias{level}": np.full(6, float(level))}, path)
        return path

    monkeypatch.setattr(weights, "download_weights", download_weights)
    register_backbone("patch", PatchConfig)(PatchBackbone)
    settings = {"task.model.backbone.type": "patch", "task.model.backbone.patch.width": 6}
    config = tiny.ctx_tf.experiment_config(
        scenes.path,
        context="none",
        params_override=settings | tiny.ONE_DEVICE | {"task.model.input_size": [70, 70]},
    )
    task, model = tiny.build_task_and_model(config)
    task.initialize(model)
    assert [conv.bias[0] for conv in model.backbone.convs.values()] == [3, 4, 0]
    assert {get_parameter_group(x) for x in model.backbone.variables} == {ParameterGroup.BACKBONE}
    assert all("backbone" in variable.name for variable in model.backbone.variables)

    image = model.preprocessor(tf.fill([70, 70, 3], np.uint8(140)), tf.constant([70, 70]))
    assert image.shape == (128, 128, 3) and image[0, 0].numpy().tolist() == [20, 7.5, 2.5]
    first_stage = model.run_first_stage(0 * image[None], tf.constant([[70.0, 60.0]]))
    np.testing.assert_array_equal(first_stage.last_map, np.full((1, 4, 4, 6), 70))


def test_register_backbone_needs_no_config_class():
    register_backbone("plain")(Backbone)
    config = schema.Detector(input_size=[32, 32], backbone=schema.Backbone(type="plain"))
    assert factory.build_preprocessor(config).size_divisibility == 32
    with pytest.raises(UserError, match="Backbone declares no pretrained weights"):
        factory.check_pretrained_weights(schema.Task(model=config))


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "not a name"])
def test_register_backbone_rejects_used_or_invalid_name(name):
    with pytest.raises(ValueError, match=name):
        register_backbone(name, PatchConfig)(PatchBackbone)


def test_build_detector_rejects_unknown_backbone():
    with pytest.raises(UserError, match=r"backbone\.type 'mobilenet'.*resnet, dinov2, vgg"):
        factory.build_detector(schema.Detector(backbone=schema.Backbone(type="mobilenet")))
