"""Downloading pretrained weights from the Hugging Face hub, and reading .safetensors files."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import huggingface_hub
import numpy as np
import safetensors
import tensorflow as tf
from huggingface_hub import constants as hub_constants

from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError

type Assignments = Iterable[tuple[tf.Variable, np.ndarray]]

# The hub's HTTP client raises OverflowError for timeouts beyond about 24 days.
_MAX_TIMEOUT_SECONDS = 24 * 3600
_TIMEOUT_SETTINGS = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")


class HubFile(NamedTuple):
    """A .safetensors file on the hub. `revision` should be a commit hash."""

    repository: str
    revision: str
    filename: str = "model.safetensors"


class PretrainedLayer(Protocol):
    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments: ...


def build_weights_error(cause: str) -> UserError:
    return UserError(
        f"{cause}. Set task.model.backbone_weights to imagenet (a download), "
        "to a .safetensors file or a directory of them, or to random."
    )


def download_weights(file: HubFile) -> Path:
    """The readable copy of `file` in the hub's cache. A cached file needs no request."""
    repository, revision, filename = file
    cached = huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision)
    if isinstance(cached, str):
        path = Path(cached)
        repository_directory = path.parents[1 + len(Path(filename).parts)]
        _open_file(path, advice=f". Delete {repository_directory} to download it again")
        return path
    logger.info(f"Downloading the pretrained weights {repository}")
    try:
        with _limit_hub_timeouts():
            # This request fails immediately and with the cause, where the download would retry.
            url = huggingface_hub.hf_hub_url(repository, filename, revision=revision)
            huggingface_hub.get_hf_file_metadata(url, timeout=hub_constants.HF_HUB_ETAG_TIMEOUT)
            return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # The errors of the hub's HTTP client differ between its versions.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        message = f"Cannot download {repository} from the Hugging Face hub: {cause}"
        raise build_weights_error(message) from error


@contextlib.contextmanager
def _limit_hub_timeouts() -> Iterator[None]:
    """The hub prefers these settings, which come from the environment, to any argument."""
    previous = {name: getattr(hub_constants, name) for name in _TIMEOUT_SETTINGS}
    try:
        for name, seconds in previous.items():
            setattr(hub_constants, name, min(seconds, _MAX_TIMEOUT_SECONDS))
        yield
    finally:
        for name, seconds in previous.items():
            setattr(hub_constants, name, seconds)


def load_weights(layers: Sequence[PretrainedLayer], tensors: PretrainedTensors) -> None:
    """Loads the layers, such as [ResNet, Res5Head]. No variable changes unless all of them fit."""
    assignments = [pair for layer in layers for pair in layer.read_pretrained_values(tensors)]
    for variable, value in assignments:
        variable.assign(value)


class PretrainedTensors:
    """The tensors of .safetensors files, with PyTorch's names and layouts, validated when read."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._description = " with ".join(map(str, paths))
        self._files: dict[str, safetensors.safe_open] = {}
        for path in paths:
            file = _open_file(path)
            if duplicates := self._files.keys() & file.keys():
                cause = f"{path} and another weights file both have {min(duplicates)}"
                raise build_weights_error(cause)
            self._files |= dict.fromkeys(file.keys(), file)
        self._read_names: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read_tensor(self, name: str, *shape: int) -> np.ndarray:
        """Returns, as float32, a tensor that must exist with this shape."""
        if name not in self:
            raise self._build_mismatch_error(f"it lacks {name}")
        value = self._files[name].get_tensor(name).astype(np.float32, copy=False)
        if value.shape != shape:
            raise self._build_mismatch_error(f"{name} has the shape {value.shape}, not {shape}")
        if not np.isfinite(value).all():
            raise build_weights_error(f"{self._description} is corrupt: {name} is not finite")
        self._read_names.add(name)
        return value

    def read_kernel(self, name: str, shape: tf.TensorShape) -> np.ndarray:
        """Returns a convolution's kernel, transposed to `shape`: height, width, in, out."""
        height, width, channels, filters = shape
        return self.read_tensor(name, filters, channels, height, width).transpose(2, 3, 1, 0)

    def check_all_read(self, prefix: str) -> None:
        """Rejects files with unread tensors under `prefix`, as those of a deeper network have."""
        for name in sorted(self._files.keys() - self._read_names):
            if name.startswith(prefix) and not name.endswith(".num_batches_tracked"):
                raise self._build_mismatch_error(f"it also has {name}")

    def _build_mismatch_error(self, cause: str) -> UserError:
        return build_weights_error(f"{self._description} does not fit the backbone: {cause}")


def _open_file(path: Path, advice: str = "") -> safetensors.safe_open:
    if not path.is_file():
        raise build_weights_error(f"There is no weights file {path}")
    try:
        return safetensors.safe_open(path, "numpy")
    except (OSError, safetensors.SafetensorError) as error:
        message = f"{path} is corrupt or not a .safetensors file ({error}){advice}"
        raise build_weights_error(message) from error
