import io
import zlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from ctx_tf.structures.mask_codec import (
    array_to_rle,
    png_to_rle,
    polygons_to_rle,
    rle_to_array,
    rle_to_png,
    sample_rle,
)


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 0.02, 0.5, 1]), st.booleans())
def test_mask_codec_round_trips(seed, density, fills_image):
    """pycocotools is the oracle for the runs, and Pillow for the PNG."""
    random = np.random.default_rng(seed)
    patch = random.random(random.integers(1, 40, 2)) < density
    mask = patch if fills_image else np.pad(patch, random.choice([0, 1, 9, 299], (2, 2)))
    rle = array_to_rle(mask)
    assert rle == (coco_mask.encode(np.asfortranarray(mask, np.uint8)) if mask.any() else None)
    png = rle_to_png(rle, *mask.shape)
    zlib.decompress(png[png.index(b"IDAT") + 4 : -16])  # Verifies the Adler-32 checksum.
    Image.open(io.BytesIO(png)).verify()
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)).convert("L"), mask)
    assert png_to_rle(png) == rle
    assert (rle_to_array(rle) == mask).all() if mask.any() else rle is None


@given(st.integers(0, 2**32 - 1), st.integers(1, 3))
def test_polygons_to_rle_matches_pycocotools(seed, polygon_count):
    polygons = np.random.default_rng(seed).uniform(-20, 80, (polygon_count, 5, 2))
    rles = coco_mask.frPyObjects(polygons.reshape(polygon_count, -1).tolist(), 50, 60)
    assert polygons_to_rle(list(polygons), 50, 60) == coco_mask.merge(rles)


def test_sample_rle_reads_cell_centers():
    mask = np.random.default_rng(0).random((40, 50)) < 0.5
    sampled = sample_rle(array_to_rle(mask), np.array([4.0, 10, 12, 34]), 8)
    np.testing.assert_array_equal(sampled, mask[4:12, 11:34:3])
