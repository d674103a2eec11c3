import numpy as np
import orbit
import pytest
import tensorflow as tf

from ctx_tf.optimization import optimizers
from ctx_tf.training.train import build_trainer
from examples import model_garden_train_lib
from tests import tiny

# With plain SGD a step is proportional to the gradient, so a wrong scale shows.
SGD_SETTINGS = {
    "runtime.mixed_precision_dtype": "float32",
    "trainer.optimizer_config.optimizer.type": "sgd",
    "trainer.optimizer_config.warmup.type": None,
    "trainer.optimizer_config.learning_rate.cosine.initial_learning_rate": 0.1,
    "task.losses.l2_weight_decay": 0.01,
}
PAPER_CONTEXT = {
    "task.model.context.rpn.enabled": True,
    "task.model.context.rpn.max_regions": 64,
    "task.model.context.pooling": "rap",
    "task.model.context.second_stage.duplicate_penalty": True,
}


def run_one_step(scenes, context, replica_count, settings, edit_batch):
    """Weights before and after a step on the first batch, with `edit_batch` applied per replica."""
    config = tiny.build_config(scenes, "mask", context, settings)
    strategy = tiny.get_strategy(replica_count)
    with strategy.scope():
        trainer = build_trainer(config, 0, validate=False)
    task, model = trainer.task, trainer.model
    batch = tiny.read_first_batch(task)
    before = model.get_weights()

    def build_replica_batch(replica):
        rows = np.split(np.arange(4), replica_count)[replica.replica_id_in_sync_group]
        return edit_batch({name: tf.gather(values, rows) for name, values in batch.items()}, rows)

    batches = strategy.experimental_distribute_values_from_function(build_replica_batch)
    tf.function(
        lambda: strategy.run(task.train_step, (batches, model, trainer.optimizer)), autograph=False
    )()
    return before, model.get_weights(), trainer


def remove_objects_of_second_half(batch, rows):
    return batch | {"labels": batch["labels"] * (rows < 2)[:, np.newaxis]}


@pytest.mark.parametrize(
    ("context", "replica_count", "microbatch_count"),
    [
        ("none", 2, 2),
        pytest.param("full", 2, 1, marks=pytest.mark.slow),
        pytest.param("full", 1, 2, marks=pytest.mark.slow),
    ],
)
def test_train_step_is_independent_of_replicas_and_accumulation(
    scenes, context, replica_count, microbatch_count
):
    settings = SGD_SETTINGS | (PAPER_CONTEXT if context == "full" else {})
    before, expected, _ = run_one_step(scenes, context, 1, settings, remove_objects_of_second_half)
    settings |= {"task.gradient_accumulation_steps": microbatch_count}
    _, after, _ = run_one_step(
        scenes, context, replica_count, settings, remove_objects_of_second_half
    )
    assert max(np.abs(a - b).max() for a, b in zip(before, expected, strict=True)) > 1e-2
    for actual, expected_weight in zip(after, expected, strict=True):
        np.testing.assert_allclose(actual, expected_weight, atol=1e-5)


@pytest.mark.parametrize("context", ["none", pytest.param("full", marks=pytest.mark.slow)])
def test_train_step_scales_float16_loss_on_replicas_with_different_shapes(scenes, context):
    def pad_second_replica(batch, rows):
        return batch | {
            "image": tf.pad(batch["image"], [[0, 0], [0, 16 * rows[0]], [0, 0], [0, 0]])
        }

    settings = {
        "runtime.mixed_precision_dtype": "float16",
        "runtime.loss_scale": 64.0,
        "task.model.input_size": [64, 64],
        "trainer.optimizer_config.warmup.type": None,
        "trainer.optimizer_config.ema.average_decay": 0.9,
    }
    before, after, trainer = run_one_step(scenes, context, 2, settings, pad_second_replica)
    assert trainer.model.rpn_head.compute_dtype == "float16"
    assert optimizers.find_loss_scaler(trainer.optimizer).loss_scale == 64
    assert all(np.isfinite(weight).all() for weight in after)
    assert not np.array_equal(before[0], after[0])


@pytest.mark.slow
def test_detection_task_runs_under_train_lib(tmp_path):
    metrics = model_garden_train_lib.main(tmp_path, steps=80)
    assert metrics["AP50"] > 0.1
    prefix = tf.train.latest_checkpoint(tmp_path / "model")
    assert prefix.endswith("ckpt-80")
    keys = [key for key, _ in tf.train.list_variables(prefix)]
    muon_slots = [key.split("/")[-3] for key in keys if "_fcs/0/kernel/.OPTIMIZER_SLOT" in key]
    assert muon_slots == ["m"]


def test_build_inputs_gets_input_context_from_orbit(scenes):
    config = tiny.build_config(scenes).task
    strategy, task = tiny.get_strategy(2), tiny.DetectionTask(config)
    batches = orbit.utils.make_distributed_dataset(strategy, task.build_inputs, config.train_data)
    seeds = strategy.experimental_local_results(next(iter(batches))["seed"])
    assert [len(replica_seeds) for replica_seeds in seeds] == [2, 2]
