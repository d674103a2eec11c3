"""Records what torchvision computes, for the tests of the backbones and deformable layers.

torch is no dependency of ctx-tf. Run this from the checkout, in an environment of its own:

    pip install torch torchvision safetensors huggingface-hub
    python -m tools.record_reference_values

The tests compare the ImageNet ResNet-18 only. To download and compare the larger networks too:

    CTX_TF_TEST_ALL_WEIGHTS=1 python -m pytest tests/modeling/backbones -k imagenet
"""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors.torch
import torch
import torchvision

from tests.modeling.backbones import seeded

TESTS = Path(__file__).resolve().parents[1] / "tests"

type Values = dict[str, Any]


def to_channels_first(maps: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(maps).permute(0, 3, 1, 2).contiguous()


def to_channels_last(maps: torch.Tensor) -> np.ndarray:
    return maps.detach().permute(0, 2, 3, 1).numpy()


def compute_resnet_features(model: Any) -> Values:
    maps = model.maxpool(
        model.relu(model.bn1(model.conv1(to_channels_first(seeded.generate_images()))))
    )
    values = {}
    for level in range(2, 6):
        maps = getattr(model, f"layer{level - 1}")(maps)
        values[str(level)] = seeded.select_channels(to_channels_last(maps))
    roi_maps = to_channels_first(seeded.generate_roi_maps(model.layer4[0].conv1.in_channels))
    return values | {"head": model.layer4(roi_maps).mean((2, 3)).numpy()}


def compute_vgg_features(model: Any) -> Values:
    conv5_3 = model.features[:-1](to_channels_first(seeded.generate_images()))
    fc7 = model.classifier[:5](to_channels_first(seeded.generate_roi_maps(512)).flatten(1))
    return {"4": seeded.select_channels(to_channels_last(conv5_3)), "head": fc7.numpy()}


@torch.no_grad()
def compute_features(model: Any) -> Values:
    is_vgg = isinstance(model, torchvision.models.VGG)
    return (compute_vgg_features if is_vgg else compute_resnet_features)(model.eval())


def load_imagenet_model(name: str) -> Any:
    path = huggingface_hub.hf_hub_download(f"timm/{name}.tv_in1k", "model.safetensors")
    tensors = safetensors.torch.load_file(path)
    if name == "vgg16":
        for index, layer in {0: "pre_logits.fc1", 3: "pre_logits.fc2", 6: "head.fc"}.items():
            tensors[f"classifier.{index}.weight"] = tensors.pop(f"{layer}.weight").flatten(1)
            tensors[f"classifier.{index}.bias"] = tensors.pop(f"{layer}.bias")
    model = torchvision.models.get_model(name)
    model.load_state_dict(tensors)
    return model


def compute_seeded_features(model: Any) -> Values:
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    tensors = seeded.generate_state_dict(shapes)
    model.load_state_dict({name: torch.from_numpy(value) for name, value in tensors.items()})
    return compute_features(model) | {"shapes": json.dumps(shapes).encode()}


def build_dilated_resnet50() -> Any:
    """What a deformable ResNet-50 computes while its offsets are zero."""
    model = torchvision.models.resnet50(replace_stride_with_dilation=[False, False, True])
    model.layer4[0].conv2.dilation = model.layer4[0].conv2.padding = (2, 2)
    return model


def build_narrow_vgg16() -> Any:
    model = torchvision.models.vgg16()
    model.classifier[0] = torch.nn.Linear(7 * 7 * 512, 16)
    model.classifier[3] = torch.nn.Linear(16, 16)
    del model.classifier[6]
    return model


def record_backbones() -> dict[str, Values]:
    return {
        **{
            f"imagenet_{name}": compute_features(load_imagenet_model(name))
            for name in ("resnet18", "resnet34", "resnet50", "vgg16")
        },
        "resnet34": compute_seeded_features(torchvision.models.resnet34()),
        "resnet101": compute_seeded_features(torchvision.models.resnet101()),
        "dilated_resnet50": compute_seeded_features(build_dilated_resnet50()),
        "vgg16": compute_seeded_features(build_narrow_vgg16()),
    }


def record_convolution() -> Values:
    """Two offset groups and dilation 2, with offsets that often leave the maps."""
    maps = torch.randn(2, 4, 5, 6, requires_grad=True)
    offsets = (2 * torch.randn(2, 2 * 9 * 2, 5, 6)).requires_grad_()
    kernel = torch.randn(3, 4, 3, 3, requires_grad=True)
    outputs = torchvision.ops.deform_conv2d(maps, offsets, kernel, padding=2, dilation=2)
    by_maps, by_offsets, by_kernel = torch.autograd.grad(
        outputs.square().sum(), [maps, offsets, kernel]
    )
    return {
        "maps": to_channels_last(maps),
        "offsets": to_channels_last(offsets),
        "kernel": kernel.detach().permute(2, 3, 1, 0).numpy(),
        "outputs": to_channels_last(outputs),
        "by_maps": to_channels_last(by_maps),
        "by_offsets": to_channels_last(by_offsets),
        "by_kernel": by_kernel.permute(2, 3, 1, 0).numpy(),
    }


def record_pooling(bins: int = 3, samples: int = 4, offset_scale: float = 0.1) -> Values:
    """torchvision has no deformable pooling, but a moved bin is that bin of the moved box."""
    score_maps = torch.randn(2, 2 * bins**2, 6, 8)
    offset_maps = 5 * torch.randn(2, 2 * bins**2, 6, 8)
    corners = 6 * torch.rand(2, 5, 2) - 1.5
    sizes = 6 * torch.rand(2, 5, 2) + 0.1
    boxes = torch.cat([corners, corners + sizes], dim=2)

    def pool(maps: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        pooled = torchvision.ops.ps_roi_align(
            maps, list(boxes[..., [1, 0, 3, 2]]), bins, 1, samples
        )
        return pooled.permute(0, 2, 3, 1).unflatten(0, boxes.shape[:2])

    def to_bins_first(maps: torch.Tensor) -> np.ndarray:
        return to_channels_last(maps.unflatten(1, (-1, bins**2)).transpose(1, 2).flatten(1, 2))

    offsets = pool(offset_maps, boxes)
    moved = torch.empty_like(offsets)
    for row, column in np.ndindex(bins, bins):
        shift = (offset_scale * sizes * offsets[:, :, row, column]).tile(2)
        moved[:, :, row, column] = pool(score_maps, boxes + shift)[:, :, row, column]
    return {
        "score_maps": to_bins_first(score_maps),
        "offset_maps": to_bins_first(offset_maps),
        "boxes": boxes.numpy(),
        "at_rest": pool(score_maps, boxes).numpy(),
        "moved": moved.numpy(),
    }


def save_cases(path: Path, cases: dict[str, Values]) -> None:
    arrays = {f"{case}/{key}": value for case in cases for key, value in cases[case].items()}
    np.savez_compressed(path, **arrays)
    print(f"Recorded torchvision {torchvision.__version__} in {path}")


def main() -> None:
    torch.manual_seed(0)
    save_cases(
        TESTS / "layers/deformable_reference.npz",
        {"conv": record_convolution(), "pool": record_pooling()},
    )
    save_cases(TESTS / "modeling/backbones/reference.npz", record_backbones())


if __name__ == "__main__":
    main()
