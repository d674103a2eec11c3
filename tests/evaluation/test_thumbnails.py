import base64
import io

import numpy as np
import pytest
from PIL import Image

from ctx_tf.evaluation.error_analysis import DetectionError, ErrorType
from ctx_tf.evaluation.report.thumbnails import render_error
from tests.evaluation.splits import build_detections, build_record, build_split


@pytest.mark.parametrize("reduction", [1, 2])
@pytest.mark.parametrize(
    ("size", "box"),
    [
        ((600, 800), (560, 740, 600, 800)),
        ((100, 3000), (20, 1000, 80, 1100)),
        ((900, 300), (0, 0, 880, 280)),
        ((32, 32), (8, 8, 24, 24)),
    ],
)
def test_render_error_aligns_overlay_with_object(size, box, reduction):
    image = Image.new("L", size[::-1])
    image.paste(255, (box[1], box[0], box[3], box[2]))
    split = build_split((build_record([box], size=size), build_detections()))

    thumbnail = render_error(
        split, DetectionError(ErrorType.MISSED, 0, None, 0, 1), image.reduce(reduction)
    )

    shown = Image.open(io.BytesIO(base64.b64decode(thumbnail.data_url.split(",")[1]))).convert("L")
    left, top, right, bottom = shown.point(lambda value: 255 * (value > 128)).getbbox()
    expected = thumbnail.overlays[0].box * np.tile(shown.size[::-1], 2)
    assert [top, left, bottom, right] == pytest.approx(expected, abs=2)
