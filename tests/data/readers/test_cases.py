"""The small datasets in ../shared/cases, each with its expected conversion."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ctx_tf.data.conversion.converter import convert_dataset
from ctx_tf.data.records import read_split
from ctx_tf.utils.errors import UserError
from tests.data.sources import get_objects

CASES_DIRECTORY = Path(__file__).resolve().parents[4] / "shared" / "cases"
CASES = sorted(path.parent.name for path in CASES_DIRECTORY.glob("*/expected.json"))


@pytest.mark.skipif(not CASES, reason="../shared/cases is absent")
@pytest.mark.parametrize("case", CASES)
def test_convert_dataset_matches_expected_json(case, tmp_path):
    directory = CASES_DIRECTORY / case
    specification = json.loads((directory / "expected.json").read_bytes())
    if "error_mentions" in specification:
        with pytest.raises(UserError) as error:
            convert_dataset(directory, tmp_path / "out")
        assert specification["error_mentions"] in str(error.value).replace(case, "")
        return
    dataset = convert_dataset(directory, tmp_path / "out")
    entries = [(split, record) for split in dataset.splits for record in read_split(dataset, split)]
    assert sorted(record.file_name for _, record in entries) == sorted(specification["objects"])
    for split, record in entries:
        assert split == specification.get("splits", {}).get(record.file_name, split)
        actual_objects = sorted(get_objects(dataset, record))
        expected_objects = sorted(map(tuple, specification["objects"][record.file_name]))
        assert actual_objects == [pytest.approx(entry, abs=1) for entry in expected_objects]
        if "is_crowd" in specification:
            assert set(record.crowd.tolist()) == {bool(specification["is_crowd"])}
        pixels = np.asarray(Image.open(io.BytesIO(record.encoded)).convert("RGB"))
        assert np.ptp(pixels) >= specification.get("min_contrast", 0)
