from pathlib import Path

import pytest

from ctx_tf.configs import resolver
from ctx_tf.utils.errors import UserError

FACTOR_KEY = "trainer.optimizer_config.backbone_learning_rate_factor"


def resolve_stock_model(directory, factor):
    request = resolver.parse_request(params_override={FACTOR_KEY: factor})
    initial = resolver.InitialCheckpoint(directory / "ckpt-1", None)
    return resolver.resolve_new_model(request, initial).setup


@pytest.mark.parametrize("factor", [0.1, 0.5])
def test_resolve_new_model_rejects_backbone_factor(tmp_path, factor):
    with pytest.raises(UserError, match=r"no effect because task\.model\.stock_layers=true"):
        resolve_stock_model(tmp_path, factor)


def test_resolve_resumed_run_accepts_only_stored_backbone_factor(tmp_path):
    setup = resolve_stock_model(tmp_path, 1.0)  # The recipes set the effective value.
    setup.config.trainer.optimizer_config.backbone_learning_rate_factor = 0.5
    run = resolver.StoredRun(Path("run"), setup, 10)
    resolver.resolve_resumed_run(resolver.parse_request(params_override={FACTOR_KEY: 0.5}), run)
    with pytest.raises(UserError, match="stock_layers=true"):
        resolver.resolve_resumed_run(resolver.parse_request(params_override={FACTOR_KEY: 0.2}), run)
