"""Records what the transformers library's DINOv2 computes, for the tests of the backbone.

torch is no dependency of ctx-tf. Run this from the checkout, in an environment of its own:

    pip install torch transformers
    python -m tools.record_dinov2_reference

The tests compare a narrow network with seeded weights. To compare the pretrained one too:

    CTX_TF_TEST_ALL_WEIGHTS=1 python -m pytest tests/modeling/backbones/test_dinov2.py
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors.numpy
import torch
import transformers

from tests.modeling.backbones import seeded

REFERENCE_PATH = Path(__file__).parents[1] / "tests/modeling/backbones/dinov2_reference.npz"
REPOSITORY = "facebook/dinov2-small"
# Maps the hidden size and the MLP's size to those of a network with heads of 4 channels.
NARROW_SIZES = {384: 24, 1536: 96}


@torch.no_grad()
def compute_features(model: Any, images: np.ndarray) -> dict[str, np.ndarray]:
    """Levels 4 and 5 of images [B, H, W, 3], whose sides are multiples of 32."""
    batch_size, rows, columns = len(images), images.shape[1] // 16, images.shape[2] // 16
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2)
    pixels = torch.nn.functional.interpolate(pixels, (14 * rows, 14 * columns), mode="bilinear")
    hidden_states = model(pixels, output_hidden_states=True).hidden_states
    maps = [
        model.layernorm(hidden_states[number])[:, 1:].reshape(batch_size, rows, columns, -1)
        for number in (6, 9, 12)
    ]
    pooled = torch.nn.functional.avg_pool2d(maps[-1].permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    return {"4": torch.cat(maps, dim=-1).numpy(), "5": pooled.numpy()}


def record_features(case: str, model: Any) -> dict[str, np.ndarray]:
    features = compute_features(model, seeded.generate_images())
    return {f"{case}/{level}": seeded.select_channels(maps) for level, maps in features.items()}


def main() -> None:
    weights_path = huggingface_hub.hf_hub_download(REPOSITORY, "model.safetensors")
    shapes: dict[str, Any] = {
        name: [NARROW_SIZES.get(size, size) for size in tensor.shape]
        for name, tensor in safetensors.numpy.load_file(weights_path).items()
    }
    arrays: dict[str, Any] = {"seeded/shapes": json.dumps(shapes).encode()}
    with tempfile.TemporaryDirectory() as directory:
        config = transformers.Dinov2Config.from_pretrained(REPOSITORY)
        config.hidden_size = NARROW_SIZES[config.hidden_size]
        config.save_pretrained(directory)
        tensors = seeded.generate_state_dict(shapes)
        safetensors.numpy.save_file(tensors, f"{directory}/model.safetensors")
        arrays |= record_features("seeded", transformers.Dinov2Model.from_pretrained(directory))
    arrays |= record_features("pretrained", transformers.Dinov2Model.from_pretrained(REPOSITORY))
    np.savez_compressed(REFERENCE_PATH, **arrays)
    print(f"Recorded transformers {transformers.__version__} in {REFERENCE_PATH}")


if __name__ == "__main__":
    main()
