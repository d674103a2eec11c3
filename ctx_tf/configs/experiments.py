"""The experiments, registered with the Model Garden. The resolver fills in zeros and Nones."""

import functools
from typing import Any

from official.core import exp_factory

from ctx_tf.configs import names, schema, settings

_LEARNING_RATE = "trainer.optimizer_config.learning_rate.cosine.initial_learning_rate"


def _build_model_settings(**values: Any) -> settings.Settings:
    return settings.flatten_settings(values, "task.model.")


def _build_proposal_limits(pre_nms: int, training: int, inference: int) -> dict[str, int]:
    return {
        "pre_nms_top_k": pre_nms,
        "test_pre_nms_top_k": pre_nms,
        "num_proposals": training,
        "test_num_proposals": inference,
    }


_COMMON = settings.flatten_settings(
    {
        "task": {
            "model": {
                "include_mask": False,
                "context": {"second_stage": {"rivals": True, "edges": True}},
                "detection_generator": {"pre_nms_score_threshold": 0.01, "pre_nms_top_k": 2000},
            },
            "losses": {"frcnn_huber_loss_delta": 1 / 9},
            "train_data": {
                "global_batch_size": 2,
                "seed": 0,
                "shuffle_buffer_size": 1000,
                "parser": {"aug_rand_hflip": True},
            },
            "validation_data": {"global_batch_size": 2},
        },
        "trainer": {
            "train_tf_while_loop": False,
            "steps_per_loop": 10,
            "summary_interval": 10,
            "validation_interval": 0,
            "max_to_keep": 2,
            "optimizer_config": {
                "backbone_learning_rate_factor": 0.2,
                "optimizer": {
                    "type": "adamw",
                    "adamw": {
                        "weight_decay_rate": 0.05,
                        "exclude_from_weight_decay": ["bias", "backbone"],
                        # It would clip each replica's gradient before the all-reduce.
                        "gradient_clip_norm": 0.0,
                    },
                    "sgd": {"momentum": 0.9, "global_clipnorm": 10.0},
                },
                "learning_rate": {
                    "type": "cosine",
                    "cosine": {"initial_learning_rate": 1e-4},
                    "polynomial": {"end_learning_rate": 0.0},
                },
                "warmup": {"type": "linear"},
            },
        },
    }
)

_SMALL = _build_model_settings(
    input_size=[320, 384],
    frozen_stages=3,
    min_level=3,
    backbone={"resnet": {"model_id": 18}},
    decoder={"fpn": {"num_filters": 128}},
    anchor={"anchor_size": 3.0, "num_scales": 2},
    rpn_head={"num_filters": 128},
    roi_generator=_build_proposal_limits(pre_nms=500, training=160, inference=160),
    roi_sampler={"num_sampled_rois": 64},
    roi_aligner={"crop_size": 5, "canonical_size": 112},
    detection_head={"num_convs": 0, "num_fcs": 2, "fc_dims": 512, "class_agnostic_bbox_pred": True},
    mask_head={"num_convs": 3, "num_filters": 64, "class_agnostic": True},
    mask_sampler={"num_sampled_masks": 16},
) | {
    "task.train_data.global_batch_size": 4,
    "task.train_data.parser.mask_crop_size": 56,
    "task.validation_data.global_batch_size": 4,
    _LEARNING_RATE: 5e-4,
}

_MEDIUM = {key: value for key, value in _SMALL.items() if ".backbone." not in key}
_MEDIUM |= _build_model_settings(input_size=[512, 512], backbone={"type": "dinov2"})
# Without it, an image's fixed views would differ in their flips only.
_MEDIUM |= {
    "task.train_data.parser.aug_scale_min": 0.85,
    "task.train_data.parser.aug_scale_max": 1.25,
}

_BASE = _MEDIUM | _build_model_settings(input_size=[640, 640])

_R50 = _build_model_settings(
    input_size=[640, 640],
    roi_generator=_build_proposal_limits(pre_nms=1000, training=1000, inference=300)
    | {"search_finest_level": True},
    roi_sampler={"num_sampled_rois": 256},
    detection_head={"num_convs": 0, "num_fcs": 2},
    mask_sampler={"num_sampled_masks": 64},
)

_SINGLE_LEVEL = _build_model_settings(
    input_size=[600, 1000],
    min_level=4,
    max_level=4,
    decoder={"type": "identity"},
    anchor={"anchor_size": 4.0, "num_octaves": 4},
    rpn_head={"num_filters": 512},
    roi_generator=_build_proposal_limits(pre_nms=6000, training=2000, inference=300),
    roi_sampler={"num_sampled_rois": 128},
    detection_generator={"nms_iou_threshold": 0.3},
)

