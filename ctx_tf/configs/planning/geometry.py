"""What an input size and a tile scale do to a sample's images and objects."""

import dataclasses
import functools

import numpy as np

from ctx_tf.configs import schema
from ctx_tf.configs.planning import rules
from ctx_tf.data.statistics import DatasetStatistics

_CANVAS_MULTIPLE = 32
# A rarer class gets the weight of one with this many objects.
_MIN_CLASS_OBJECTS = 20


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Follows `Preprocessor` and `TilePyramid`, for N images at once and without TensorFlow."""

    statistics: DatasetStatistics
    input_size: tuple[int, int]  # The limits on the short and the long side.
    tile_scale: float = 0.0

    @classmethod
    def from_config(cls, statistics: DatasetStatistics, config: schema.Detector) -> Geometry:
        short_side, long_side = sorted(config.input_size[:2])
        return cls(statistics, (short_side, long_side), config.tiling.scale)

    @functools.cached_property
    def image_scales(self) -> np.ndarray:
        """[N]: the factor that each image is resized by."""
        fitted = (self._limits / self.statistics.image_sizes).min(axis=1)
        return np.maximum(fitted, self.tile_scale)

    @functools.cached_property
    def tile_sizes(self) -> np.ndarray:
        """[N, 2]: the height and width of each image's input, or of its tiles."""
        return np.minimum(self._resized_sizes, self._limits)

    @functools.cached_property
    def object_sizes(self) -> np.ndarray:
        """[M]: the square root of each area, but at most twice the short side."""
        sizes = self.statistics.compute_object_sizes(self.image_scales)
        return np.minimum(np.sqrt(sizes.prod(axis=1)), 2 * sizes.min(axis=1))

    @property
    def median_object_size(self) -> float:
        return float(np.median(self.object_sizes))

    @functools.cached_property
    def small_object_size(self) -> float:
        """A low quantile over objects, or over classes if that is lower, since AP weighs those."""
        labels = self.statistics.labels
        class_weights = 1 / np.maximum(np.bincount(labels)[labels], _MIN_CLASS_OBJECTS)
        quantile = functools.partial(
            np.quantile, self.object_sizes, rules.SMALL_OBJECT_QUANTILE, method="inverted_cdf"
        )
        return float(min(quantile(), quantile(weights=class_weights)))

    def compute_canvas_pixels(self) -> float:
        """Returns the mean pixels of an input, with its padding."""
        canvases = np.ceil(self.tile_sizes / _CANVAS_MULTIPLE) * _CANVAS_MULTIPLE
        return float(canvases.prod(axis=1).mean())

    def count_crops(self) -> float:
        """Returns the mean number of training crops that have an image's area."""
        return float((self._resized_sizes / self.tile_sizes).prod(axis=1).mean())

    def count_tiles(self, overlap: float) -> float:
        """Returns the mean number of tiles of the finest level, plus the whole image."""
        strides = (1 - overlap) * self.tile_sizes
        counts = (np.ceil((self._resized_sizes - self.tile_sizes) / strides) + 1).prod(axis=1)
        return float((counts + (counts > 1)).mean())

    def count_max_tile_objects(self) -> int:
        return self.statistics.count_max_objects(self.tile_sizes / self.image_scales[:, None])

    @property
    def _limits(self) -> np.ndarray:
        """[N, 2]: `input_size` in each image's orientation."""
        heights, widths = self.statistics.image_sizes.T
        return np.where((heights > widths)[:, None], self.input_size[::-1], self.input_size)

    @property
    def _resized_sizes(self) -> np.ndarray:
        return np.maximum(np.round(self.statistics.image_sizes * self.image_scales[:, None]), 1)
