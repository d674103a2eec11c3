import dataclasses
import shutil

import numpy as np
import pytest
from PIL import Image

from ctx_tf.data import sampling
from ctx_tf.data.dataset import Dataset, divide_among_shards
from ctx_tf.data.records import read_split
from ctx_tf.data.statistics import DatasetStatistics
from ctx_tf.utils.errors import UserError
from tests.data.glyphs import build_record


def test_sample_records_reads_small_splits_whole_with_the_models_labels(scenes):
    classes = scenes.classes[::-1]
    sample = sampling.sample_records([scenes], ["train", "val"], classes)
    actual = {x.file_name: [classes[label - 1] for label in x.labels] for x in sample}
    assert actual == {
        x.file_name: [scenes.classes[label - 1] for label in x.labels]
        for x in read_split(scenes, "all")
    }


@pytest.mark.parametrize(
    ("limits", "count"), [({"_MAX_RECORDS": 5}, 5), ({"_MAX_BYTES": 1, "_MIN_RECORDS": 3}, 3)]
)
def test_sample_records_is_bounded_and_repeatable(scenes, monkeypatch, limits, count):
    for name, value in limits.items():
        monkeypatch.setattr(sampling, name, value)
    first, second = (
        [x.file_name for x in sampling.sample_records([scenes], ["all"], scenes.classes)]
        for _ in range(2)
    )
    assert first == second and len(set(first)) == count


@pytest.mark.parametrize("length", [0, 5, -9])
def test_sample_records_names_truncated_shard(scenes, tmp_path, length):
    dataset = Dataset.load(shutil.copytree(scenes.path, tmp_path / "records"))
    (shard,) = dataset.list_files("train")
    shard.write_bytes(shard.read_bytes()[:length])
    with pytest.raises(UserError, match=f"{shard.name} is corrupt"):
        list(sampling.sample_records([dataset], ["train"], dataset.classes))


def test_statistics_skip_crowds_and_count_objects_by_window():
    image = Image.new("RGB", (400, 100))
    boxes = [[0, left, 10, left + 20] for left in (70, 90, 110, 300)]
    crowded = dataclasses.replace(build_record(image, boxes, [1] * 4), crowd=np.arange(4) == 3)
    records = [build_record(image, [], []), crowded, build_record(image, boxes[2:], [1, 2])]
    statistics = DatasetStatistics.from_records(records)
    sizes = statistics.compute_object_sizes(np.array([9, 1, 2]))
    assert sizes.tolist() == [[10, 20]] * 3 + [[20, 40]] * 2
    counts = [statistics.count_max_objects(np.full((3, 2), side)) for side in (10, 100, 400)]
    assert counts == [1, 3, 3]


@pytest.mark.parametrize(("record_count", "shard_count"), [(7, 1), (7, 7), (35, 16), (32, 16)])
def test_divide_among_shards_matches_stored_datasets(record_count, shard_count):
    expected = list(map(len, np.array_split(range(record_count), shard_count)))
    assert divide_among_shards(record_count, shard_count) == expected
