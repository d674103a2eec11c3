"""Long checks of every detector family and every recipe.

    python -m tools.check_detectors --images=path/to/voc [--only=vgg,drfcn,recipes]

Each family, at a reduced size and from random weights, must overfit 8 real images and generalize
to held-out generated scenes. Its export must have the AP of `eval`, and zeroing its context weights
must change its scores. Each recipe must run a training step. --images needs masks.
"""

import argparse
import functools
import io
import itertools
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import ctx_tf

# isort: split
import numpy as np
import tensorflow as tf
from PIL import Image

from ctx_tf.api.export import load_model_with_metadata
from ctx_tf.configs import settings
from ctx_tf.data.dataset import Dataset
from ctx_tf.data.records import read_split
from ctx_tf.data.scenes import write_scenes
from ctx_tf.evaluation.metrics import compute_box_ap
from ctx_tf.evaluation.scored_split import ScoredSplit
from ctx_tf.serving.backends import create_backend
from ctx_tf.serving.predictor import Predictor
from ctx_tf.structures.boxes import to_xywh
from ctx_tf.training.history import read_curves
from tools.subprocesses import run_in_subprocess

_REDUCED = {
    "input_size": [128, 192],
    "backbone_weights": "random",
    "rpn_head.num_filters": 48,
    "roi_sampler.num_sampled_rois": 32,
    **{f"roi_generator.{prefix}pre_nms_top_k": 200 for prefix in ("", "test_")},
    **{f"roi_generator.{prefix}num_proposals": 32 for prefix in ("", "test_")},
}
_RESNET = {"backbone.resnet.model_id": 10, "backbone.resnet.depth_multiplier": 0.25}
_ONE_LEVEL = {"anchor.anchor_size": 2.0, "anchor.num_octaves": 3}
_FPN = _RESNET | {"decoder.fpn.num_filters": 48, "detection_head.fc_dims": 128}
_VGG = {"backbone.vgg.depth_multiplier": 0.125, "detection_head.fc_dims": 128}
_MASKS = {
    "mask_head.num_filters": 24,
    "mask_head.num_convs": 3,
    "mask_sampler.num_sampled_masks": 8,
}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "vgg": ("ctx_fasterrcnn_vgg16", _ONE_LEVEL | _VGG),
    "res5": ("ctx_fasterrcnn_r101", _ONE_LEVEL | _RESNET | {"roi_aligner.crop_size": 6}),
    "fpn": ("ctx_fasterrcnn_small", _FPN),
    "mask": ("ctx_maskrcnn_small", _FPN | _MASKS),
    "drfcn": ("ctx_drfcn_r101", _ONE_LEVEL | _RESNET | {"detection_head.fc_dims": 64}),
}


class CheckResult(NamedTuple):
    passed: bool
    summary: str


def build_reduced_options(family: str) -> dict[str, Any]:
    """Returns the training options of a narrow detector of `family`."""
    experiment, model = FAMILIES[family]
    overrides = settings.flatten_settings(_REDUCED | model, "task.model.") | {
        "task.train_data.global_batch_size": 4,
        "trainer.optimizer_config.learning_rate.cosine.initial_learning_rate": 1.5e-3,
    }
    return {"experiment": experiment, "params_override": overrides}


