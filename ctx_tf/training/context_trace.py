"""The effect of second-stage refinement on a few images, for the report."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ctx_tf.data.records import Record
from ctx_tf.evaluation.accumulator import build_detections
from ctx_tf.images.graph_decoding import decode_image
from ctx_tf.modeling.detector import Detector
from ctx_tf.ops.tile_pyramid import TilePyramid
from ctx_tf.structures.class_mapping import build_label_map
from ctx_tf.structures.detections import ContextTrace, Detections
from ctx_tf.training.evaluation_data import EvaluationData

_TRACED_IMAGE_COUNT = 4


def trace_examples(
    model: Detector, classes: Sequence[str], data: EvaluationData
) -> dict[int, ContextTrace]:
    """Traces the first images with objects. The keys are positions in `data.read_images()`."""
    if model.refiner is None:
        return {}
    label_map = np.array(build_label_map(classes, data.dataset.classes))
    annotated = ((i, record) for i, record in enumerate(data.read_images()) if len(record.labels))
    return {
        index: trace
        for index, record in itertools.islice(annotated, _TRACED_IMAGE_COUNT)
        if (trace := _trace_image(model, record, label_map))
    }


def _trace_image(model: Detector, record: Record, label_map: np.ndarray) -> ContextTrace | None:
    """Returns None if no region was refined. `label_map` maps the model's labels to the data's."""
    assert model.refiner is not None
    images, image_sizes, map_boxes = _prepare_input(model, record)
    first_stage = model.run_first_stage(images, image_sizes)
    regions = model.classify_proposals(first_stage)
    refinement = model.refiner.refine(first_stage, regions)
    if not refinement.regions.valid[0, 0]:
        return None

    def convert_outputs(outputs: Mapping[str, tf.Tensor]) -> Detections:
        row = {name: values[0].numpy() for name, values in outputs.items()}
        row["detection_boxes"] = map_boxes(row["detection_boxes"])
        return build_detections(row | {"scale": np.ones(2)}, label_map)

    neighbors, weights = model.refiner.context.neighbourhoods(
        refinement.boxes, refinement.class_scores, refinement.regions.valid
    )
    boxes = map_boxes(refinement.boxes[0].numpy())
    return ContextTrace(
        before=convert_outputs(model.postprocess(first_stage, regions)),
        after=convert_outputs(model.postprocess(first_stage, refinement)),
        region_box=boxes[0],
        neighbor_boxes=boxes[neighbors[0][0].numpy()],
        neighbor_weights=weights[0][0].numpy(),
    )


def _prepare_input(
    model: Detector, record: Record
) -> tuple[tf.Tensor, tf.Tensor, Callable[[np.ndarray], np.ndarray]]:
    """Returns the detector's arguments, and a function from its boxes [N, 4] to the record's.

    With tiling, the input is the finest tile that is responsible for the record's first object.
    """
    preprocessor = model.preprocessor
    pixels, size = decode_image(tf.constant(record.encoded), preprocessor.compute_tiled_size)
    if not preprocessor.tile_scale:
        target_size = preprocessor.compute_target_size(size)
        scale = np.tile(size / target_size, 2)
        image, image_size = preprocessor(pixels, target_size), tf.cast(target_size, tf.float32)
        return image[tf.newaxis], image_size[tf.newaxis], lambda boxes: boxes * scale
    scale = np.tile(size / pixels.shape[:2], 2)
    pyramid = TilePyramid(pixels, size, preprocessor, model.config.tiling.overlap)
    box = tf.constant(record.boxes[0] / scale, tf.float32)
    tiles = map(pyramid.get_tile, reversed(range(int(pyramid.tile_count))))
    tile = next((tile for tile in tiles if tile.owns_boxes(box)), pyramid.get_tile(0))
    return *pyramid.crop_tile(tile), lambda boxes: tile.map_boxes(boxes).numpy() * scale
