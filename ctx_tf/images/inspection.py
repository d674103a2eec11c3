"""Validates a dataset's images, infers their pixel format, and encodes them for storage."""

import dataclasses
import hashlib
import io
from collections.abc import Collection

import numpy as np
from PIL import Image

from ctx_tf.images import decoding
from ctx_tf.images.pixel_format import ALPHA_MODES, BACKGROUND_LEVELS, BIT_DEPTHS, PixelFormat

_SATURATED = 2**16 - 1
_WIDENING_FACTOR = 257  # Converts 8-bit data to the full 16-bit range, however dark the image is.
_MAX_DEFECT_FRACTION = 0.001  # Fewer saturated samples than this are hot pixels or missing data.
_ALPHA_SAMPLE_SIZE = 256  # Transparency is measured on at most this many rows and columns.
_MIN_CONTRAST = 24  # Gray levels.
_ALPHA_LOSS_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True, slots=True)
class ImageInfo:
    stored_size: tuple[int, int]  # Width and height before the EXIF orientation is applied.
    orientation: int  # EXIF's 1 to 8.
    digest: str
    file_size: int
    reencoding_reason: str | None  # None if the file can be copied.
    lacks_end_marker: bool = False
    bit_depth: int | None = None  # The bits that a 16-bit image uses.
    # For an image with transparency, the fraction of its content that each of ALPHA_MODES hides.
    alpha_losses: tuple[float, ...] | None = None

    @property
    def size(self) -> tuple[int, int]:
        """Width and height of the upright image."""
        return self.stored_size[::-1] if self.orientation >= 5 else self.stored_size


def inspect_image(data: bytes) -> ImageInfo:
    """Decodes the whole image. Raises `CorruptImageError` or `ImageTooLargeError`."""
    bit_depth = alpha_losses = warning = None
    with decoding.translate_decoder_errors():
        complete = decoding.restore_jpeg_end_marker(data)
        image = decoding.open_image(complete)
        if image.format in decoding.JPEG_FORMATS:
            warning = _check_jpeg(image, complete)
        else:
            decoding.open_image(data).verify()
            bit_depth = _measure_bit_depth(image)
            image.load()
            if decoding.has_alpha(image):
                alpha_losses = _measure_alpha_losses(image)

    if (orientation := decoding.read_exif_orientation(image)) != 1:
        reason = f"EXIF orientation {orientation}"
    elif (
        image.mode not in ("L", "RGB")
        or image.format not in (*decoding.JPEG_FORMATS, "PNG")
        or bit_depth
        or alpha_losses
    ):
        reason = f"{image.format}, {image.mode}"
    else:
        reason = None
    return ImageInfo(
        stored_size=image.size,
        orientation=orientation,
        digest=hashlib.sha256(data).hexdigest(),
        file_size=len(data),
        reencoding_reason=reason or warning,
        lacks_end_marker=len(complete) > len(data),
        bit_depth=bit_depth,
        alpha_losses=alpha_losses,
    )


def infer_pixel_format(images: Collection[ImageInfo]) -> PixelFormat:
    """Selects the lowest depth that fits every image, and the alpha mode that hides the least."""
    bit_depth = max((info.bit_depth for info in images if info.bit_depth), default=16)
    losses = [info.alpha_losses for info in images if info.alpha_losses]
    totals = np.reshape(losses, (-1, len(ALPHA_MODES))).sum(axis=0)
    first_adequate = np.argmax(totals <= totals.min() + _ALPHA_LOSS_TOLERANCE)
    return PixelFormat(bit_depth, ALPHA_MODES[first_adequate])


def complete_image(data: bytes, info: ImageInfo) -> bytes:
    """Returns the inspected file, with the JPEG end marker if it lacks one."""
    return data + decoding.JPEG_END_MARKER if info.lacks_end_marker else data


def encode_for_storage(data: bytes, info: ImageInfo, pixel_format: PixelFormat) -> bytes:
    """Returns the file if it is an upright 8-bit RGB or gray JPEG or PNG, or else re-encodes it."""
    data = complete_image(data, info)
    if not info.reencoding_reason:
        return data
    image = decoding.open_image(data)
    upright = decoding.convert_to_upright_rgb(image, pixel_format)
    upright.info = {}
    encoded = io.BytesIO()
    if image.format in decoding.JPEG_FORMATS:
        upright.save(encoded, "JPEG", quality=95, subsampling=0)
    else:
        upright.save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def _check_jpeg(image: Image.Image, data: bytes) -> str | None:
    """Raises ValueError if pixel data is missing. Returns any other warning of libjpeg."""
    if warning := decoding.find_jpeg_warning(data, image.mode):
        if "premature end" in warning.lower() or "Corrupt JPEG data: bad" in warning:
            raise ValueError(warning)
        image.load()
    return warning


def _measure_bit_depth(image: Image.Image) -> int | None:
    """Returns the lowest of `BIT_DEPTHS` that fits a 16-bit image, or None for other images."""
    if (samples := decoding.read_16_bit_samples(image)) is None:
        return None
    colors = samples if samples.ndim == 2 else samples[..., :3]
    is_saturated = colors == _SATURATED
    if np.count_nonzero(is_saturated) > _MAX_DEFECT_FRACTION * colors.size:
        return 16
    maximum = int(colors.max(initial=0, where=~is_saturated))
    if maximum and not (colors % _WIDENING_FACTOR).any():
        return 16
    return next(depth for depth in BIT_DEPTHS if maximum < 2**depth)


def _measure_alpha_losses(image: Image.Image) -> tuple[float, ...] | None:
    """See `ImageInfo.alpha_losses`. Returns None for an opaque image."""
    rgba = np.asarray(decoding.reduce_to_8_bits(image, 16).convert("RGBA")).reshape(-1, 4)
    if rgba[:, 3].min() == 255:
        return None
    # Thin strokes are rare among all pixels, so the two kinds of pixel are sampled separately.
    visible, hidden = (
        pixels[:: max(1, len(pixels) // _ALPHA_SAMPLE_SIZE**2)].astype(float)
        for pixels in (rgba[rgba[:, 3] > 0], rgba[rgba[:, 3] < 255])
    )
    transparency = 255 - hidden[:, 3]
    hidden_color = np.average(hidden[:, :3], axis=0, weights=transparency)
    deviation = np.average(np.abs(hidden[:, :3] - hidden_color).max(axis=1), weights=transparency)
    if not len(visible) or deviation > _MIN_CONTRAST:
        # The transparent pixels have content of their own, which any background would cover.
        return (0.0, *[0.5] * len(BACKGROUND_LEVELS))

    def measure_loss(background: np.ndarray | int) -> float:
        blends_in = np.abs(visible[:, :3] - background).max(axis=1) < _MIN_CONTRAST
        return float(np.average(blends_in, weights=visible[:, 3]))

    return measure_loss(hidden_color), *map(measure_loss, BACKGROUND_LEVELS.values())
