"""The Model Garden's Mask R-CNN config, with the settings that ctx-tf adds.

Every field that ctx-tf reads is declared with `setting` or `section`, inherited ones included.
Validation and docs/configuration.md follow from those declarations, and an override of any other
field is rejected.

Model directories store every value, so a default may change freely. A new field's default must
describe the models that were stored without it.
"""

from ctx_tf.configs.schema.backbone import Backbone, register_backbone_config
from ctx_tf.configs.schema.context import Context, ProposalRefinement, SecondStage
from ctx_tf.configs.schema.data import Data, Parser
from ctx_tf.configs.schema.detector import (
    Anchor,
    DetectionGenerator,
    DetectionHead,
    Detector,
    ROIAligner,
    ROIGenerator,
)
from ctx_tf.configs.schema.experiment import Experiment, Trainer
from ctx_tf.configs.schema.optimization import Optimization
from ctx_tf.configs.schema.task import Losses, Task

__all__ = [
    "Anchor",
    "Backbone",
    "Context",
    "Data",
    "DetectionGenerator",
    "DetectionHead",
    "Detector",
    "Experiment",
    "Losses",
    "Optimization",
    "Parser",
    "ProposalRefinement",
    "ROIAligner",
    "ROIGenerator",
    "SecondStage",
    "Task",
    "Trainer",
    "register_backbone_config",
]
