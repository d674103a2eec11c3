"""`task.model.context`."""

from dataclasses import dataclass

from official.modeling import hyperparams

from ctx_tf.configs.fields import (
    FRACTION,
    FRACTION_BELOW_ONE,
    POSITIVE,
    one_of,
    section,
    setting,
    unless,
    when,
)

HAS_PROPOSAL_REFINEMENT = when("task.model.context.rpn.enabled", True)
HAS_SECOND_STAGE = unless("task.model.context.second_stage.type", "none")
_IS_REPOOLED = when("task.model.context.second_stage.type", "repooled")


@dataclass
class ProposalRefinement(hyperparams.Config):
    enabled: bool = setting(False, "C-RPN: refines the proposals from their neighbors before NMS.")
    tau: float = setting(
        0.5,
        "Proposals whose IoU is above it are neighbors.",
        FRACTION_BELOW_ONE,
        requires=[HAS_PROPOSAL_REFINEMENT],
    )
    max_regions: int = setting(
        6000, "Maximum refined proposals per image.", POSITIVE, requires=[HAS_PROPOSAL_REFINEMENT]
    )
    min_score: float = setting(
        0.05, "Minimum score of a refined proposal.", FRACTION, requires=[HAS_PROPOSAL_REFINEMENT]
    )
    hidden_units: int = setting(
        128, "Width of the hidden layer.", POSITIVE, requires=[HAS_PROPOSAL_REFINEMENT]
    )


@dataclass
class SecondStage(hyperparams.Config):
    type: str = setting(
        "none",
        "`paper` is one dense layer on the box head's features. `repooled` pools features again "
        "at the refined box, and adds neighborhood statistics, an MLP and a quality score.",
        one_of("none", "paper", "repooled"),
    )
    tau: float = setting(
        0.5,
        "Regions whose IoU is above it are neighbors.",
        FRACTION_BELOW_ONE,
        requires=[HAS_SECOND_STAGE],
    )
    duplicate_penalty: bool = setting(False, "A loss that targets one confident region per object.")
    use_neighbours: bool = setting(
        True, "If false, a region's context is the region alone.", requires=[HAS_SECOND_STAGE]
    )
    rivals: bool = setting(
        False, "Adds statistics of competing detections as inputs.", requires=[_IS_REPOOLED]
    )
    edges: bool = setting(False, "Adds the boundary head.", requires=[_IS_REPOOLED])

    def reads_edges(self) -> bool:
        return self.type == "repooled" and self.edges


@dataclass
class Context(hyperparams.Config):
    rpn: ProposalRefinement = section(ProposalRefinement)
    second_stage: SecondStage = section(SecondStage)
    pooling: str = setting(
        "none",
        "Mixes the mean of the feature map (`gap`) or of the proposals (`rap`) into each RoI.",
        one_of("none", "gap", "rap", "weighted_rap"),
    )
    scene_loss: bool = setting(False, "Adds a head that predicts which classes an image contains.")
