import io

import numpy as np
from PIL import Image

from ctx_tf.data.conversion.converter import convert_dataset
from ctx_tf.data.scenes import write_scenes
from ctx_tf.structures.mask_codec import rle_to_array
from tests.data.sources import read_log_entries, read_records


def convert_scenes(directory, seed):
    write_scenes(directory / "raw", {"train": 12, "val": 4}, seed)
    return convert_dataset(directory / "raw", directory / "out")


def test_write_scenes_is_seeded(tmp_path):
    first, again, other = (
        convert_scenes(tmp_path / str(n), seed) for n, seed in enumerate([0, 0, 1])
    )
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_write_scenes_masks_cover_colored_pixels(tmp_path):
    dataset = convert_scenes(tmp_path, 0)
    assert [split.pictures for split in dataset.splits.values()] == [12, 4]
    assert read_log_entries(dataset, "repairs") == read_log_entries(dataset, "omissions") == []
    for record in read_records(dataset):
        colored = np.ptp(np.asarray(Image.open(io.BytesIO(record.encoded))), axis=2) > 100
        covered = np.any([rle_to_array(mask) for mask in record.masks], axis=0)
        assert (colored & covered).sum() > 0.75 * (colored | covered).sum()
