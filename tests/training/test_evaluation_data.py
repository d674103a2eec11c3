import ctx_tf
from ctx_tf.data.scenes import write_scenes
from ctx_tf.training.evaluation_data import select_default_split
from ctx_tf.training.training_images import TrainingImages


def test_select_default_split_uses_automatic_val_only_if_trained_on_rest(tmp_path):
    write_scenes(tmp_path / "raw", {"train": 10, "test": 3})
    dataset = ctx_tf.convert(tmp_path / "raw", tmp_path / "records")
    images = TrainingImages()
    holdout = select_default_split(dataset.path, dataset, "val", images)
    assert (holdout.split, len(holdout.image_indices)) == ("test", 3)
    images.add_splits([dataset], ["train"])
    assert select_default_split(dataset.path, dataset, "val", images).split == "val"
