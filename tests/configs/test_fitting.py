from pathlib import Path

import pytest

import ctx_tf
from ctx_tf.configs import fitting, resolver
from ctx_tf.configs.planning import rules
from ctx_tf.runtime.devices import Devices


def test_experiment_config_evaluates_the_whole_split(scenes, monkeypatch):
    """The plan would validate on a part of it, because this run is short."""
    monkeypatch.setattr(rules, "MIN_VALIDATION_CROPS", 1)
    options = {"params_override": "trainer.train_steps=20"}
    plan = resolver.resolve_new_model(resolver.parse_request(**options))
    fitting.fit_to_data(plan, [scenes], Devices())
    assert plan.setup.config.trainer.validation_steps > 0
    assert ctx_tf.experiment_config(scenes.path, **options).trainer.validation_steps == -1


def test_fit_to_data_checks_batch_of_resumed_run_only_if_steps_remain(scenes):
    config = ctx_tf.experiment_config(scenes.path, batch_size=4)
    setup = resolver.Setup("ctx_fasterrcnn_small", "full", config)

    def resume_on_three_replicas(completed_steps):
        run = resolver.StoredRun(Path("run"), setup, completed_steps)
        plan = resolver.resolve_resumed_run(resolver.parse_request(), run)
        fitting.fit_to_data(plan, [scenes], Devices(3, "CPU"))
        return plan.setup.config

    finished = resume_on_three_replicas(config.trainer.train_steps)
    assert finished.task.validation_data.global_batch_size % 3 == 0
    with pytest.raises(ctx_tf.UserError, match="does not divide among 3 replicas"):
        resume_on_three_replicas(config.trainer.train_steps - 1)
