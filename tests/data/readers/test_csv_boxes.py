import pytest

from ctx_tf.data.conversion.readers import csv_table
from ctx_tf.utils.errors import UserError
from tests.data.readers.reading import ReadResult
from tests.data.readers.text_variations import parametrize_encoders
from tests.data.sources import (
    EMPTY,
    A,
    B,
    C,
    convert_files,
    create_expected_contents,
    create_expected_objects,
    create_flat_voc,
    create_images,
    read_contents,
)

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
TABLE = HEADER + "a.jpg,cat,8.5,4,24,20\nb.jpg,dog,2,2,12,12\na.jpg,dog,30,10,60,40\n"
OBJECTS = {"a": [("cat", 8.5, 4, 24, 20), A.objects[1]], "b": B.objects}


def format_rows(template, *scenes):
    """Upper-case fields are fractions of the image size."""
    rows = []
    for scene in scenes:
        for name, x0, y0, x1, y1 in scene.objects:
            xs = {"x0": x0, "x1": x1, "w": x1 - x0, "cx": (x0 + x1) / 2}
            ys = {"y0": y0, "y1": y1, "h": y1 - y0, "cy": (y0 + y1) / 2}
            fractions = {k.upper(): v / 64 for k, v in xs.items()}
            fractions |= {k.upper(): v / 48 for k, v in ys.items()}
            rows.append(template.format(stem=scene.name, name=name, **xs, **ys, **fractions))
    return "".join(f"{row}\n" for row in rows)


def read_csv(tmp_path, content, other_files=None):
    files = create_images("images", A, B, C, EMPTY) | {"labels.csv": content}
    return ReadResult(tmp_path, files | (other_files or {}))


def test_read_csv_boxes_reads_roboflow_splits(tmp_path):
    files = create_images("train", A, C) | create_images("valid", B)
    for directory, scenes in [("train", (A, C)), ("valid", (B,))]:
        rows = format_rows("{stem}.jpg,64,48,{name},{x0},{y0},{x1},{y1}", *scenes)
        files[f"{directory}/_annotations.csv"] = (
            f"filename,width,height,class,xmin,ymin,xmax,ymax\n\n{rows}"
        )
    assert read_contents(convert_files(tmp_path, files)) == create_expected_contents(
        train=[A, C], val=[B]
    )


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("", "data/{stem}.jpg,{x0},{y0},{x1},{y1},{name}"),
        ("", "{stem}.jpg,{x0},{y0},{x1},{y1},{name},64,48"),
        ("", "{stem}.jpg,64,48,{name},{x0},{y0},{x1},{y1}"),
        ("", "{name},{x0},{y0},{w},{h},{stem}.jpg,64,48"),
        ("", "bucket/{stem}.jpg,{name},{X0},{Y0},{X1},{Y0},{X1},{Y1},{X0},{Y1}"),
        (
            "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax",
            "{stem},xclick,{name},1,{X0},{X1},{Y0},{Y1}",
        ),
        ("image_id,x,y,w,h,width,height,label", "{stem},{x0},{y0},{w},{h},64,48,{name}"),
        ("image,x,y,width,height,category", "{stem}.jpg,{x0},{y0},{w},{h},{name}"),
        ("image_id,width,height,bbox,class", '{stem},64,48,"[{x0}, {y0}, {w}, {h}]",{name}'),
        ("image_id,bbox_xyxy,class", "{stem},{x0} {y0} {x1} {y1},{name}"),
        ("file,class_id,class_name,x_center,y_center,w,h", "{stem}.jpg,7,{name},{CX},{CY},{W},{H}"),
        (
            "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name",
            "{name},{x0},{y0},{w},{h},{stem}.jpg",
        ),
        (
            "Filename,Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,Name",
            "{stem}.jpg,64,48,{x0},{y0},{x1},{y1},{name}",
        ),
        (",Bild,x0,y0,x1,y1,species", "0,C:\\data\\{stem}.jpg,{x0},{y0},{x1},{y1},{name}"),
        (
            "image,x1,y1,x2,y2,x3,y3,x4,y4,label",
            "{stem}.jpg,{cx},{y0},{x1},{cy},{cx},{y1},{x0},{cy},{name}",
        ),
    ],
)
def test_read_csv_boxes_reads_layouts(tmp_path, header, template):
    result = read_csv(tmp_path, f"{header}\n{format_rows(template, A, B, C)}")
    assert result.objects == create_expected_objects(A, B, C)