def create_overfitting_dataset(source: Dataset, directory: Path) -> Dataset:
    """Converts the first 8 training images whose objects all have masks, and a ninth as val."""
    masked_records = (r for r in read_split(source, "train") if len(r.labels) and all(r.masks))
    records = list(itertools.islice((r for r in masked_records if not r.crowd.any()), 9))
    if len(records) < 9:
        sys.exit(
            f"--images needs 9 training images with a mask on every object; got {len(records)}."
        )
    for split, split_records in {"train": records[:8], "val": records[8:]}.items():
        (directory / "raw" / split).mkdir(parents=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for record in split_records:
            name = f"{record.source_id}.jpg"
            Image.open(io.BytesIO(record.encoded)).save(
                directory / "raw" / split / name, quality=95
            )
            images.append({"id": record.source_id, "file_name": name})
            boxes = to_xywh(record.boxes).tolist()
            for box, label, mask in zip(boxes, record.labels.tolist(), record.masks, strict=True):
                ids = {"id": len(annotations) + 1, "image_id": record.source_id}
                annotations.append({**ids, "category_id": label, "bbox": box, "segmentation": mask})
        classes = [{"id": label, "name": name} for label, name in enumerate(source.classes, 1)]
        document = {"images": images, "annotations": annotations, "categories": classes}
        text = json.dumps(document, default=bytes.decode)
        (directory / "raw" / split / "_annotations.coco.json").write_text(text)
    return ctx_tf.convert(directory / "raw", directory / "records")


def train_reduced_model(
    family: str, context: str, data: Dataset, directory: Path, overrides: dict[str, Any]
) -> dict[str, Any]:
    options = build_reduced_options(family)
    options["params_override"] |= overrides | {"trainer.validation_interval": 10**6}
    return ctx_tf.train_and_evaluate(data.path, directory, context=context, **options)


def measure_export_difference(directory: Path, data: Dataset, metrics: dict[str, Any]) -> float:
    """Returns the absolute difference between the export's AP and that in `metrics`."""
    predictor = ctx_tf.load_predictor(ctx_tf.export(directory, directory / "served"))
    ground_truth = list(read_split(data, "val", masks=False))
    detections = predictor([record.encoded for record in ground_truth])
    proposals = [x.boxes for x in detections]
    split = ScoredSplit(ground_truth, list(detections), proposals, data.classes, 100)
    return abs(compute_box_ap(split)["AP"] - metrics["AP"])


def measure_context_effect(directory: Path, data: Dataset) -> float:
    """Returns the largest change in an image's sorted scores when the context weights are zero."""
    model, metadata = load_model_with_metadata(directory, "latest", {})
    image = next(read_split(data, "val")).encoded

    def compute_scores() -> np.ndarray:
        return Predictor(create_backend(model, metadata))(image).scores

    original_scores = compute_scores()
    for variable in model.variables:
        if "from_context" in variable.name or "context_kernel" in variable.name:
            variable.assign(tf.zeros_like(variable))
    return max(abs(a - b) for a, b in zip(original_scores, compute_scores(), strict=False))


def check_family(
    family: str, context: str, real_images: Dataset, scenes: Dataset, directory: Path
) -> CheckResult:
    overrides = {
        "trainer.train_steps": 700,
        "task.validation_data.split": "train",
        "task.train_data.parser.aug_rand_hflip": False,
    }
    if family == "mask":  # At the reduced size, small objects are a few cells of level 3.
        overrides |= {"task.model.min_level": 2, "trainer.train_steps": 1200}
    overfit = train_reduced_model(family, context, real_images, directory / "overfit", overrides)
    held_out = train_reduced_model(
        family, context, scenes, directory / "scenes", {"trainer.train_steps": 500}
    )
    ap50 = [[x["AP50"] for x in (m, m.get("mask")) if x] for m in (overfit, held_out)]
    difference = measure_export_difference(directory / "scenes", scenes, held_out)
    effect = measure_context_effect(directory / "scenes", scenes)
    passed = min(ap50[0]) >= 0.9 and min(ap50[1]) >= 0.8 and difference < 0.005 and effect > 1e-4
    overfit_ap50, held_out_ap50 = (" / ".join(f"{x:.3f}" for x in values) for values in ap50)
    return CheckResult(
        passed,
        f"AP50 {overfit_ap50} on 8 images and {held_out_ap50} on held-out scenes; export differs "
        f"by {difference:.1e} AP; zeroing the context moves a score by {effect:.3f}",
    )


def check_recipe(name: str, scenes: Dataset, directory: Path) -> CheckResult:
    """Trains the recipe's network for one step, with small images, few RoIs and no download."""
    model_settings = {
        key: value for key, value in _REDUCED.items() if not key.startswith("rpn_head")
    }
    overrides = settings.flatten_settings(model_settings, "task.model.") | {
        "trainer.train_steps": 1,
        "task.train_data.global_batch_size": 1,
    }
    with tempfile.TemporaryDirectory(dir=directory) as model_directory:
        ctx_tf.train(scenes.path, model_directory, config_file=name, params_override=overrides)
        loss = read_curves(Path(model_directory))["training_loss"][-1][1]
    return CheckResult(math.isfinite(loss), f"loss {loss:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--images", "--pictures", type=Path, required=True, help="a dataset with masks"
    )
    parser.add_argument("--only", default=",".join([*FAMILIES, "recipes"]))
    parser.add_argument("--context", default="paper")
    flags = parser.parse_args()
    failure_count = 0
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_scenes(directory / "raw", {"train": 800, "val": 100})
        scenes = ctx_tf.convert(directory / "raw", directory / "scenes")
        source = ctx_tf.convert(flags.images, directory / "all")
        real_images = create_overfitting_dataset(source, directory / "overfit")
        check_names = flags.only.replace("recipes", ",".join(settings.list_recipes())).split(",")
        for check in check_names:
            job = functools.partial(check_recipe, check, scenes, directory)
            if check in FAMILIES:
                arguments = check, flags.context, real_images, scenes, directory / check
                job = functools.partial(check_family, *arguments)
            passed, summary = run_in_subprocess(job)
            failure_count += not passed
            print(f"{'ok' if passed else 'FAILED'} {check}: {summary}", flush=True)
    sys.exit(failure_count)


if __name__ == "__main__":
    main()
