import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from ctx_tf.data.conversion.readers.shapes import paste_mask_patch
from ctx_tf.structures.mask_codec import array_to_rle


@settings(max_examples=200)
@given(
    pixels=arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=7)),
    corner=st.tuples(st.integers(-3, 5), st.integers(-3, 4)),
)
def test_paste_mask_patch_equals_encoding_of_full_mask(pixels, corner):
    patch = Image.fromarray(pixels.astype(np.uint8))
    full_mask = Image.new("L", (5, 4))
    full_mask.paste(patch, corner)
    assert paste_mask_patch(patch, corner, (5, 4)) == array_to_rle(np.asarray(full_mask))
