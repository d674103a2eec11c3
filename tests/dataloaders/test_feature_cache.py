import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.dataloaders import input_reader
from ctx_tf.dataloaders.feature_cache import ArrayStore
from ctx_tf.modeling.backbones.dinov2 import DINOv2
from ctx_tf.modeling.backbones.resnet import ResNet
from tests import tiny

VIEWS = {
    "task.model.frozen_stages": 3,
    "task.train_data.view_count": 2,
    "task.train_data.global_batch_size": 1,
    "task.train_data.parser.aug_color_jitter": 0.3,
}


@given(st.lists(st.integers(0, 300), max_size=8), st.integers(0, 2000))
def test_array_store_returns_what_fits_and_leaves_no_file(tmp_path_factory, lengths, capacity):
    directory = tmp_path_factory.mktemp("store")
    store = ArrayStore(capacity, str(directory))
    arrays = [np.arange(length, dtype=np.float16) + key for key, length in enumerate(lengths)]
    for key, values in enumerate(arrays):
        store.write_arrays(key, {"values": values})
    stored_keys = [key for key in range(len(arrays)) if key in store]
    for key in stored_keys:
        np.testing.assert_array_equal(store.read_arrays(key)["values"], arrays[key])
    assert sum(arrays[key].nbytes for key in stored_keys) <= store.byte_count <= capacity
    if sum(x.nbytes + 100 for x in arrays) <= capacity:
        assert len(stored_keys) == len(arrays)
    assert not list(directory.iterdir())


@pytest.mark.parametrize(
    "build", [lambda: ResNet(10, 4, frozen_stages=3), lambda: DINOv2(width=2, frozen_stages=2)]
)
def test_complete_maps_continues_compute_frozen_maps_to_the_result_of_call(build):
    backbone, sizes = build(), tf.constant([[40.0, 64.0]])
    images = tf.random.stateless_normal([1, 64, 64, 3], [0, 1])
    expected = backbone(images, sizes)
    for min_level in (2, 4):
        with tf.GradientTape() as tape:
            frozen_maps = backbone.compute_frozen_maps(images, sizes, min_level)
        assert all(x is None for x in tape.gradient(frozen_maps, backbone.trainable_variables))
        actual = backbone.complete_maps(frozen_maps, sizes)
        for level in map(str, range(min_level, 6)):
            np.testing.assert_array_equal(actual[level], expected[level])


def test_build_training_batches_gives_the_same_features_with_and_without_the_cache(
    scenes, tmp_path, monkeypatch
):
    config = tiny.build_config(scenes, context="none", settings=VIEWS)
    _, model = tiny.build_task_and_model(config)
    misses = []
    write_arrays = ArrayStore.write_arrays
    monkeypatch.setattr(
        ArrayStore, "write_arrays", lambda *args: (misses.append(args[1]), write_arrays(*args))
    )

    def read_batches(model, **settings):
        task = config.task.replace(train_data=settings)
        context = tf.distribute.InputContext()
        build = tf.autograph.experimental.do_not_convert(input_reader.build_training_batches)
        batches = build(task, context, 0, model, str(tmp_path))
        return list(batches.take(66).as_numpy_iterator())

    cached = read_batches(model)
    assert len(set(misses)) <= 11 * 2 and len(misses) < 33
    np.testing.assert_equal(read_batches(model, feature_cache_gib=0.0), cached)
    assert len(misses) > 66
    assert len({batch["seed"].tobytes() for batch in cached}) == 66

    # Without a model, the same views arrive as images.
    images = read_batches(None)
    assert len({batch["image"].tobytes() for batch in images}) == len(set(misses)) > 11
    expected, actual = (
        model.compute_losses(tf.nest.map_structure(tf.constant, batches[-1]), config.task)
        for batches in (images, cached)
    )
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0.01)
