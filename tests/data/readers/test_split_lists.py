import pytest

from ctx_tf.utils.errors import UserError
from tests.data.sources import (
    A,
    B,
    C,
    D,
    Scene,
    convert_files,
    create_expected_contents,
    create_flat_voc,
    create_voc,
    read_contents,
)


def test_apply_split_lists_accepts_spaces_in_names(tmp_path):
    scenes = [Scene("photo"), Scene("photo 1")]
    dataset = convert_files(
        tmp_path, create_flat_voc(scenes) | {"train.txt": "photo", "val.txt": "photo 1"}
    )
    assert read_contents(dataset) == create_expected_contents(train=scenes[:1], val=scenes[1:])


@pytest.mark.parametrize(
    ("lists", "splits"),
    [
        (
            {"train": "ab", "val": "c", "test": "d", "test1": "a", "test2": "c", "test3": "bd"},
            {"train": [A, B], "val": [C], "test": [D]},
        ),
        (
            {"train1": "abc", "val1": "d", "train2": "abd", "val2": "c"},
            {"train": [A, B, C], "val": [D]},
        ),
        (
            {"train_1": "ab", "train_2": "c", "val": "d"},
            {"train": [A, B, C], "val": [D]},
        ),
        (
            {"train": "ab", "train2017": "c", "val2017": "d"},
            {"train": [A, B, C], "val": [D]},
        ),
    ],
    ids=["alternatives", "folds", "shards", "years"],
)
def test_apply_split_lists_with_numbered_lists(lists, splits, tmp_path):
    files = {f"ImageSets/Main/{name}.txt": "\n".join(stems) for name, stems in lists.items()}
    dataset = convert_files(tmp_path, create_voc(".", A, B, C, D) | files)
    assert read_contents(dataset) == create_expected_contents(**splits)


def test_apply_split_lists_rejects_list_that_is_not_unicode(tmp_path):
    files = create_flat_voc([A, B]) | {"train.txt": "a\nGröße\n".encode("cp1252"), "val.txt": "b"}
    with pytest.raises(UserError, match=r"train\.txt: not UTF-8"):
        convert_files(tmp_path, files)
