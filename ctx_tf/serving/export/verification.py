"""Checks that an export gives the same detections as the TensorFlow graph it was made from."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from ctx_tf.runtime.private_apis import limit_graph_optimization
from ctx_tf.serving.backend_interface import Backend, RawOutputs
from ctx_tf.serving.export.inference import InferenceFunction
from ctx_tf.serving.export.sample_images import crop_to_few_tiles
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError

MAX_IMAGES = 3
_BOX_TOLERANCE = 2e-3  # A fraction of the image's longer side.
_SCORE_TOLERANCE = 5e-3
_MASK_TOLERANCE = 1e-2  # On the mean absolute difference of the probabilities.
# Rounding can reverse a near tie in top-k or NMS, which changes a few detections entirely.
_MIN_MATCHED_FRACTION = 0.9
_NOISE_AMPLITUDE = 3


def verify_export(
    backend: Backend, inference: InferenceFunction, images: Sequence[np.ndarray]
) -> None:
    """Raises a `UserError` if the detections differ. Each image is uint8 [h, w, 3]."""
    matched_count = total_count = 0
    input_size, tile_scale = inference.metadata.input_size, inference.metadata.tile_scale
    for pixels in _generate_test_images(images):
        if input_size and tile_scale:
            pixels = crop_to_few_tiles(pixels, input_size, tile_scale)
        with limit_graph_optimization():
            tensors = inference.detect(tf.constant(pixels), tf.constant(pixels.shape[:2]))
        expected = {key: tensor.numpy() for key, tensor in tensors.items()}
        actual = backend.detect_pixels(pixels)
        matched_count += count_matches(expected, actual, max(pixels.shape[:2]))
        total_count += int(max(expected["num_detections"], actual["num_detections"]))
    summary = f"{matched_count} of {total_count} detections match TensorFlow's"
    if matched_count < _MIN_MATCHED_FRACTION * total_count:
        raise UserError(
            f"The {inference.metadata.format} export failed verification, and was not written: "
            f"only {summary}."
        )
    if total_count:
        logger.info(f"Verified the export: {summary}.")
    else:
        logger.warning("The export runs, but the model gave no detections to verify it with.")


def count_matches(expected: RawOutputs, actual: RawOutputs, longer_side: int) -> int:
    """Counts the pairs of equal detections, in any order."""
    tolerances = {
        "detection_classes": 0,
        "detection_scores": _SCORE_TOLERANCE,
        "detection_boxes": _BOX_TOLERANCE * longer_side,
    }

    def is_match(row: int, other_row: int) -> bool:
        return all(
            np.abs(expected[key][row] - actual[key][other_row]).max() <= tolerance
            for key, tolerance in tolerances.items()
        ) and (
            "detection_masks" not in expected
            or np.abs(
                expected["detection_masks"][row] - actual["detection_masks"][other_row]
            ).mean()
            <= _MASK_TOLERANCE
        )

    unmatched_rows = list(range(int(actual["num_detections"])))
    for row in range(int(expected["num_detections"])):
        if (match := next((x for x in unmatched_rows if is_match(row, x)), None)) is not None:
            unmatched_rows.remove(match)
    return int(actual["num_detections"]) - len(unmatched_rows)


def _generate_test_images(images: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields a generated image and the first `images`, in both orientations and resize methods."""
    generator = np.random.default_rng(0)
    blocks = generator.integers(256, size=(19, 14, 3), dtype=np.uint8)
    generated = blocks.repeat(97, axis=0).repeat(97, axis=1)
    for index, pixels in enumerate([generated, *images[:MAX_IMAGES]]):
        # Flat regions give exact ties, which two runtimes may order differently.
        noise = generator.integers(-_NOISE_AMPLITUDE, _NOISE_AMPLITUDE + 1, pixels.shape, np.int8)
        noisy = np.clip(pixels + noise, 0, 255).astype(np.uint8)
        yield noisy
        if index == 0:
            yield noisy[::11, ::7].transpose(1, 0, 2)