@parametrize_encoders
def test_read_csv_boxes_accepts_text_variations(tmp_path, encode):
    assert read_csv(tmp_path, encode(TABLE)).objects == OBJECTS


@pytest.mark.parametrize(
    "text",
    [
        *(TABLE.replace(",", delimiter) for delimiter in (";", "\t", "|", ", ", " ")),
        TABLE.replace(",", ";").replace("8.5", "8,5"),
        TABLE.replace("8.5", '"8,5"'),
        TABLE.replace(HEADER, HEADER.upper()),
        TABLE.replace(HEADER, "File Name,Class,X min (px),Y min (px),X max (px),Y max (px)\n"),
        "sep=,\nSurvey of pets,,,,,\n,,,,,\n" + TABLE + ",,,,,\n# end\n",
        TABLE.replace("\n", ",\n"),
        TABLE.replace(HEADER, HEADER + ",,px,px,px,px\n"),
        TABLE.replace("b.jpg", "\ufeff" + HEADER + "b.jpg"),
        TABLE.replace("a.jpg,dog", "./A.JPG,dog"),
    ],
)
def test_read_csv_boxes_accepts_spreadsheet_variations(tmp_path, text):
    assert read_csv(tmp_path, text).objects == OBJECTS


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "empty.jpg,,,,,\nb.jpg,dog,2,2,12,12",
        HEADER + "empty.jpg,No finding,NaN,NaN,NaN,NaN\nb.jpg,dog,2,2,12,12",
        HEADER + "empty.jpg,background,0,0,0,0\nb.jpg,dog,2,2,12,12",
        "Survey\nempty.jpg,,,,,\nb.jpg,2,2,12,12,dog",
    ],
)
def test_read_csv_boxes_reads_row_without_box_as_negative(tmp_path, text):
    assert read_csv(tmp_path, text).objects == create_expected_objects(EMPTY, B)


def test_read_csv_boxes_reads_automl_splits(tmp_path):
    template = "bucket/{stem}.jpg,{name},{X0},{Y0},,,{X1},{Y1},,"
    text = format_rows(f"TRAINING,{template}", A) + format_rows(f"VALIDATION,{template}", B)
    text += format_rows(template, C) + "TEST,bucket/empty.jpg,,,,,,,,,"
    dataset = convert_files(
        tmp_path, create_images("images", A, B, C, EMPTY) | {"import.csv": text}
    )
    assert read_contents(dataset) == create_expected_contents(train=[A, C], val=[B], test=[EMPTY])


def test_read_csv_boxes_names_open_images_classes_and_crowds(tmp_path):
    text = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n"
    text += "a,/m/01yrx,0.1,0.5,0.1,0.5,1\na,/m/0bt9lr,0.1,0.5,0.1,0.5,-1\nabsent,/m/0k4j,0,1,0,1,0"
    descriptions = {"class-descriptions-boxable.csv": "/m/01yrx,Cat\n/m/0bt9lr,Dog\n"}
    result = read_csv(tmp_path, text, descriptions)
    assert [(i.name, i.crowd) for i in result.instances["a"]] == [("Cat", True), ("Dog", False)]
    assert "image not found" in result.omissions


def test_read_csv_boxes_uses_default_class_without_class_column(tmp_path):
    result = read_csv(tmp_path, 'image_id,bbox,source\na,"[30, 4, 9, 9]",x\nb,"[2, 2, 9, 9]",y')
    assert result.objects == {"a": [("object", 30, 4, 39, 13)], "b": [("object", 2, 2, 11, 11)]}


def test_resolve_box_mode_detects_corners_in_list(tmp_path):
    text = "image,bbox,class\n" + format_rows('{stem}.jpg,"[{x0}, {y0}, {x1}, {y1}]",{name}', A, B)
    assert read_csv(tmp_path, text).objects == create_expected_objects(A, B)


