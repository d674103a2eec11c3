"""`task`."""

from dataclasses import dataclass

from official.vision.configs import maskrcnn

from ctx_tf.configs import names
from ctx_tf.configs.fields import (
    NON_NEGATIVE,
    POSITIVE,
    Scope,
    any_of,
    one_of,
    section,
    setting,
    when,
)
from ctx_tf.configs.schema.context import HAS_PROPOSAL_REFINEMENT, HAS_SECOND_STAGE
from ctx_tf.configs.schema.data import TrainData, ValidationData
from ctx_tf.configs.schema.detector import HAS_MASKS, Detector


@dataclass
class Losses(maskrcnn.Losses):
    rpn_score_weight: float = setting(1.0, "Weight of the objectness loss.", NON_NEGATIVE)
    rpn_box_weight: float = setting(1.0, "Weight of the RPN's box loss.", NON_NEGATIVE)
    rpn_huber_loss_delta: float = setting(1 / 9, "Huber delta of the RPN's box loss.", POSITIVE)
    rpn_closest_anchors: int = setting(
        1,
        "Best anchors of each object that are positive, if they reach half of its best IoU.",
        POSITIVE,
    )
    rpn_scores_iou: bool = setting(False, "A positive anchor's target is its box's IoU, not 1.")
    frcnn_class_weight: float = setting(1.0, "Weight of the class loss.", NON_NEGATIVE)
    frcnn_box_weight: float = setting(1.0, "Weight of the box head's box loss.", NON_NEGATIVE)
    frcnn_huber_loss_delta: float = setting(1.0, "Huber delta of the second stage.", POSITIVE)
    mask_weight: float = setting(
        1.0, "Weight of the mask loss.", NON_NEGATIVE, requires=[HAS_MASKS]
    )
    refinement_weight: float = setting(
        1.0,
        "Weight of the refinement losses.",
        NON_NEGATIVE,
        requires=[any_of(HAS_PROPOSAL_REFINEMENT, HAS_SECOND_STAGE)],
    )
    duplicate_weight: float = setting(
        0.2,
        "Weight of the duplicate penalty.",
        NON_NEGATIVE,
        requires=[when("task.model.context.second_stage.duplicate_penalty", True)],
    )
    scene_weight: float = setting(
        3.0,
        "Weight of the scene loss.",
        NON_NEGATIVE,
        requires=[when("task.model.context.scene_loss", True)],
    )
    l2_weight_decay: float = setting(0.0, "Weight of an L2 penalty on kernels.", NON_NEGATIVE)


@dataclass
class Task(maskrcnn.MaskRCNNTask):
    classes: list[str] = setting(
        [], "Class names, from label 1. Follows the dataset.", is_computed=True
    )
    init_checkpoint: str | None = setting(
        None,
        "A model directory or checkpoint that gives a new model its architecture and weights.",
        scope=Scope.RUN,
    )
    freeze_backbone: bool = setting(False, "Trains everything but the backbone.")
    freeze_detector: bool = setting(False, "Trains the context layers only.")
    gradient_accumulation_steps: int = setting(
        1,
        "Micro-batches in each replica's batch. More of them need less memory.",
        POSITIVE,
        scope=Scope.MACHINE,
    )
    serving_dtype: str = setting(
        "float32",
        "Compute dtype of evaluation, prediction and exports. Shorthand: `--precision`.",
        one_of(*names.PRECISIONS),
        scope=Scope.INFERENCE,
    )
    model: Detector = section(Detector)
    train_data: TrainData = section(TrainData, scope=Scope.TRAINING)
    validation_data: ValidationData = section(ValidationData)
    losses: Losses = section(Losses, scope=Scope.TRAINING)
