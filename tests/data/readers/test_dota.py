import pytest

from ctx_tf.utils.errors import UserError
from tests.data.readers.reading import ReadResult
from tests.data.readers.text_variations import parametrize_encoders
from tests.data.sources import EMPTY, A, B, convert_files, create_images, read_contents

HEADER = "imagesource:GoogleEarth\ngsd:0.146\n"
ROWS = "20 4 40.5 14 30 34 10 24 small-vehicle 0\n2 2 12 2 12 9 2 9 ship 1\n"
OBJECTS = [("small-vehicle", 10, 4, 40.5, 34), ("ship", 2, 2, 12, 9)]


def read_dota(tmp_path, content, directory="labels"):
    return ReadResult(tmp_path, {"images/a.jpg": A, f"{directory}/a.txt": content})


def test_read_dota_encloses_quadrilaterals_and_keeps_empty_files(tmp_path):
    files = create_images("train/images", A, EMPTY) | create_images("val/images", B)
    files |= {"train/labelTxt/a.txt": HEADER + ROWS, "train/labelTxt/empty.txt": HEADER}
    files["val/labelTxt/b.txt"] = ROWS
    splits = {"train": {"a": OBJECTS, "empty": []}, "val": {"b": OBJECTS}}
    assert read_contents(convert_files(tmp_path, files)) == splits


def test_read_dota_reads_difficulty(tmp_path):
    rows = [f"2 2 12 2 12 9 2 9 storage tank {flag}" for flag in ("0", "1", "2", "")]
    instances = read_dota(tmp_path, "\n".join(rows)).instances["a"]
    assert [instance.difficult for instance in instances] == [False, True, True, False]
    assert {instance.name for instance in instances} == {"storage tank"}


@parametrize_encoders
def test_read_dota_accepts_text_variations(tmp_path, encode):
    assert read_dota(tmp_path, encode(HEADER + ROWS)).objects == {"a": OBJECTS}


@pytest.mark.parametrize(
    "text",
    [
        *(ROWS.replace(" ", separator) for separator in ("\t", ",", ", ", ";", "   ")),
        ROWS.replace(".", ","),
        HEADER.upper() + ROWS,
        "# exported labels\n" + ROWS,
    ],
)
def test_read_dota_accepts_separators_and_decimal_commas(tmp_path, text):
    assert read_dota(tmp_path, text).objects == {"a": OBJECTS}


def test_read_dota_reads_class_numbers_in_labeltxt(tmp_path):
    result = read_dota(tmp_path, "2 2 12 2 12 9 2 9 3 0", "labelTxt")
    assert result.objects == {"a": [("3", 2, 2, 12, 9)]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Harbor survey\n" + ROWS, "line 1: 'Harbor survey' is not a DOTA row"),
        (ROWS + "2 2 12 2 12 9 2 ship 0", "line 3: 'ship' is not a usable number"),
    ],
)
def test_read_dota_reports_invalid_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_dota(tmp_path, text)


def test_read_dota_skips_detections(tmp_path):
    files = create_images("images", A, B) | {"labelTxt/a.txt": ROWS}
    files |= {f"output/{stem}.txt": "2 2 12 2 12 9 2 9 ship 0.83" for stem in "ab"}
    assert ReadResult(tmp_path, files).objects == {"a": OBJECTS}


def test_read_dota_ignores_yolo_polygons_and_transcriptions(tmp_path):
    files = {"images/a.jpg": A, "labels/a.txt": A.to_yolo(polygons=True), "classes.txt": "cat\ndog"}
    files["ocr/a.txt"] = "2,2,12,2,12,9,2,9,TOTAL"
    result = ReadResult(tmp_path, files)
    assert result.format_name == "YOLO"
    assert not any("DOTA" in cause for cause in result.omissions)


def test_read_dota_skips_title_row(tmp_path):
    text = "x1 y1 x2 y2 x3 y3 x4 y4 category difficult\n8 4 24 4 24 20 8 20 cat 0"
    result = ReadResult(tmp_path, {"a.jpg": b"", "a.txt": text})
    assert result.objects == {"a": [("cat", 8, 4, 24, 20)]}
