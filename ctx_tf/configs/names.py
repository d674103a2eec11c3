"""The names of experiments, contexts and precisions. `--help` imports no TensorFlow for them."""

from typing import Any

DEFAULT_EXPERIMENT = "ctx_fasterrcnn_medium"
EXPERIMENTS = {
    "ctx_fasterrcnn_small": "ResNet-18 FPN, about 384 px; the fastest",
    "ctx_maskrcnn_small": "the same, with masks",
    "ctx_fasterrcnn_medium": "frozen DINOv2-S FPN, about 512 px",
    "ctx_maskrcnn_medium": "the same, with masks",
    "ctx_fasterrcnn_base": "the same network at about 640 px, on a longer schedule",
    "ctx_maskrcnn_base": "the same, with masks",
    "ctx_fasterrcnn_r50": "ResNet-50 FPN, 640 px",
    "ctx_maskrcnn_r50": "the same, with masks",
    "ctx_fasterrcnn_vgg16": "VGG-16 on one level, with fc6 and fc7 as its head",
    "ctx_fasterrcnn_r101": "ResNet-101 on one level, with res5 as its head",
    "ctx_drfcn_r101": "Deformable R-FCN on ResNet-101",
    "ctx_maskrcnn_r101": "ResNet-101 FPN, 800 px, with masks",
}
PRECISIONS = ("float32", "bfloat16", "float16")

# Config keys that the results of an export record too.
INPUT_SIZE_KEY = "task.model.input_size"
TILE_SCALE_KEY = "task.model.tiling.scale"
MAX_DETECTIONS_KEY = "task.model.detection_generator.max_num_detections"


def _build_switches(rpn: bool, second_stage: str, pooling: str, scene_loss: bool) -> dict[str, Any]:
    return {
        "task.model.context.rpn.enabled": rpn,
        "task.model.context.second_stage.type": second_stage,
        "task.model.context.second_stage.duplicate_penalty": second_stage == "paper",
        "task.model.context.pooling": pooling,
        "task.model.context.scene_loss": scene_loss,
    }


DEFAULT_CONTEXT = "full"
CONTEXTS = {
    "full": _build_switches(rpn=False, second_stage="repooled", pooling="none", scene_loss=True),
    "paper": _build_switches(rpn=True, second_stage="paper", pooling="rap", scene_loss=False),
    "none": _build_switches(rpn=False, second_stage="none", pooling="none", scene_loss=False),
}