def test_read_csv_boxes_skips_detections(tmp_path):
    detections = HEADER.replace("\n", ",score\n") + "".join(
        f"{s}.jpg,cat,1,1,9,9,0.7\n" for s in "abc"
    )
    assert read_csv(tmp_path, TABLE, {"output.csv": detections}).objects == OBJECTS


def test_read_csv_boxes_prefers_split_files_to_their_union(tmp_path):
    files = {"train_labels.csv": TABLE.replace("b.jpg,dog,2,2,12,12\n", "")}
    files["test_labels.csv"] = HEADER + "b.jpg,dog,2,2,12,12"
    assert read_csv(tmp_path, TABLE, files).splits == [("a", "train"), ("b", "test")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("8.5", "8,5"), "line 2: 7 cells, but the table has 6 columns"),
        (TABLE.replace("8.5", "8 px"), "line 2: '8 px' is not a number"),
        (TABLE.replace("8.5", ""), "line 2: xmin is empty"),
        (TABLE.replace("b.jpg", ""), "line 3: filename is empty"),
        (TABLE.replace("b.jpg,dog", "b.jpg,"), "line 3: a class has no name"),
        (TABLE.replace("b.jpg,dog", 'b.jpg,"dog'), "line 3: not valid CSV"),
        (TABLE.replace("8.5", '"1,234"'), "line 2: '1,234' could be 1234 or a decimal"),
        (TABLE.replace(",", ";").replace("8.5", "1.234"), "line 2: '1.234' could be 1234"),
        (TABLE.replace("cat", "Kätzchen").encode("cp1252"), "not UTF-8 text"),
        (TABLE.replace("class", "Tier"), "the class could be in 'Tier'"),
        (TABLE + "c.jpg,cat,,,,", "line 5: it has the class 'cat' but no box"),
        (TABLE.replace(HEADER, "a,b,c,d,e,f\n"), "line 2: the box columns are unknown"),
        ("a.jpg,3,8,4,24,20", "line 1: the box columns are unknown, as it has no header"),
        ("a.jpg,#REF!,4,24,20,cat\nb.jpg,2,2,12,12,dog", "line 1: '#REF!' is not a number"),
        ("a.jpg,30,10,20,20,cat", "line 1: .* is not xmin, ymin, xmax, ymax. Add a header"),
        ('image,bbox\na.jpg,"[2, 2, 12, 12]"', "line 2: .* Rename the column 'bbox' to bbox_xyxy"),
        ("image,x,y,w,h\na.jpg,0.5,0.5,0.2,0.2", "line 2: .* top left corner or the center"),
        ("image,x,y,w,h\na.jpg,50,24,20,9\nb.jpg,9,40,9,14", "top left corner or the center"),
        ("image,cx,cy,w,h,angle\na.jpg,30,24,20,9,0.7", "line 2: the unit and pivot of the angle"),
        (
            "image,x1,y1,x2,y2,split\na.jpg,1,1,9,9,train\nb.jpg,1,1,9,9,spare",
            "line 3: the split 'spare'",
        ),
    ],
)
def test_read_csv_boxes_reports_invalid_or_ambiguous_table(tmp_path, text, message):
    with pytest.raises(UserError, match=rf"labels\.csv: .*{message}"):
        read_csv(tmp_path, text)


def test_csv_readers_read_only_the_head_of_unrelated_files(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_table, "read_text", lambda path: pytest.fail(f"{path} was read whole"))
    files = {
        "train.csv": "epoch,loss\n" + "1,0.5\n" * 10_000,
        "exposure.csv": "file,iso,f,time,gain\na.jpg,100,2.8,0.01,1\n",
        "binary.csv": bytes(range(256)) * 9,
        "blank.csv": "",
    }
    result = ReadResult(tmp_path, create_flat_voc([A, B]) | files)
    assert (result.format_name, result.omissions) == ("Pascal VOC", [])


def test_read_csv_boxes_does_not_take_leading_split_column_for_class(tmp_path):
    table = "split,file,xmin,ymin,xmax,ymax\ntrain,a.jpg,1,2,9,8\nval,b.jpg,1,2,9,8"
    result = ReadResult(tmp_path, {"a.jpg": b"", "b.jpg": b"", "boxes.csv": table})
    assert result.splits == [("a", "train"), ("b", "val")]
