"""The SavedModel's signatures, which map a batch of images to detections."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ctx_tf.images.graph_decoding import DecodedImage, decode_image
from ctx_tf.serving.export.inference import InferenceFunction, Outputs, trace_function
from ctx_tf.serving.export.layout import BYTES_SIGNATURE, PIXELS_SIGNATURE

# Concurrent images of one request fill a GPU or many cores. The limit bounds their memory.
_MAX_PARALLEL_IMAGES = 4


def create_signatures(inference: InferenceFunction) -> dict[str, Any]:
    """Returns concrete functions by signature name.

    Each image is padded on its own, so the rest of a batch cannot change its detections.
    """
    detect = inference.detect
    output_specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, detect.structured_outputs)

    def detect_batch(batch_size: tf.Tensor, load: Callable[[tf.Tensor], DecodedImage]) -> Outputs:
        outputs = tf.map_fn(
            tf.autograph.experimental.do_not_convert(lambda index: detect(*load(index))),
            tf.range(batch_size),
            fn_output_signature=output_specs,
            parallel_iterations=_MAX_PARALLEL_IMAGES,
        )
        return inference.add_class_names(outputs)

    def detect_encoded(image_bytes: tf.Tensor) -> Outputs:
        return detect_batch(
            tf.size(image_bytes),
            lambda index: decode_image(
                image_bytes[index], inference.compute_tiled_size, inference.metadata.pixel_format
            ),
        )

    def detect_pixels(pixels: tf.Tensor) -> Outputs:
        shape = tf.shape(pixels)
        return detect_batch(shape[0], lambda index: (pixels[index], shape[1:3]))

    bytes_spec = tf.TensorSpec([None], tf.string, "image_bytes")
    pixels_spec = tf.TensorSpec([None, None, None, 3], tf.uint8, "pixels")
    return {
        BYTES_SIGNATURE: trace_function(detect_encoded, bytes_spec),
        PIXELS_SIGNATURE: trace_function(detect_pixels, pixels_spec),
    }
