import pytest

from ctx_tf.utils.errors import UserError
from tests.data.readers.reading import ReadResult
from tests.data.sources import (
    A,
    B,
    C,
    convert_files,
    create_coco,
    create_expected_contents,
    create_flat_voc,
    create_images,
    read_contents,
)

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def test_read_csv_splits_takes_splits_but_not_boxes_from_generated_tables(tmp_path):
    files = {"data/test_labels.csv": HEADER + "c.jpg,64,48,cat,21,21,40,44"}
    files["data/train_labels.csv"] = HEADER + "a.jpg,64,48,cat,9,5,24,20"
    files["data/val_labels.csv"] = HEADER + "b.jpg,64,48,dog,3,3,12,12"
    dataset = convert_files(tmp_path, create_flat_voc([A, B, C], "images/") | files)
    assert read_contents(dataset) == create_expected_contents(train=[A], val=[B], test=[C])


@pytest.mark.parametrize(
    "files",
    [
        {"splits.csv": "image_id,split\na,train\nb,valid\nabsent,spare\n"},
        {"meta.csv": "Images of pets\nSubset;File Name\nTrain;a.jpg\nValidation;b.jpg\n"},
        {"partition.tsv": "images/a.jpg\ttrain\nimages/b.jpg\tval\n"},
        {"train.csv": "a.jpg,a.txt\n", "val.csv": "b.jpg,b.txt\n"},
        {"train.csv": "a\n", "val_ids.csv": "b\n"},
        {
            "train.csv": "image\na.jpg\n",
            "val.csv": "image\nb.jpg\n",
            "test_results.csv": "image\na.jpg",
        },
        {"train.csv": "id\na\n", "val.csv": "id\nb\n", "test.csv": "image,score\na.jpg,0.4"},
    ],
)
def test_read_csv_splits_reads_columns_and_file_names(tmp_path, files):
    result = ReadResult(
        tmp_path, create_images("images", A, B) | {"coco.json": create_coco([A, B])} | files
    )
    assert result.splits == [("a", "train"), ("b", "val")]


def test_read_csv_splits_reports_unknown_split(tmp_path):
    with pytest.raises(UserError, match=r"splits\.csv: line 3: the split 'spare' is not train"):
        ReadResult(
            tmp_path, create_flat_voc([A, B]) | {"splits.csv": "image,split\na,train\nb,spare"}
        )


def test_read_csv_splits_ignores_column_of_mostly_other_values(tmp_path):
    files = create_flat_voc([A, B, C]) | {"meta.csv": "file,stage\na,ripe\nb,test\nc,green"}
    assert ReadResult(tmp_path, files).splits == [("a", None), ("b", None), ("c", None)]


def test_read_csv_splits_reads_holdout_as_test(tmp_path):
    files = create_flat_voc([A, B]) | {"meta.csv": "file,split\na,train\nb,Holdout"}
    assert ReadResult(tmp_path, files).splits == [("a", "train"), ("b", "test")]
