"""The Model Garden reads our records, and we read what TensorFlow writes."""

import io

import numpy as np
import pytest
import tensorflow as tf
from official.vision.dataloaders.tf_example_decoder import TfExampleDecoder
from PIL import Image

from ctx_tf.data.conversion.converter import convert_dataset
from ctx_tf.structures.mask_codec import rle_to_array
from tests.data.sources import (
    Scene,
    convert_files,
    create_coco,
    read_contents,
    read_records,
    write_files,
)
from tests.data.test_file_variations import ENCODINGS


@pytest.mark.parametrize("include_mask", [False, True])
def test_tf_example_decoder_reads_converted_records(include_mask, tmp_path):
    boxes = [("cat", 8, 4, 24, 20), ("dog", 32, 24, 48, 36)]
    scenes = [Scene(f"p{n}", boxes if n != 2 else []) for n in range(len(ENCODINGS))]
    document = create_coco(scenes)
    document["annotations"][0] |= {"segmentation": [[8, 4, 24, 4, 24, 20, 8, 20]], "iscrowd": 1}
    files = {
        f"{s.name}.jpg": s.encode_image(*encoding)
        for s, encoding in zip(scenes, ENCODINGS, strict=True)
    }
    dataset = convert_files(tmp_path, files | {"val.json": document})

    decoder = TfExampleDecoder(include_mask=include_mask)
    stored = tf.data.TFRecordDataset([str(path) for path in dataset.list_files("val")])
    examples = list(stored.map(decoder.decode).as_numpy_iterator())
    assert [int(example["source_id"]) for example in examples] == list(range(len(scenes)))
    for example, scene in zip(examples, scenes, strict=True):
        assert (example["height"], example["width"]) == (48, 64)
        assert np.abs(example["image"].astype(int) - scene.render_pixels()).max() < 60
        corners = example["groundtruth_boxes"][:, [1, 0, 3, 2]] * [64, 48, 64, 48]
        assert corners.round(3).tolist() == [box for _, *box in scene.objects]
    assert examples[0]["groundtruth_classes"].tolist() == [1, 2]
    assert examples[0]["groundtruth_is_crowd"].tolist() == [True, False]
    assert examples[0]["groundtruth_area"].tolist() == [256, 192]
    if include_mask:
        masks = np.zeros((2, 48, 64))
        masks[0, 4:20, 8:24] = 1
        np.testing.assert_array_equal(examples[0]["groundtruth_instance_masks"], masks)
        assert examples[1]["groundtruth_instance_masks"].shape == (0, 48, 64)


def test_convert_dataset_reads_records_written_by_tensorflow(tmp_path):
    scene = Scene("a")
    mask, png = scene.render_pixels()[..., 0] == 255, io.BytesIO()
    Image.fromarray(mask.astype(np.uint8)).save(png, "PNG")
    example = tf.train.Example()
    feature = example.features.feature
    feature["image/encoded"].bytes_list.value.append(scene.encode_image())
    feature["image/filename"].bytes_list.value.append(b"a.jpg")
    feature["image/source_id"].bytes_list.value.append(b"photo-a")
    feature["image/object/class/label"].int64_list.value.append(17)
    feature["image/object/area"].float_list.value.extend([])
    feature["image/object/mask"].bytes_list.value.append(png.getvalue())
    for side, value in {"xmin": 8 / 64, "ymin": 4 / 48, "xmax": 24 / 64, "ymax": 20 / 48}.items():
        feature[f"image/object/bbox/{side}"].float_list.value.append(value)
    label_map = 'item { name: "/m/01" id: 17 display_name: "cat" keypoints { id: 0 } }'
    raw = write_files(tmp_path / "raw", {"label_map.pbtxt": label_map})
    with tf.io.TFRecordWriter(str(raw / "coco_val.record")) as writer:
        writer.write(example.SerializeToString())

    dataset = convert_dataset(raw, tmp_path / "out")
    (record,) = read_records(dataset)
    assert read_contents(dataset) == {"val": {"a": scene.objects}}
    assert (dataset.category_ids, record.image_id, record.source_id) == ((17,), "photo-a", 1)
    assert (rle_to_array(record.masks[0]) == mask).all()
