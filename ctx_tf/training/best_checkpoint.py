"""The checkpoint with the highest validation AP, and best.json, which records its evaluation."""

import json
from collections.abc import Callable
from pathlib import Path

from ctx_tf.runtime.cluster import Cluster
from ctx_tf.training.checkpoints import Checkpoints, StoredCheckpoint
from ctx_tf.training.results import Metrics, have_same_conditions
from ctx_tf.utils.console import logger
from ctx_tf.utils.files import write_json
from ctx_tf.utils.output_files import BEST_FILE
from ctx_tf.utils.stored_formats import report_corruption


class BestCheckpoint:
    def __init__(self, directory: Path) -> None:
        self._checkpoints = Checkpoints(directory)
        self._record_path = directory / BEST_FILE

    def read_record(self) -> Metrics | None:
        """Returns None if there is no best checkpoint, or if its files were deleted."""
        if not self._record_path.is_file():
            return None
        with report_corruption(self._record_path):
            record = json.loads(self._record_path.read_bytes())
            record |= {"step": int(record["step"]), "AP": float(record["AP"])}
        return record if record["step"] in self._checkpoints.list_steps() else None

    def find_checkpoint(self) -> StoredCheckpoint | None:
        record = self.read_record()
        return StoredCheckpoint("best", self._checkpoints, record["step"]) if record else None

    def update(
        self,
        candidate: StoredCheckpoint,
        metrics: Metrics,
        evaluate: Callable[[StoredCheckpoint], Metrics],
        cluster: Cluster,
    ) -> None:
        """Replaces the best checkpoint if `candidate` has a higher AP under the same conditions.

        Every worker must call it. Only the chief's view of the directory decides, and only the
        chief writes.

        Args:
            metrics: The evaluation of `candidate`, with its provenance.
            evaluate: Evaluates another checkpoint on the same images with the same settings.
        """
        record = self.read_record() if cluster.is_chief else None
        best = self.find_checkpoint() if record else None
        if best and best.compute_digest() == metrics["weights"]:
            record = None
        if cluster.reduce_any(record is not None and not have_same_conditions(record, metrics)):
            best = self.find_checkpoint()
            assert best is not None
            logger.info(f"Evaluating the best checkpoint, of step {best.step:,}, to compare.")
            record = evaluate(best)
            cluster.reduce_any(True)  # No worker still reads the files that the chief may remove.
            if cluster.is_chief:
                self._write_record(record)
        if cluster.is_chief and (record is None or metrics["AP"] > record["AP"]):
            # best.json names a checkpoint only after its files are complete.
            candidate.checkpoints.copy(candidate.step, self._checkpoints)
            self._write_record(metrics)
            self._checkpoints.remove_except([candidate.step])

    def _write_record(self, metrics: Metrics) -> None:
        record = {key: metrics[key] for key in ("step", "AP", "best_f1", "weights")}
        record["scored_on"] = f"{metrics['split']} of {metrics['data']['digest']}"
        record |= {"data": metrics["data"], "settings": metrics["settings"]}
        write_json(self._record_path, record)
