import itertools

import numpy as np
import pytest

from ctx_tf.structures.mask_codec import rle_to_array
from ctx_tf.utils.errors import UserError
from tests.data.readers.reading import ReadResult, approximate
from tests.data.readers.text_variations import parametrize_encoders
from tests.data.sources import (
    EMPTY,
    A,
    B,
    C,
    convert_files,
    create_expected_contents,
    create_expected_objects,
    create_images,
    read_contents,
)

BOX = 'xtl="10" ytl="20" xbr="50" ybr="30"'
SQUARE = 'points="2,2;10,2;10,10;2,10"'


def create_document(body, meta=""):
    return f"<annotations>\n<version>1.1</version>\n<meta>{meta}</meta>\n{body}\n</annotations>\n"


def create_image(scene, shapes=None, attributes=""):
    shapes = shapes or "\n".join(
        f'<box label="{name}" xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"/>'
        for name, x0, y0, x1, y1 in scene.objects
    )
    return f'<image name="{scene.name}.jpg" width="64" height="48" {attributes}>{shapes}</image>'


def read_shapes(tmp_path, shapes):
    files = {"images/a.jpg": A, "annotations.xml": create_document(create_image(A, shapes))}
    return ReadResult(tmp_path, files)


def create_video(image_names, track_body, meta="<size>3</size>"):
    track = f'<track id="0" label="cat">{track_body}</track>'
    files = {f"images/{name}": A for name in image_names}
    return files | {"annotations.xml": create_document(track, f"<task>{meta}</task>")}


def create_track_boxes(*frames, outside=None):
    return "".join(f'<box frame="{n}" outside="{int(n == outside)}" {BOX}/>' for n in frames)


def test_read_cvat_reads_project_subsets_and_label_order(tmp_path):
    labels = "<label><name>dog</name></label><label><name>blurry</name><type>tag</type></label>"
    labels += "<label><name>cat</name></label><label><name>unused</name></label>"
    images = [create_image(s, attributes='subset="Train"') for s in (A, EMPTY)]
    images.append(create_image(B, attributes='subset="Validation"'))
    files = create_images("images", A, B, EMPTY)
    meta = f"<project><labels>{labels}</labels></project>"
    dataset = convert_files(
        tmp_path, files | {"annotations.xml": create_document("".join(images), meta)}
    )
    assert read_contents(dataset) == create_expected_contents(train=[A, EMPTY], val=[B])
    assert dataset.classes == ("dog", "cat", "unused")


def test_read_cvat_separates_equal_names_by_subset(tmp_path):
    images = create_image(A, attributes='subset="Train"')
    images += create_image(C, attributes='subset="Test"').replace("c.jpg", "a.jpg")
    files = {
        "images/Train/a.jpg": A,
        "images/Test/a.jpg": C,
        "annotations.xml": create_document(images),
    }
    samples = ReadResult(tmp_path, files).labels.samples
    actual = [(s.image.parent.name, s.split, len(s.instances)) for s in samples]
    assert actual == [("Train", "train", 2), ("Test", "test", 1)]


@parametrize_encoders
def test_read_cvat_accepts_text_variations(tmp_path, encode):
    files = {"a.jpg": A, "annotations.xml": encode(create_document(create_image(A)))}
    assert ReadResult(tmp_path, files).objects == create_expected_objects(A)


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        (f'box {BOX} rotation="90.00"', (25, 5, 35, 45)),
        (f'box {BOX} rotation="30"', (10.18, 10.67, 49.82, 39.33)),
        ('polygon points="5.5,6;20,8;9,30"', (5.5, 6, 20, 30)),
        ('ellipse cx="30" cy="24" rx="20" ry="5"', (10, 19, 50, 29)),
        ('ellipse cx="30" cy="24" rx="20" ry="5" rotation="45"', (15.42, 9.42, 44.58, 38.58)),
    ],
)
def test_read_cvat_encloses_shapes(tmp_path, shape, box):
    assert read_shapes(tmp_path, f'<{shape} label="cat"/>').objects["a"] == approximate(
        ("cat", *box)
    )


