import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import ctx_tf
from ctx_tf.configs.schema import backbone as backbone_configs
from ctx_tf.dataloaders.augmentations import AUGMENTATIONS
from ctx_tf.modeling.backbones.registry import BACKBONES

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def test_custom_backbone_and_augmentation_are_trained_and_exported(tmp_path, monkeypatch):
    pixel_changes = []

    def record_pixel_change(image, seed, config):
        augmented = jitter_brightness(image, seed, config)
        is_changed = tf.reduce_any(augmented.pixels != image.pixels)
        record = tf.numpy_function(lambda x: pixel_changes.append(x) or x, [is_changed], tf.bool)
        with tf.control_dependencies([record]):
            return augmented._replace(pixels=tf.identity(augmented.pixels))

    with monkeypatch.context() as patch:
        for registry in (AUGMENTATIONS, BACKBONES):
            patch.setattr(registry, "entries", dict(registry.entries))
        patch.setattr(backbone_configs, "_REGISTERED_CONFIGS", {})
        # Data parallelism is tested elsewhere, and would trace the model once for each device.
        devices = tf.config.list_logical_devices
        patch.setattr(tf.config, "list_logical_devices", lambda kind=None: devices(kind)[:1])
        example = runpy.run_path(str(EXAMPLES / "custom_backbone_and_augmentation.py"))
        jitter_brightness = AUGMENTATIONS.get("brightness_jitter")
        AUGMENTATIONS.entries["brightness_jitter"] = record_pixel_change
        prediction = example["main"](tmp_path, step_count=3)

    # The input pipeline executed the augmentation, and that changed the pixels.
    assert sum(pixel_changes) >= 3
    # The checkpoint has the backbone at the overridden width, and its zero biases have moved.
    checkpoint = tf.train.load_checkpoint(str(tmp_path / "model" / "ckpt-3"))
    for level in range(1, 5):
        bias = checkpoint.get_tensor(
            f"model/backbone/convs/{level}/bias/.ATTRIBUTES/VARIABLE_VALUE"
        )
        assert bias.shape == (24 * level,) and bias.any()

    # Without the registrations the export still runs, and the model directory names what it lacks.
    image_path = next((tmp_path / "scenes" / "val").glob("*.jpg"))
    assert len(prediction) > 0
    predictor = ctx_tf.load_predictor(tmp_path / "export")
    np.testing.assert_array_equal(predictor(image_path).boxes, prediction.boxes)
    with pytest.raises(ctx_tf.UserError, match=r"'conv_stack'\. Import the module"):
        ctx_tf.load_predictor(tmp_path / "model")
