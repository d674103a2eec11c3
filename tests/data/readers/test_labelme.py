import base64

import numpy as np
import pytest

from ctx_tf.structures.mask_codec import rle_to_array
from tests.data.sources import (
    A,
    convert_files,
    encode_png,
    read_contents,
    read_log_entries,
    read_records,
)


def test_read_labelme_converts_each_shape_type(tmp_path):
    def create_shape(shape_type, points, **fields):
        return {"label": "cat", "shape_type": shape_type, "points": points, **fields}

    patch = base64.b64encode(encode_png(np.array([[1, 0], [1, 1]], np.uint8))).decode()
    shapes = [
        create_shape("polygon", [[0, 0], [4, 0], [4, 4], [0, 4]], group_id=0),
        create_shape(" Circle", [[30, 20], [36, 28]]),
        create_shape("polygon", [[10, 0], [12, 0], [12, 2], [10, 2]], group_id=0),
        create_shape("mask", [[50, 40], [51, 41]], mask=patch),
        create_shape("point", [[5, 5]]),
    ]
    dataset = convert_files(tmp_path, {"a.jpg": A, "a.json": A.to_labelme(shapes=shapes)})
    boxes = [("cat", 0, 0, 12, 4), ("cat", 20, 10, 40, 30), ("cat", 50, 40, 52, 42)]
    assert read_contents(dataset) == {"train": {"a": boxes}}
    areas = [rle_to_array(mask).sum() for mask in read_records(dataset)[0].masks]
    assert areas == [20, pytest.approx(314, abs=8), 3]
    assert read_log_entries(dataset, "omissions") == [("shape that is not an object", "a.json")]
