"""16-bit and transparent images are stored as prediction decodes them, at one scale."""

import io
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from ctx_tf.data.conversion.converter import convert_dataset, prepare_dataset
from ctx_tf.data.dataset import merge_pixel_formats
from ctx_tf.images.loading import load_upright_rgb
from ctx_tf.images.pixel_format import PixelFormat
from ctx_tf.utils.errors import UserError
from tests.data.sources import Scene, read_records, write_files
from tests.images.encoders import encode_16_bit_png, encode_image

IS_OBJECT = Scene("a").render_pixels()[..., :1] == 255


def write_images(directory, *images):
    files = {f"{index}.png": image for index, image in enumerate(images)}
    return write_files(
        directory, files | {name[:-3] + "xml": Scene("a").to_voc(name) for name in files}
    )


def read_pixels(dataset):
    ordered = sorted(read_records(dataset), key=lambda record: record.file_name)
    return [np.asarray(Image.open(io.BytesIO(record.encoded))) for record in ordered]


def create_samples(maximum, channel_count=1):
    return np.where(IS_OBJECT, maximum, 100) - np.arange(channel_count) * 30


def encode_ink(color, hidden_color):
    pixels = np.where(IS_OBJECT, [color] * 3 + [255], [hidden_color] * 3 + [0])
    return encode_image(Image.fromarray(pixels.astype(np.uint8)), "PNG")


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("suffix", "channel_count"), [(".png", 1), (".png", 3), (".tif", 1), (".tif", 3)]
)
def test_convert_dataset_scales_16_bit_images_by_one_depth(
    bit_depth, suffix, channel_count, tmp_path
):
    samples = [create_samples(x, channel_count) for x in (2**bit_depth - 2, 200)]
    files = [cv2.imencode(suffix, x[..., ::-1].astype(np.uint16))[1].tobytes() for x in samples]
    dataset = convert_dataset(write_images(tmp_path / "raw", *files), tmp_path / "out")
    assert dataset.pixel_format == PixelFormat(bit_depth)
    for stored, original, file in zip(read_pixels(dataset), samples, files, strict=True):
        expected = np.broadcast_to(original // 2 ** (bit_depth - 8), stored.shape)
        np.testing.assert_array_equal(stored, expected)
        np.testing.assert_array_equal(load_upright_rgb(file, "image", dataset.pixel_format), stored)


def test_convert_dataset_ignores_hot_pixel_for_depth(tmp_path):
    samples = create_samples(4000)
    samples[0, 0] = 65535
    dataset = convert_dataset(
        write_images(tmp_path / "raw", encode_16_bit_png(samples)), tmp_path / "out"
    )
    assert dataset.pixel_format.bit_depth == 12
    assert read_pixels(dataset)[0][0, :2, 0].tolist() == [255, 6]


def test_convert_dataset_keeps_dark_image_widened_from_8_bits(tmp_path):
    raw = write_images(tmp_path / "raw", Scene("a", []).encode_image("PNG", "I;16"))
    np.testing.assert_array_equal(
        read_pixels(convert_dataset(raw, tmp_path / "out"))[0], Scene("a", []).render_pixels()
    )


@pytest.mark.parametrize(
    ("inks", "alpha", "background"),
    [
        ([(0, 0)], "white", 255),
        ([(255, 255)], "black", 0),
        ([(0, 0), (255, 255)], "gray", 128),
        ([(200, 0)], "drop", 0),
    ],
)
def test_convert_dataset_keeps_ink_on_transparent_background(inks, alpha, background, tmp_path):
    raw = write_images(tmp_path / "raw", *(encode_ink(*ink) for ink in inks))
    dataset = convert_dataset(raw, tmp_path / "out")
    assert dataset.pixel_format == PixelFormat(alpha=alpha)
    for stored, (color, _) in zip(read_pixels(dataset), inks, strict=True):
        assert (stored == np.where(IS_OBJECT, color, background)).all()


@pytest.mark.parametrize("alpha", [0, np.arange(64)[None, :, None] % 2 * 255])
def test_convert_dataset_drops_alpha_that_covers_content(alpha, tmp_path):
    colors = np.random.default_rng(0).integers(0, 256, (48, 64, 3))
    pixels = np.dstack([colors, np.broadcast_to(alpha, (48, 64, 1))]).astype(np.uint8)
    raw = write_images(tmp_path / "raw", encode_image(Image.fromarray(pixels), "PNG"))
    np.testing.assert_array_equal(read_pixels(convert_dataset(raw, tmp_path / "out"))[0], colors)


def test_prepare_dataset_applies_pixel_format_of_model(tmp_path):
    raw = write_images(tmp_path / "raw", encode_16_bit_png(create_samples(800)))
    conversion = convert_dataset(raw, tmp_path / "out").path
    assert read_pixels(prepare_dataset(raw, tmp_path / "cache"))[0].max() == 200
    for data, bit_depth, expected in [(raw, 12, 50), (conversion, 16, 3), (conversion, 10, 200)]:
        dataset = prepare_dataset(data, tmp_path / "cache", PixelFormat(bit_depth, "white"))
        assert read_pixels(dataset)[0].max() == expected
    assert dataset.path == conversion
    shutil.rmtree(raw)
    with pytest.raises(UserError, match="Pass the original images"):
        prepare_dataset(conversion, tmp_path / "cache", PixelFormat(12))


def test_merge_pixel_formats_ignores_unaffected_datasets(tmp_path):
    images = [encode_16_bit_png(create_samples(x)) for x in (800, 4000)]
    images += [encode_ink(0, 0), Scene("a").encode_image("PNG")]
    datasets = [
        convert_dataset(write_images(tmp_path / f"raw{index}", image), tmp_path / f"out{index}")
        for index, image in enumerate(images)
    ]
    assert merge_pixel_formats(datasets) == PixelFormat(12, "white")
