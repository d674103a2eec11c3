import collections

import numpy as np
import pytest
import tensorflow as tf

import ctx_tf
from ctx_tf.data.records import read_split
from ctx_tf.data.scenes import write_scenes
from ctx_tf.dataloaders import evaluation_reader, input_reader
from ctx_tf.structures.class_mapping import build_label_map, merge_classes
from tests import tiny


@pytest.mark.parametrize("worker_count", [1, 2, 5])
def test_read_worker_records_gives_disjoint_and_equal_shares(scenes, worker_count):
    contexts = [tf.distribute.InputContext(worker_count, i) for i in range(worker_count)]
    shares = [
        [record for record, _ in share.as_numpy_iterator()]
        for share in (
            input_reader.read_worker_records([scenes], ["train", "val"], context, 0)
            for context in contexts
        )
    ]
    records = [record for share in shares for record in share]
    assert len(records) == len(set(records)) == 11 + 13
    assert max(map(len, shares)) - min(map(len, shares)) <= 2


def test_read_worker_records_rejects_more_workers_than_images(scenes):
    with pytest.raises(ctx_tf.UserError, match="fewer images than the 12 workers"):
        input_reader.read_worker_records([scenes], ["train"], tf.distribute.InputContext(12, 11), 0)


def test_build_evaluation_batches_gives_workers_equal_steps_and_covers_every_image(scenes):
    task = tiny.build_config(scenes, settings={"task.validation_data.global_batch_size": 12}).task
    contexts = [tf.distribute.InputContext(2, index, 4) for index in range(2)]
    first, second = (
        list(evaluation_reader.build_evaluation_batches(task, context).as_numpy_iterator())
        for context in contexts
    )
    assert len(first) == len(second) and len(first) % 2 == 0
    sizes = {
        int(index): np.round(size * scale).tolist()
        for batch in first + second
        for index, size, scale in zip(
            batch["image_index"], batch["size"], batch["scale"], strict=True
        )
    }
    assert sizes == {i: [x.height, x.width] for i, x in enumerate(read_split(scenes, "val"))}
    for batch in first:
        assert (batch["image"].shape[1:3] - batch["size"] < 32).all()


def test_build_training_batches_uses_each_image_once_an_epoch_on_few_shapes(scenes):
    task = tiny.build_config(scenes, settings={"task.train_data.pad_to_input_size": True}).task
    batches = input_reader.build_training_batches(task, tf.distribute.InputContext())
    batches = list(batches.take(11).as_numpy_iterator())
    epochs = np.concatenate([batch["source_id"] for batch in batches]).reshape(4, 11)
    expected = sorted(record.source_id for record in read_split(scenes, "train"))
    assert np.sort(epochs).tolist() == [expected] * 4
    assert len({tuple(epoch) for epoch in epochs}) == 4
    shapes = {batch["image"].shape[1:3] for batch in batches}
    assert {(128, 192)} <= shapes <= {(128, 192), (192, 128), (192, 192)}


def test_build_training_batches_matches_the_classes_of_several_datasets_by_name(scenes, tmp_path):
    write_scenes(tmp_path / "raw", {"train": 9, "val": 1}, seed=1)
    for file in (tmp_path / "raw" / "annotations").iterdir():
        text = file.read_text().replace('"disc"', '"ring"').replace('"star"', '"DISC"')
        file.write_text(text)
    other = ctx_tf.convert(tmp_path / "raw", tmp_path / "records")
    options = tiny.build_options(settings={"task.train_data.global_batch_size": 1})
    task = ctx_tf.experiment_config([scenes.path, other.path], **options).task
    assert task.classes == [*scenes.classes, "ring"]
    epoch = input_reader.build_training_batches(task, tf.distribute.InputContext()).take(11 + 9)
    labels = np.concatenate([batch["labels"][0] for batch in epoch.as_numpy_iterator()])
    assert collections.Counter(task.classes[label - 1] for label in labels if label) == (
        collections.Counter(
            dataset.classes[label - 1].lower()
            for dataset in (scenes, other)
            for record in read_split(dataset, "train")
            for label in record.labels
        )
    )


def test_build_label_map_uses_letter_case_only_to_tell_classes_apart():
    assert build_label_map(["Cat", "dog", "bird"], ["dog", "cat"]) == [0, 2, 1, 0]
    assert build_label_map(["a", "A"], ["a"]) == [0, 1, 0]
    assert merge_classes([["a", "A"], ["B", "a"], ["b"]]) == ["a", "A", "B"]
