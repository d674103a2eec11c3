"""How 16-bit samples and transparency map to the 8-bit RGB that a model sees."""

import dataclasses
from collections.abc import Mapping
from typing import Any

BIT_DEPTHS = (8, 10, 12, 14, 16)
BACKGROUND_LEVELS = {"white": 255, "black": 0, "gray": 128}
ALPHA_MODES = ("drop", *BACKGROUND_LEVELS)


@dataclasses.dataclass(frozen=True)
class PixelFormat:
    """The defaults describe the datasets and models that were stored without a pixel format.

    Attributes:
        bit_depth: The significant bits of a 16-bit sample. A sample becomes
            `min(sample >> (bit_depth - 8), 255)`. 8-bit images are not affected.
        alpha: "drop" ignores transparency. The other `ALPHA_MODES` name the background that the
            image is composited on.
    """

    bit_depth: int = 16
    alpha: str = "drop"

    def __post_init__(self) -> None:
        if self.bit_depth not in BIT_DEPTHS:
            raise ValueError(f"bit_depth must be one of {BIT_DEPTHS}; got {self.bit_depth!r}")
        if self.alpha not in ALPHA_MODES:
            raise ValueError(f"alpha must be one of {ALPHA_MODES}; got {self.alpha!r}")

    @property
    def background_level(self) -> int | None:
        """The gray level behind transparent pixels, or None if alpha is dropped."""
        return BACKGROUND_LEVELS.get(self.alpha)

    def to_json(self) -> dict[str, Any]:
        return {"bit_depth": self.bit_depth, "alpha": self.alpha}

    @classmethod
    def from_json(cls, document: Mapping[str, Any] | None) -> PixelFormat:
        """None, for a file without the key, gives the defaults."""
        return cls() if document is None else cls(document["bit_depth"], document["alpha"])


DEFAULT_PIXEL_FORMAT = PixelFormat()
