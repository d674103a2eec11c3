"""The graph from one image's pixels to its detections, which every export format shares."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ctx_tf.modeling.tiled_detection import detect_tiled
from ctx_tf.serving.export.metadata import ModelMetadata
from ctx_tf.serving.export.passes.convolutions import apply_winograd, bypass_onednn
from ctx_tf.serving.export.passes.weight_folding import detach_function

type Outputs = dict[str, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class InferenceFunction:
    """A traced detector with its own copy of the weights, free of Keras and of any strategy.

    Attributes:
        detect: A concrete function of `pixels`, upright RGB as uint8 [h, w, 3], and `image_size`,
            int32 [2]. That is the height and width to which boxes are scaled; it exceeds h and w
            if the image was decoded at a reduced size. The outputs are those of `Backend`,
            without `detection_class_names`.
        weights: The variables that `detect` reads.
        compute_tiled_size: Maps an `image_size` to the largest size that the pixels are resized to.
    """

    detect: tf.types.experimental.ConcreteFunction
    weights: list[tf.Variable]
    compute_tiled_size: Callable[[tf.Tensor], tf.Tensor]
    metadata: ModelMetadata

    def add_class_names(self, outputs: Outputs) -> Outputs:
        """Adds `detection_class_names`, a string tensor shaped as `detection_classes`."""
        class_names = tf.gather(["", *self.metadata.classes], outputs["detection_classes"])
        return {**outputs, "detection_class_names": class_names}


def trace_function(function: Callable[..., Outputs], *specs: tf.TensorSpec) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def build_inference_function(
    model: Any, metadata: ModelMetadata, passes: Sequence[str]
) -> InferenceFunction:
    """Traces `model.detect` once, and records in the metadata which `passes` were applied."""
    preprocessor, max_detections = model.preprocessor, model.max_detections
    keys = ["detection_boxes", "detection_scores", "detection_classes", "num_detections"]
    keys += ["detection_masks"] if model.include_mask else []
    if tf.config.list_logical_devices("GPU"):
        # The export will probably run on a GPU, which cannot fuse Winograd's branch with a bias.
        passes = [name for name in passes if name != "winograd"]

    def detect_resized(images: tf.Tensor, image_sizes: tf.Tensor) -> Outputs:
        outputs = model.detect(images, image_sizes)
        return {key: outputs[key][0] for key in keys}

    def rewrite_graph(graph_def: tf.compat.v1.GraphDef, input_names: list[str]) -> None:
        typical_shapes = {input_names[0]: [1, *preprocessor.compute_max_canvas_size(), 3]}
        if "winograd" in passes:
            apply_winograd(graph_def, typical_shapes)
        if "onednn_bypass" in passes:
            bypass_onednn(graph_def, typical_shapes)

    run_network, weights = detach_function(
        detect_resized,
        [tf.TensorSpec([1, None, None, 3]), tf.TensorSpec([1, 2])],
        rewrite_graph,
        fold_weights="weight_folding" in passes,
    )

    def detect_whole(pixels: tf.Tensor, image_size: tf.Tensor) -> Outputs:
        target_size = preprocessor.compute_target_size(image_size)
        image = preprocessor(pixels, target_size)
        resized_size, full_size = tf.cast(target_size, tf.float32), tf.cast(image_size, tf.float32)
        outputs = run_network(image[tf.newaxis], resized_size[tf.newaxis])
        outputs["detection_boxes"] *= tf.tile(full_size / resized_size, [2])
        return outputs

    def detect_tile(images: tf.Tensor, image_sizes: tf.Tensor) -> Outputs:
        return {key: tf.expand_dims(x, 0) for key, x in run_network(images, image_sizes).items()}

    def detect_tiles(pixels: tf.Tensor, image_size: tf.Tensor) -> Outputs:
        outputs = detect_tiled(detect_tile, preprocessor, model.config, pixels, image_size)
        return {key: outputs[key][0] for key in keys}

    def detect(pixels: tf.Tensor, image_size: tf.Tensor) -> Outputs:
        outputs = (detect_tiles if preprocessor.tile_scale else detect_whole)(pixels, image_size)
        limits = tf.tile(tf.cast(image_size, tf.float32), [2])
        outputs["detection_boxes"] = tf.clip_by_value(outputs["detection_boxes"], 0.0, limits)
        # An empty batch can only be stacked from outputs whose shapes are fully known.
        for key, value in outputs.items():
            if key != "num_detections":
                outputs[key] = tf.ensure_shape(value, [max_detections, *value.shape[1:]])
        return outputs

    input_specs = tf.TensorSpec([None, None, 3], tf.uint8), tf.TensorSpec([2], tf.int32)
    metadata = dataclasses.replace(
        metadata,
        max_detections=max_detections,
        tile_scale=preprocessor.tile_scale,
        passes=tuple(passes),
    )
    return InferenceFunction(
        detect=trace_function(detect, *input_specs),
        weights=weights,
        compute_tiled_size=preprocessor.compute_tiled_size,
        metadata=metadata,
    )
