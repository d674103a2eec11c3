import json
from types import SimpleNamespace

from ctx_tf.training.best_checkpoint import BestCheckpoint
from ctx_tf.training.checkpoints import Checkpoints, StoredCheckpoint


def test_update_waits_for_workers_before_removing_evaluated_checkpoint(tmp_path):
    (tmp_path / "best").mkdir()
    (tmp_path / "best" / "best.json").write_text(json.dumps({"step": 1, "AP": 0.9}))
    (best_index := tmp_path / "best" / "ckpt-1.index").write_text("best")
    (tmp_path / "ckpt-2.index").write_text("latest")
    metrics = {"split": "val", "data": {"digest": ""}, "settings": {}, "best_f1": None}
    events = []

    def evaluate(checkpoint):
        events.append("evaluation")
        return metrics | {"step": 1, "AP": 0.1, "weights": checkpoint.compute_digest()}

    def reduce_any(flag):
        events.append("barrier" if best_index.exists() else "barrier after removal")
        return flag

    BestCheckpoint(tmp_path / "best").update(
        StoredCheckpoint("latest", Checkpoints(tmp_path), 2),
        metrics | {"step": 2, "AP": 0.5, "weights": "other"},
        evaluate,
        SimpleNamespace(is_chief=True, reduce_any=reduce_any),
    )
    assert events[-2:] == ["evaluation", "barrier"] and not best_index.exists()