@pytest.mark.parametrize("size", ['width="4" height="3"', 'width="3" height="2"'])
def test_read_cvat_decodes_mask_along_rows(tmp_path, size):
    patch = np.array([[0, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])
    runs = ", ".join(str(len(list(run))) for _, run in itertools.groupby(patch.flat))
    shape = f'<mask label="cat" rle="{runs}" left="7" top="5" {size}/>'
    [instance] = read_shapes(tmp_path, shape).instances["a"]
    assert (instance.box, instance.crowd) == ((7, 5, 11, 8), False)
    np.testing.assert_array_equal(rle_to_array(instance.rle), np.pad(patch, [(5, 40), (7, 53)]))


def test_read_cvat_merges_outlines_of_a_group_but_not_boxes(tmp_path):
    shapes = f"""<polygon label="cat" group_id="1" {SQUARE}/>
        <polygon label="cat" group_id="1" points="20,2;30,2;30,12"/>
        <polygon label="dog" group_id="1" {SQUARE}/>
        <box label="cat" group_id="2" {BOX}/><box label="cat" group_id="2" {BOX}/>"""
    boxes = [("cat", 10, 20, 50, 30)] * 2
    assert read_shapes(tmp_path, shapes).objects["a"] == [
        ("cat", 2, 2, 30, 12),
        ("dog", 2, 2, 10, 10),
        *boxes,
    ]


def test_read_cvat_omits_lines_and_reads_flags(tmp_path):
    shapes = f"""<polyline label="lane" {SQUARE}/><tag label="night"/>
        <skeleton label="body"><points label="head" points="1,1"/></skeleton>
        <box label="cat" {BOX}><attribute name="difficult">true</attribute>
        <attribute name="is_crowd">false</attribute></box>"""
    result = read_shapes(tmp_path, shapes)
    assert [(i.name, i.difficult, i.crowd) for i in result.instances["a"]] == [("cat", True, False)]
    assert result.omissions == ["shape that is not an object"] * 2


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ('box xtl="1,5" ytl="2" xbr="9" ybr="9"', "'1,5' is not a usable number"),
        ('box xtl="1" ytl="2" xbr="9"', "'ybr' is missing"),
        ('mask rle="1, 4" left="0" top="0" width="9" height="9"', "its rle has 5 pixels"),
    ],
)
def test_read_cvat_reports_invalid_shape(tmp_path, shape, message):
    with pytest.raises(UserError, match=rf"annotations\.xml: a\.jpg, shape 1: {message}"):
        read_shapes(tmp_path, f'<{shape} label="cat"/>')


@pytest.mark.parametrize(
    "stems",
    [
        ["frame_000000", "frame_000001", "frame_000002"],
        ["frame_000001", "frame_000002", "frame_000003"],
        ["clip_9", "clip_10", "clip_11"],
    ],
)
def test_read_cvat_assigns_tracks_to_frames(tmp_path, stems):
    files = create_video([f"{stem}.PNG" for stem in stems], create_track_boxes(0, 1, outside=1))
    objects = ReadResult(tmp_path, files).objects
    assert objects == {stems[0]: [("cat", 10, 20, 50, 30)], stems[1]: [], stems[2]: []}


def test_read_cvat_applies_start_frame_and_step(tmp_path):
    meta = "<size>2</size><start_frame>10</start_frame><frame_filter>step=5</frame_filter>"
    names = [f"frame_{number:06}.png" for number in range(9, 17)]
    objects = ReadResult(tmp_path, create_video(names, create_track_boxes(10, 15), meta)).objects
    assert {stem: len(entries) for stem, entries in objects.items()} == {
        "frame_000010": 1,
        "frame_000015": 1,
    }


def test_read_cvat_assigns_project_tracks_by_subset(tmp_path):
    tracks = f'<track label="cat" subset="Train">{create_track_boxes(0)}</track>'
    tracks += f'<track label="dog" subset="Test">{create_track_boxes(0)}</track>'
    files = {f"images/{subset}/frame_000000.PNG": A for subset in ("Train", "Test")}
    samples = ReadResult(
        tmp_path, files | {"annotations.xml": create_document(tracks)}
    ).labels.samples
    assert {s.split: [i.name for i in s.instances] for s in samples} == {
        "train": ["cat"],
        "test": ["dog"],
    }


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["frame_000001.png", "frame_000003.png"], "Export it again with 'Save images'"),
        (["x.png"], "Export it again with 'Save images'"),
        ([f"frame_00000{n}.png" for n in range(3)], "track 0 has no shape on frame 1"),
    ],
)
def test_read_cvat_rejects_tracks_without_frames_or_interpolation(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        ReadResult(tmp_path, create_video(names, create_track_boxes(0, 2)))