_MASKS = _build_model_settings(include_mask=True)
_RESNET_101 = _build_model_settings(backbone={"resnet": {"model_id": 101}})

_DEFINITIONS = {
    "ctx_fasterrcnn_small": _SMALL,
    "ctx_maskrcnn_small": _SMALL | _MASKS,
    "ctx_fasterrcnn_medium": _MEDIUM,
    "ctx_maskrcnn_medium": _MEDIUM | _MASKS,
    "ctx_fasterrcnn_base": _BASE,
    "ctx_maskrcnn_base": _BASE | _MASKS,
    "ctx_fasterrcnn_r50": _R50,
    "ctx_maskrcnn_r50": _R50 | _MASKS,
    "ctx_maskrcnn_r101": _R50
    | _MASKS
    | _RESNET_101
    | _build_model_settings(input_size=[800, 1333]),
    "ctx_fasterrcnn_vgg16": _SINGLE_LEVEL
    | _build_model_settings(
        backbone={"type": "vgg"}, detection_head={"type": "vgg", "fc_dims": 4096}
    ),
    "ctx_fasterrcnn_r101": _SINGLE_LEVEL
    | _RESNET_101
    | _build_model_settings(detection_head={"type": "res5"}, roi_aligner={"crop_size": 14}),
    "ctx_drfcn_r101": _SINGLE_LEVEL
    | _RESNET_101
    | _build_model_settings(
        backbone={"resnet": {"deformable": True}},
        detection_head={"type": "position_sensitive", "class_agnostic_bbox_pred": True},
    ),
}


# These were tuned together: the high learning rates harm a detector without layer normalization.
_LAYER_NORMALIZED = {
    "task.model.standardised": True,
    "task.losses.rpn_closest_anchors": 8,
    "task.losses.rpn_scores_iou": True,
    "task.losses.rpn_box_weight": 4.0,
    "task.train_data.parser.rpn_unmatched_threshold": 0.4,
    "trainer.optimizer_config.muon_rate_factor": 2.0,
    "trainer.optimizer_config.backbone_learning_rate_factor": 0.1,
}
# The papers' detectors are not listed, so they keep their original layers and training.
_LAYER_NORMALIZED_LEARNING_RATES = {
    "ctx_fasterrcnn_small": 1e-3,
    "ctx_maskrcnn_small": 1e-3,
    "ctx_fasterrcnn_medium": 1e-3,
    "ctx_maskrcnn_medium": 1e-3,
    "ctx_fasterrcnn_base": 1e-3,
    "ctx_maskrcnn_base": 1e-3,
    "ctx_fasterrcnn_r50": 4e-4,
    "ctx_maskrcnn_r50": 4e-4,
}
# The other experiments have the same batch on a GPU as on a CPU.
_GPU_BATCH_SIZES = {
    "ctx_fasterrcnn_small": 8,
    "ctx_maskrcnn_small": 8,
    "ctx_fasterrcnn_medium": 8,
    "ctx_maskrcnn_medium": 8,
    "ctx_fasterrcnn_base": 8,
    "ctx_maskrcnn_base": 8,
    "ctx_fasterrcnn_r50": 4,
    "ctx_maskrcnn_r50": 4,
}


def build_experiment(name: str, layer_normalization: bool = True) -> schema.Experiment:
    """Returns a new config of the named experiment, with the default context."""
    config = schema.Experiment()
    settings.apply_settings(config, _collect_settings(name, layer_normalization))
    return config


def get_batch_size(name: str, device_type: str = "CPU") -> int:
    """Returns the experiment's default number of images per replica."""
    cpu_batch_size: int = _collect_settings(name)["task.train_data.global_batch_size"]
    return _GPU_BATCH_SIZES.get(name, cpu_batch_size) if device_type == "GPU" else cpu_batch_size


def get_learning_rate(name: str, layer_normalization: bool) -> float:
    """Returns the experiment's AdamW learning rate for the batch of one CPU replica."""
    return _collect_settings(name, layer_normalization)[_LEARNING_RATE]


def _collect_settings(name: str, layer_normalization: bool = True) -> settings.Settings:
    collected = _COMMON | _DEFINITIONS[name] | names.CONTEXTS[names.DEFAULT_CONTEXT]
    if layer_normalization and name in _LAYER_NORMALIZED_LEARNING_RATES:
        collected |= _LAYER_NORMALIZED | {_LEARNING_RATE: _LAYER_NORMALIZED_LEARNING_RATES[name]}
    return collected


for _name in names.EXPERIMENTS:
    exp_factory.register_config_factory(_name)(functools.partial(build_experiment, _name))
