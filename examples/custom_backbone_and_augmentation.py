"""Adds a backbone and an augmentation from outside the package, then trains, exports and predicts.

python examples/custom_backbone_and_augmentation.py runs/custom
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import ctx_tf  # Selects the CPU kernels, so it must be imported before TensorFlow.

# isort: split
import tensorflow as tf
import tf_keras
from official.modeling import hyperparams

from ctx_tf.configs import schema
from ctx_tf.configs.fields import POSITIVE, setting
from ctx_tf.data.scenes import write_scenes
from ctx_tf.dataloaders.augmentations import LabelledImage, register_augmentation
from ctx_tf.modeling.backbones import Backbone, register_backbone
from ctx_tf.serving.prediction import Prediction


@dataclass
class ConvStackConfig(hyperparams.Config):
    """The keys under `task.model.backbone.conv_stack`."""

    width: int = setting(16, "The channels of level 1. Level n has n times as many.", POSITIVE)


@register_backbone("conv_stack", ConvStackConfig)
class ConvStack(Backbone):
    """One strided convolution for each of the levels 1 to 4. The FPN adds any higher level."""

    pixel_mean = pixel_std = (127.5, 127.5, 127.5)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convs = {
            str(level): tf_keras.layers.Conv2D(
                level * width, 3, 2, "same", activation="relu", kernel_initializer="he_normal"
            )
            for level in range(1, 5)
        }

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        return cls(config.backbone.conv_stack.width)

    @property
    def output_specs(self) -> dict[str, tf.TensorShape]:
        return {
            level: tf.TensorShape([None, None, None, conv.filters])
            for level, conv in self.convs.items()
        }

    def call(self, images: tf.Tensor, image_sizes: tf.Tensor) -> dict[str, tf.Tensor]:
        feature_map, feature_maps = images, {}
        for level, conv in self.convs.items():
            feature_map = feature_maps[level] = conv(feature_map)
        return feature_maps


@register_augmentation("brightness_jitter")
def jitter_brightness(image: LabelledImage, seed: tf.Tensor, _: schema.Parser) -> LabelledImage:
    return image._replace(pixels=tf.image.stateless_random_brightness(image.pixels, 0.2, seed))


def main(directory: Path, step_count: int = 400) -> Prediction:
    """Returns the export's detections in one validation image."""
    scenes, model_directory = directory / "scenes", directory / "model"
    write_scenes(scenes, {"train": 200, "val": 1})
    ctx_tf.train(
        scenes,
        model_directory,
        context="none",
        image_size=(128, 192),
        params_override={
            "task.model.backbone": {"type": "conv_stack", "conv_stack": {"width": 24}},
            "task.model.backbone_weights": "random",
            "task.train_data.parser.augmentations": ["horizontal_flip", "brightness_jitter"],
            "trainer.train_steps": step_count,
            # The default, 0.1, is for pretrained weights.
            "trainer.optimizer_config.backbone_learning_rate_factor": 1.0,
            # A narrow detector suffices for these scenes.
            "task.model.max_level": 4,
            "task.model.decoder.fpn.num_filters": 48,
            "task.model.rpn_head.num_filters": 48,
            "task.model.detection_head.fc_dims": 128,
        },
    )
    # The export holds the whole graph, so a program that loads it needs neither registration.
    predictor = ctx_tf.load_predictor(ctx_tf.export(model_directory, directory / "export"))
    return predictor(next((scenes / "val").glob("*.jpg")))


if __name__ == "__main__":
    prediction = main(Path(sys.argv[1]))
    print(prediction.boxes[prediction.scores >= prediction.score_threshold])
