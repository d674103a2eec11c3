import numpy as np
import pytest
from pycocotools.coco import COCO

from ctx_tf.data.conversion.converter import convert_dataset
from ctx_tf.data.records import read_split
from tests.data.sources import read_log_entries


@pytest.mark.parametrize(
    ("name", "classes", "images", "objects", "omitted"),
    [
        ("bccd", 3, [205, 87, 72], 4888, 0),
        ("voc07", 20, [2501, 1506], 12605, 0),
        ("aquarium", 7, [448, 127, 63], 4817, 2),
        ("labelme", None, [11, 1], 31, 0),
    ],
)
def test_convert_dataset_matches_published_counts(
    name, classes, images, objects, omitted, shared_data, tmp_path
):
    dataset = convert_dataset(shared_data / name, tmp_path / "out")
    assert [split.pictures for split in dataset.splits.values()] == images
    assert sum(split.objects for split in dataset.splits.values()) == objects - omitted
    assert len(read_log_entries(dataset, "omissions")) == omitted
    assert classes in (None, len(dataset.classes))


def test_convert_dataset_matches_pycocotools(shared_data, tmp_path):
    dataset = convert_dataset(shared_data / "coco-mini", tmp_path / "out")
    assert [(s.pictures, s.objects) for s in dataset.splits.values()] == [(337, 2838), (206, 1786)]
    ground_truth = COCO(shared_data / "coco-mini/annotations/instances_val2017.json")
    assert list(dataset.category_ids) == sorted(ground_truth.cats)
    for record in read_split(dataset, "val"):
        annotations = ground_truth.imgToAnns[record.image_id]
        boxes = np.reshape([a["bbox"] for a in annotations], (-1, 4))
        boxes[:, 2:] += boxes[:, :2]
        np.testing.assert_allclose(record.boxes[:, [1, 0, 3, 2]], boxes, atol=0.011)
        np.testing.assert_allclose(record.areas, [a["area"] for a in annotations], rtol=1e-6)
        assert record.crowd.tolist() == [a["iscrowd"] for a in annotations]
        assert [dataset.category_ids[i - 1] for i in record.labels] == [
            a["category_id"] for a in annotations
        ]
        assert record.masks == [ground_truth.annToRLE(a) for a in annotations]
        assert record.encoded == (shared_data / "coco-mini/val2017" / record.file_name).read_bytes()


def test_convert_dataset_keeps_real_video_sequences_in_one_split(shared_data, tmp_path):
    (tmp_path / "raw").mkdir()
    for path in (shared_data / "aerial").rglob("*.*"):
        (tmp_path / "raw" / path.name).symlink_to(path)
    dataset = convert_dataset(tmp_path / "raw", tmp_path / "out")
    train, val = ([x.file_name for x in read_split(dataset, split)] for split in ("train", "val"))
    assert 15 <= len(val) <= 36
    for prefix in ("DJI-00760", "DJI_0005", "DJI_0013", "DJI_0762", "MOS1", "Munich"):
        assert sum(any(name.startswith(prefix) for name in names) for names in (train, val)) == 1
