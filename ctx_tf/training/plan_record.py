"""The plan of a new model as it is printed, and its file in the model directory."""

from collections.abc import Sequence
from pathlib import Path

from ctx_tf.configs.planning import rules
from ctx_tf.configs.planning.planner import Decision, PlanSummary
from ctx_tf.runtime.cpu_speed import measure_speedup
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import write_json
from ctx_tf.utils.stored_formats import read_versioned_json, report_corruption

FORMAT_VERSION = 1
_MAX_MINUTES_SHOWN = 120


def list_decisions(
    summary: PlanSummary, evaluate: bool, dtype: str, worker_count: int
) -> list[Decision]:
    """Returns the plan's rows, with the expected time of training in `dtype` on this machine."""
    decisions = [*summary.decisions, *([summary.validation] if evaluate else [])]
    if summary.training_seconds is None:
        reason = "it is estimated in advance only for an experiment's own backbone on CPUs"
        return [*decisions, Decision("Expected time", "shown after the first steps", reason)]
    seconds = summary.training_seconds + summary.evaluation_seconds * evaluate
    minutes = (rules.STARTUP_SECONDS + seconds / worker_count / measure_speedup(dtype)) / 60
    duration = (
        f"{minutes:.0f} minutes" if minutes < _MAX_MINUTES_SHOWN else f"{minutes / 60:.1f} hours"
    )
    reason = "from this machine's speed of matrix products"
    return [*decisions, Decision("Expected time", f"about {duration}", reason)]


def log_decisions(decisions: Sequence[Decision]) -> None:
    logger.info("Plan:")
    for subject, value, reason in decisions:
        logger.info(f"  {subject}: {value} ({reason})")


def write_decisions(path: Path, decisions: Sequence[Decision]) -> None:
    rows = [{"subject": x.subject, "value": x.value, "reason": x.reason} for x in decisions]
    write_json(path, {"format_version": FORMAT_VERSION, "decisions": rows})


def read_decisions(path: Path) -> list[Decision]:
    """The file is optional, so neither a missing nor a corrupt one prevents an evaluation."""
    if not path.is_file():
        return []
    try:
        document = read_versioned_json(path, FORMAT_VERSION)
        with report_corruption(path):
            return [Decision(x["subject"], x["value"], x["reason"]) for x in document["decisions"]]
    except UserError as error:
        logger.warning(f"The report omits the training plan. {error}")
        return []
