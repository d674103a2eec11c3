"""The names of the files that ctx-tf writes, which conversion skips when they lie in a dataset."""

MODEL_FILE = "model.json"
PARAMS_FILE = "params.yaml"
PLAN_FILE = "training_plan.json"
BEST_FILE = "best.json"
METRICS_FILE = "metrics.json"
COCO_FILE = "coco_results.json"
PREDICTIONS_FILE = "predictions.json"
SAVED_MODEL_FILE = "saved_model.pb"

# Those that a reader could mistake for annotations.
DOCUMENT_FILES = frozenset(
    {MODEL_FILE, PARAMS_FILE, PLAN_FILE, BEST_FILE, METRICS_FILE, COCO_FILE, PREDICTIONS_FILE}
)


def get_manifest_name(mode: str) -> str:
    """Returns the name of the file that lists what `mode` wrote to a directory."""
    return f".ctx-tf-{mode}.json"
