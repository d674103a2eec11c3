"""Reads and validates the images of samples, in parallel."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.samples import Sample
from ctx_tf.images.decoding import CorruptImageError
from ctx_tf.images.inspection import ImageInfo, complete_image, infer_pixel_format, inspect_image
from ctx_tf.images.pixel_format import PixelFormat
from ctx_tf.images.thumbnail import compute_thumbnail
from ctx_tf.utils import limits
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.parallel import map_with_progress


def inspect_samples(samples: Sequence[Sample], log: ConversionLog) -> dict[Sample, ImageInfo]:
    """Returns the samples whose images are valid. The others are logged."""
    infos = map_with_progress(lambda x: _inspect_sample(x, log), samples, "Checking images")
    return {sample: info for info, sample in zip(infos, samples, strict=True) if info}


def resolve_pixel_format(
    images: Mapping[Sample, ImageInfo], requested: PixelFormat | None, log: ConversionLog
) -> PixelFormat:
    """Returns `requested`, or else the format that the images need, and logs its effect."""
    pixel_format = requested or infer_pixel_format(images.values())
    bit_depth = pixel_format.bit_depth
    for sample, info in images.items():
        if info.bit_depth and info.bit_depth > bit_depth:
            log.repair(sample.image, f"16-bit samples clipped to the model's {bit_depth} bits")
        elif info.bit_depth and bit_depth < 16:
            log.repair(sample.image, f"16-bit samples scaled as {bit_depth}-bit data")
        if info.alpha_losses and pixel_format.background_level is not None:
            log.repair(sample.image, f"transparent image composited on {pixel_format.alpha}")
    return pixel_format


def compute_thumbnails(
    samples: Sequence[Sample], images: Mapping[Sample, ImageInfo], pixel_format: PixelFormat
) -> dict[Sample, np.ndarray]:
    def load_thumbnail(sample: Sample) -> np.ndarray:
        info = images[sample]
        return compute_thumbnail(complete_image(reread_image(sample, info), info), pixel_format)

    thumbnails = map_with_progress(load_thumbnail, samples, "Comparing images")
    return {sample: thumbnail for thumbnail, sample in zip(thumbnails, samples, strict=True)}


def reread_image(sample: Sample, info: ImageInfo) -> bytes:
    """Reads an image that was inspected as `info`, and checks that it is still the same."""
    data = _read_image(sample)
    if hashlib.sha256(data).hexdigest() != info.digest:
        raise UserError(f"{sample.image} changed during the conversion. Convert again.")
    return data


def _read_image(sample: Sample) -> bytes:
    if sample.embedded:
        return sample.embedded()
    return limits.read_bytes_within_limit(sample.image, limits.MAX_IMAGE_BYTES)


def _inspect_sample(sample: Sample, log: ConversionLog) -> ImageInfo | None:
    with log.reading(sample.image):
        if len(sample.instances) > limits.MAX_OBJECTS:
            raise InvalidInputError(
                f"more objects than the limit of {limits.MAX_OBJECTS:,} an image"
            )
        try:
            info = inspect_image(_read_image(sample))
        except CorruptImageError as error:
            log.omit(sample.image, "damaged image", str(error))  # Programs match this cause.
            return None
        except ValueError as error:  # The file or the image exceeds a limit.
            raise InvalidInputError(str(error)) from error
        if info.lacks_end_marker:
            log.repair(sample.image, "JPEG end marker added")
        if info.reencoding_reason:
            log.repair(sample.image, "image stored as upright RGB", info.reencoding_reason)
        return info
    return None
