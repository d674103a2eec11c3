import resource
import shutil
import signal

import pytest
import tensorflow as tf

import ctx_tf
from ctx_tf.training.checkpoints import Checkpoints
from ctx_tf.training.failures import translate_runtime_errors
from ctx_tf.training.model_directory import ModelDirectory
from ctx_tf.utils.errors import UserError
from tests import tiny


def read_checkpoint_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("ckpt-*")}


def flip_bytes(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 :] = bytes(byte ^ 0xFF for byte in data[len(data) // 2 :])
    path.write_bytes(data)


def test_train_stops_on_divergence_and_keeps_checkpoints(model_copy, scenes):
    before = read_checkpoint_files(model_copy)
    settings = {
        "trainer.optimizer_config.learning_rate.cosine.initial_learning_rate": 1e30,
        "trainer.checkpoint_interval": 1,
    }
    settings |= tiny.ONE_DEVICE
    with pytest.raises(UserError, match=r"diverged.*learning rate.*step 240 is intact"):
        ctx_tf.train(scenes.path, model_copy, epochs=200, params_override=settings)
    assert read_checkpoint_files(model_copy) == before


def test_train_rejects_second_trainer(model_copy, scenes):
    with ModelDirectory(model_copy).lock(), pytest.raises(UserError, match="another trainer"):
        ctx_tf.train(scenes.path, model_copy, params_override=tiny.ONE_DEVICE)


def test_evaluate_names_corrupt_shard(trained, scenes, tmp_path):
    records = shutil.copytree(scenes.path, tmp_path / "records")
    shard = next(records.glob("val-*"))
    flip_bytes(shard)
    with pytest.raises(UserError, match=f"{shard.name} is corrupt"):
        ctx_tf.evaluate(
            trained[0],
            records,
            split="val",
            output=tmp_path / "results",
            params_override=tiny.ONE_DEVICE,
        )
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("name", ["model.json", "params.yaml"])
@pytest.mark.parametrize("text", ["", "{", "[1]"])
def test_export_names_corrupt_description(model_copy, name, text):
    (model_copy / name).write_text(text)
    with pytest.raises(UserError, match=f"{name} is corrupt"):
        ctx_tf.export(model_copy, model_copy / "served")


def test_evaluate_rejects_newer_format(model_copy):
    file = model_copy / "model.json"
    file.write_text(file.read_text().replace('"format_version": ', '"format_version": 9'))
    with pytest.raises(UserError, match="newer ctx-tf"):
        ctx_tf.evaluate(model_copy)


def test_train_rejects_directory_with_foreign_checkpoint(scenes, tmp_path):
    tf.train.Checkpoint(x=tf.Variable(1.0)).write(tmp_path / "ckpt-5")
    with pytest.raises(UserError, match=r"holds ckpt-5.*, which"):
        ctx_tf.train(scenes.path, tmp_path, **tiny.build_options())


@pytest.mark.parametrize("name", ["params.yaml", "model.json", "metrics.json", "best/ckpt-1.index"])
def test_train_keeps_foreign_files(scenes, tmp_path, name):
    (tmp_path / "best").mkdir()
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=name):
        ctx_tf.train(scenes.path, tmp_path, **tiny.build_options())
    assert (tmp_path / name).read_text() == "{}"


def test_train_stores_nothing_for_finished_run(model_copy, scenes):
    before = (model_copy / "params.yaml").read_text()
    settings = tiny.ONE_DEVICE | {"task.validation_data.global_batch_size": 1}
    ctx_tf.train(scenes.path, model_copy, epochs=1, params_override=settings)
    assert (model_copy / "params.yaml").read_text() == before


@pytest.fixture
def saved_checkpoints(tmp_path):
    checkpoint = tf.train.Checkpoint(model=tf.Variable(tf.range(100_000.0)))
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2, 10):
        checkpoints.save(checkpoint, step, max_to_keep=2)
    return checkpoints, checkpoint


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_restore_names_previous_checkpoint_if_corrupt(saved_checkpoints, suffix):
    checkpoints, checkpoint = saved_checkpoints
    assert tf.train.latest_checkpoint(checkpoints.directory) == checkpoints.get_prefix(10)
    flip_bytes(checkpoints.directory / f"ckpt-10.{suffix}")
    with pytest.raises(UserError, match=r"ckpt-10 is corrupt.*go back to step 2"):
        checkpoints.restore(checkpoint, 10)


def test_save_keeps_checkpoints_if_disk_is_full(saved_checkpoints):
    checkpoints, checkpoint = saved_checkpoints
    before = read_checkpoint_files(checkpoints.directory)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot save .*ckpt-11: File too large"):
            checkpoints.save(checkpoint, 11, max_to_keep=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert read_checkpoint_files(checkpoints.directory) == before


def test_translate_runtime_errors_explains_out_of_memory():
    with (
        pytest.raises(UserError, match="gradient_accumulation_steps"),
        translate_runtime_errors([]),
    ):
        tf.zeros([2**23, 2**23])
