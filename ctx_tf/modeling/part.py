"""What every part of the detector declares about itself."""

from typing import Self

from ctx_tf.configs import schema
from ctx_tf.modeling.class_layout import BoxHeadLayouts, ClassIndexedVariable
from ctx_tf.modeling.parameter_groups import ParameterGroups


class DetectorPart:
    """A mixin for the Keras layers that are attributes of `Detector`."""

    @classmethod
    def from_detector_config(cls, config: schema.Detector) -> Self:
        raise NotImplementedError(f"{cls.__name__} must implement from_detector_config.")

    @classmethod
    def get_loss_weights(cls, config: schema.Task) -> dict[str, float]:
        """The weight of each loss that the part's `compute_losses` returns, by name."""
        return {}

    def get_parameter_groups(self) -> ParameterGroups:
        """The variables that are not in the optimizer's default group."""
        return {}

    def get_class_indexed_variables(self, layouts: BoxHeadLayouts) -> list[ClassIndexedVariable]:
        """The variables whose inputs or outputs are indexed by class, for warm starts."""
        return []
