import http.server
import threading

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from ctx_tf.configs import schema
from ctx_tf.modeling.backbones.resnet import ResNet
from ctx_tf.modeling.backbones.weights import (
    HubFile,
    PretrainedTensors,
    download_weights,
    load_weights,
)
from ctx_tf.modeling.factory import check_pretrained_weights
from ctx_tf.utils.errors import UserError

FILE = HubFile("test/network", "a" * 40)


def expect_error(cause):
    return pytest.raises(UserError, match=rf"^.*{cause}.*task\.model\.backbone_weights.*$")


def build_task_config(**model):
    config = schema.Task()
    config.model.override(model)
    return config


def build_resnet_tensors(block_count=2, dtype=np.float32):
    """The stem and res2 of a ResNet of basic blocks, in which every value is 2."""
    shapes = {"conv1.weight": (64, 3, 7, 7)}
    norms = ["bn1"]
    for block, index in np.ndindex(block_count, 2):
        shapes[f"layer1.{block}.conv{index + 1}.weight"] = (64, 64, 3, 3)
        norms.append(f"layer1.{block}.bn{index + 1}")
    for part in ("weight", "bias", "running_mean", "running_var"):
        shapes |= {f"{norm}.{part}": (64,) for norm in norms}
    return {name: np.full(shape, 2, dtype) for name, shape in shapes.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback that answers with `hub.status`, isolated from the user's settings."""
    body = safetensors.numpy.save(build_resnet_tensors())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(self.path)
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", '"1"')
            self.send_header("X-Repo-Commit", self.path.split("/")[-2])
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status = [], 200
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DOWNLOAD_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_SYMLINKS": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()  # Its client reads the proxy settings once.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def test_check_pretrained_weights_downloads_pinned_revision_once(hub):
    config = build_task_config(backbone={"resnet": {"model_id": 18}})
    check_pretrained_weights(config)
    revision = "bbd144b3e5565108aad885f145491d11bc6ce807"
    assert set(hub.requests) == {f"/timm/resnet18.tv_in1k/resolve/{revision}/model.safetensors"}
    hub.requests.clear()
    check_pretrained_weights(config)
    assert not hub.requests


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_download_weights_accepts_huge_timeout(hub, monkeypatch, setting):
    monkeypatch.setattr(huggingface_hub.constants, setting, 1_500_000_000)
    assert "bn1.bias" in PretrainedTensors([download_weights(FILE)])
    assert getattr(huggingface_hub.constants, setting) == 1_500_000_000


def test_download_weights_names_corrupt_cache_directory(hub):
    download_weights(FILE).write_bytes(b"")
    with expect_error("Delete .*models--test--network to download it again"):
        download_weights(FILE)


@pytest.mark.parametrize("status", [403, 404, 503])
def test_download_weights_reports_http_error_without_retries(hub, status):
    hub.status = status
    with expect_error(f"Cannot download test/network.*{status}"):
        download_weights(FILE)
    assert len(hub.requests) == 1


def test_download_weights_reports_unreachable_hub(hub):
    hub.shutdown()
    hub.server_close()
    with expect_error("Cannot download test/network"):
        download_weights(FILE)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"backbone": {"resnet": {"model_id": 10}}}, "model_id in .*got 10"),
        ({"backbone": {"resnet": {"depth_multiplier": 0.5}}}, "depth_multiplier=1; got 50 and 0.5"),
        ({"backbone": {"type": "vgg", "vgg": {"depth_multiplier": 0.5}}}, "multiplier=1; got 0.5"),
        ({"backbone": {"type": "vgg"}, "detection_head": {"type": "vgg"}}, "fc_dims=4096; got"),
    ],
)
def test_check_pretrained_weights_rejects_network_without_weights(hub, model, cause):
    with expect_error(cause):
        check_pretrained_weights(build_task_config(**model))
    assert not hub.requests


def test_check_pretrained_weights_rejects_missing_file_or_directory(path):
    for source in (path, path.parent):
        with expect_error(f"no weights file .*{source.name}"):
            check_pretrained_weights(build_task_config(backbone_weights=str(source)))


def test_check_pretrained_weights_reads_directory_unless_tensor_names_repeat(tmp_path):
    config = build_task_config(backbone_weights=str(tmp_path))
    for name in "ab":
        safetensors.numpy.save_file({name: np.ones(1)}, tmp_path / f"{name}.safetensors")
    check_pretrained_weights(config)
    safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / "c.safetensors")
    with expect_error("c.safetensors and another weights file both have a"):
        check_pretrained_weights(config)


@pytest.mark.parametrize("length", [0, 100, -1])
def test_check_pretrained_weights_rejects_truncated_file(path, length):
    path.write_bytes(safetensors.numpy.save(build_resnet_tensors())[:length])
    with expect_error("weights.safetensors is corrupt"):
        check_pretrained_weights(build_task_config(backbone_weights=str(path)))


@pytest.mark.parametrize("dtype", [np.float16, tf.bfloat16.as_numpy_dtype, np.float64])
def test_load_weights_reads_any_precision(path, dtype):
    safetensors.numpy.save_file(build_resnet_tensors(dtype=dtype), path)
    backbone = ResNet(18, last_level=2)
    load_weights([backbone], PretrainedTensors([path]))
    np.testing.assert_allclose(backbone.stages[0].conv.scale, 2 / np.sqrt(2 + 1e-5), rtol=1e-6)


@pytest.mark.parametrize(
    ("block_count", "change", "cause"),
    [
        (1, {}, "not fit the backbone: it lacks layer1.1.conv1.weight"),
        (3, {}, "not fit the backbone: it also has layer1.2"),
        (2, {"layer1.1.bn2.bias": np.ones(8)}, r"bn2.bias has the shape \(8,\), not \(64,\)"),
        (2, {"layer1.1.bn2.bias": np.full(64, np.nan)}, "bn2.bias is not finite"),
    ],
)
def test_load_weights_changes_nothing_if_file_does_not_fit(path, block_count, change, cause):
    safetensors.numpy.save_file(build_resnet_tensors(block_count) | change, path)
    backbone = ResNet(18, last_level=2)
    before = backbone.get_weights()
    with expect_error(cause):
        load_weights([backbone], PretrainedTensors([path]))
    np.testing.assert_equal(backbone.get_weights(), before)
