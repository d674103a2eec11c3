"""torchvision's detector, in float32 and channels-last. It needs only torch and torchvision."""

import itertools
import pickle
from typing import Any

import torch
import torchvision
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, backbone_utils, faster_rcnn, mask_rcnn

from tools.baselines.calibration import compute_calibration
from tools.baselines.job import Job, Workload

_STAGES = ("conv1", "layer1", "layer2", "layer3", "layer4")
_DEFAULT_FROZEN_STAGES = 2


def _build_backbone(job: Job) -> torch.nn.Module:
    depth = job.model_config["backbone"]["resnet"]["model_id"]
    resnet = torchvision.models.get_model(f"resnet{depth}", zero_init_residual=True)
    for name in _STAGES[
        : job.model_config["frozen_stages"] if job.is_matched else _DEFAULT_FROZEN_STAGES
    ]:
        resnet.get_submodule(name).requires_grad_(False)
    levels = range(job.model_config["min_level"], 6)
    return backbone_utils.BackboneWithFPN(
        resnet,
        {_STAGES[level - 1]: str(level) for level in levels},
        [resnet.fc.in_features // 2 ** (5 - level) for level in levels],
        job.model_config["decoder"]["fpn"]["num_filters"],
    )


def _get_matched_arguments(model: dict[str, Any]) -> dict[str, Any]:
    proposals, generator = model["roi_generator"], model["detection_generator"]
    return {
        "rpn_pre_nms_top_n_train": proposals["pre_nms_top_k"],
        "rpn_pre_nms_top_n_test": proposals["test_pre_nms_top_k"],
        "rpn_post_nms_top_n_train": proposals["num_proposals"],
        "rpn_post_nms_top_n_test": proposals["test_num_proposals"],
        "box_batch_size_per_image": model["roi_sampler"]["num_sampled_rois"],
        "box_score_thresh": generator["pre_nms_score_threshold"],
    }


def _build_model(job: Job) -> Any:
    torch.manual_seed(0)
    model, backbone = job.model_config, _build_backbone(job)
    channels, class_count = backbone.out_channels, model["num_classes"]
    anchor, levels = model["anchor"], range(model["min_level"], model["max_level"] + 1)
    scales = [2 ** (index / anchor["num_scales"]) for index in range(anchor["num_scales"])]
    sizes = [[anchor["anchor_size"] * 2**level * scale for scale in scales] for level in levels]
    crop_size, units = model["roi_aligner"]["crop_size"], model["detection_head"]["fc_dims"]

    def build_pooler(size: int) -> torch.nn.Module:
        return torchvision.ops.MultiScaleRoIAlign(
            [str(level) for level in levels],
            size,
            sampling_ratio=1 if job.is_matched else 2,
            canonical_scale=model["roi_aligner"]["canonical_size"],
        )

    arguments = (_get_matched_arguments(model) if job.is_matched else {}) | {
        "min_size": min(model["input_size"]),
        "max_size": max(model["input_size"]),
        "rpn_anchor_generator": anchor_utils.AnchorGenerator(
            sizes, [anchor["aspect_ratios"]] * len(levels)
        ),
        "box_roi_pool": build_pooler(crop_size),
        "box_head": faster_rcnn.TwoMLPHead(channels * crop_size**2, units),
        "box_predictor": faster_rcnn.FastRCNNPredictor(units, class_count),
    }
    if model["include_mask"]:
        head = model["mask_head"]
        filters = head["num_filters"]
        detector = detection.MaskRCNN(
            backbone,
            mask_roi_pool=build_pooler(model["mask_roi_aligner"]["crop_size"]),
            mask_head=mask_rcnn.MaskRCNNHeads(channels, [filters] * head["num_convs"], 1),
            mask_predictor=mask_rcnn.MaskRCNNPredictor(filters, filters, class_count),
            **arguments,
        )
        detector.roi_heads.register_forward_hook(_skip_mask_pasting)
    else:
        detector = detection.FasterRCNN(backbone, **arguments)
    return detector.to(memory_format=torch.channels_last)


def _skip_mask_pasting(_heads: Any, _inputs: Any, outputs: Any) -> None:
    """The other implementations do not paste masks into the image either."""
    for detections in outputs[0]:
        detections["box_masks"] = detections.pop("masks")


def _decode_image(image: bytes) -> torch.Tensor:
    encoded = torch.frombuffer(bytearray(image), dtype=torch.uint8)
    return torchvision.io.decode_image(encoded, mode="RGB") / 255


def prepare_export(job: Job) -> Workload:
    model = _build_model(job).eval()
    layer = model.roi_heads.box_predictor.cls_score
    logits = []
    with torch.no_grad():
        with layer.register_forward_hook(lambda _, __, output: logits.append(output.numpy())):
            for image in job.images:
                model([_decode_image(image)])
        threshold = model.roi_heads.score_thresh
        scale, shift = map(
            torch.from_numpy, compute_calibration(logits, threshold, job.region_count)
        )
        layer.weight.mul_(scale[:, None])
        layer.bias.mul_(scale).add_(shift)
    return lambda: torch.save(model, job.export_path)


def prepare_serving(job: Job) -> Workload:
    model = torch.load(job.export_path, weights_only=False)

    @torch.inference_mode()
    def count_detections(images: list[bytes]) -> list[int]:
        return [len(detections["boxes"]) for detections in model(list(map(_decode_image, images)))]

    return count_detections


def prepare_training(job: Job) -> Workload:
    model = _build_model(job).train()
    # Batch norms in eval mode take one pass, where the default FrozenBatchNorm2d takes two.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval().requires_grad_(False)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, lr=1e-4, momentum=0.9, weight_decay=1e-4, fused=True)
    batches = itertools.cycle(pickle.loads(job.batches_path.read_bytes()))

    def run_step() -> float:
        images, targets = [], []
        for image, boxes, labels in next(batches):
            images.append(_decode_image(image))
            corners = torch.tensor(boxes).reshape(-1, 4)[:, [1, 0, 3, 2]]
            targets.append({"boxes": corners, "labels": torch.tensor(labels, dtype=torch.int64)})
        loss: Any = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return lambda step_count: sum(run_step() for _ in range(step_count)) / step_count
