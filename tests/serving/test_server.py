import base64
import contextlib
import gc
import http.client
import io
import json
import shutil
import socket
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import requests
import tensorflow as tf

from ctx_tf.api.prediction import serve
from ctx_tf.serving import predictor as predictor_module
from ctx_tf.serving.predictor import Predictor
from ctx_tf.serving.server import app, models, runner
from ctx_tf.serving.server.request_queue import Limits
from ctx_tf.utils.errors import UserError
from tests.serving.fakes import FixedBackend

RED, GREEN = (10, 20, 50, 70), (60, 80, 90, 120)
MODEL_PATH = "/v1/models/detector"
PREDICT_PATH = f"{MODEL_PATH}:predict"
PIXELS_REQUEST = {"signature_name": "serving_pixels", "instances": [[[[0, 0, 0]]]]}
TIMEOUT_SECONDS = 60


def send_request(port, method, path, **options):
    with requests.Session() as session:
        session.trust_env = False  # No proxy.
        url = f"http://127.0.0.1:{port}{path}"
        return session.request(method, url, timeout=TIMEOUT_SECONDS, **options)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def start_server(predictor, **limits):
    """Yields the port."""
    source = models.ModelSource(models.ServedModel.create(predictor))
    server = runner.create_server(source, Limits(**limits))
    with runner.bind_socket("127.0.0.1", 0) as server_socket, ThreadPoolExecutor(1) as pool:
        server_socket.listen()
        future = pool.submit(server.run, [server_socket])
        try:
            yield server_socket.getsockname()[1]
        finally:
            server.should_exit = True
            future.result()


@pytest.fixture(scope="module")
def port(predictor):
    with start_server(predictor, max_request_bytes=2**20, max_request_images=3) as port:
        yield port


@pytest.fixture(scope="module")
def post(port):
    return partial(send_request, port, "POST")


@pytest.fixture(scope="module")
def images(paint):
    return [paint(96, 128, RED, GREEN), paint(96, 128, green=RED)]


def encode_png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def encode_base64(data):
    return {"b64": base64.b64encode(data).decode()}


def test_predict_route_matches_saved_model_in_every_request_format(post, predictor, images):
    encoded = [encode_png(image) for image in images]
    tensors = predictor.backend.signatures["serving_default"](tf.constant(encoded))
    expected = {name: tensor.numpy() for name, tensor in tensors.items()}
    expected_names = [["red", "绿 <b>", ""], ["绿 <b>", "", ""]]
    del expected["detection_class_names"]
    for signature, name, values in [
        ("serving_default", "image_bytes", [encode_base64(data) for data in encoded]),
        ("serving_pixels", "pixels", [np.asarray(image).tolist() for image in images]),
    ]:
        for key, value in [
            ("instances", values),
            ("instances", [{name: value} for value in values]),
            ("inputs", values),
            ("inputs", {name: values}),
        ]:
            reply = post(PREDICT_PATH, json={"signature_name": signature, key: value}).json()
            if key == "instances":
                rows = reply.pop("predictions")
                outputs = {output: [row[output] for row in rows] for output in rows[0]}
            else:
                outputs = reply.pop("outputs")
            assert not reply
            assert outputs.pop("detection_class_names") == expected_names
            assert outputs.keys() == expected.keys()
            for output, array in expected.items():
                assert np.array_equal(np.array(outputs[output], array.dtype), array)


def create_pixels_request(pixels):
    return PIXELS_REQUEST | {"instances": [pixels]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xd8\xff", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="nested"),
        ([], 'either "instances" or "inputs"'),
        ({"instances": [], "inputs": []}, 'either "instances" or "inputs"'),
        ({"instances": []}, "non-empty list"),
        ({"inputs": {"other": [1]}}, "image_bytes"),
        ({"instances": [1], "signature_name": "other"}, "signature_name must be"),
        ({"instances": [1], "signature_name": [1]}, "signature_name must be"),
        ({"instances": [{"b64": 1}]}, "instances[0] must be"),
        ({"instances": [{"b64": "猫"}]}, "instances[0] is not valid Base64"),
        ({"instances": [{"b64": ""}]}, "Cannot read instances[0]"),
        ({"instances": [{"b64": ""}] * 4}, "4 images; the limit is 3"),
        ({"inputs": [encode_base64(b"P5 20000 20000 255 ")]}, "more pixels than the limit"),
        *[
            (create_pixels_request(pixels), "instances[0] must be an array")
            for pixels in [[], [[[1, 2]]], [[[1, 2, 3]], []], [[[0.5] * 3]], [[[256] * 3]], {}, "x"]
        ],
    ],
)
def test_predict_route_rejects_invalid_request(post, body, message):
    response = post(PREDICT_PATH, data=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 400
    assert message in response.json()["error"]
    assert post(PREDICT_PATH, json=PIXELS_REQUEST).ok


def test_predict_route_names_corrupt_image_of_batch(post, images):
    data = encode_png(images[0])
    instances = [encode_base64(x) for x in (data, data[:100], data)]
    response = post(PREDICT_PATH, json={"instances": instances})
    assert response.status_code == 400
    assert "instances[1]" in response.json()["error"]


def test_server_rejects_oversized_request(port, post):
    for data in (bytes(2**24), iter([bytes(2**20)] * 16)):  # With a length, and chunked.
        response = post(PREDICT_PATH, data=data, headers={"Connection": "close"})
        assert response.status_code == 413
        assert "1,048,576 bytes" in response.json()["error"]
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 60)) as connection:
        connection.request("POST", PREDICT_PATH, headers={"Content-Length": str(2**40)})
        assert connection.getresponse().status == 413


def test_server_frees_requests_without_garbage_collection(post, images):
    """The command line makes collections rare, so a reference cycle would hold a body for long."""
    padding = b"x" * 2**19  # The graph would scan zeros as 43,000 empty PNG chunks.
    valid_image = encode_png(images[0]) + padding
    cases = [
        (PREDICT_PATH, json.dumps({"instances": [encode_base64(data)]}).encode())
        for data in (valid_image, padding)
    ]
    cases += [(PREDICT_PATH, json.dumps(create_pixels_request([0.5] * 10**5)).encode())]
    cases += [(PREDICT_PATH, padding), ("/predict", padding), ("/predict", valid_image)]
    for path, body in cases:  # The first requests import modules.
        post(path, data=body)
    gc.disable()
    tracemalloc.start()
    try:
        for path, body in cases * 5:
            post(path, data=body)
        post(PREDICT_PATH, json=PIXELS_REQUEST)
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert retained_bytes < 4 * len(padding)


def test_upload_route_accepts_body_or_form(post, images):
    data = encode_png(images[0])
    reply = post("/predict", data=data).json()
    assert (reply["height"], reply["width"], reply["min_score"]) == (96, 128, 0.3)
    assert [(x["category_name"], x["bbox"]) for x in reply["detections"]] == [
        ("red", [20, 10, 50, 40])
    ]
    assert post("/predict", files={"image": ("a.png", data)}).json() == reply
    assert len(post("/predict?min_score=0.1", data=data).json()["detections"]) == 2
    for path, options, message in [
        ("/predict", {"files": {"image": ("a.png", b"text")}}, "Cannot read a.png"),
        ("/predict", {"files": {"a": data, "b": data}}, "Too many files"),
        ("/predict", {"files": {"a": (None, "text")}}, "no file"),
        ("/predict", {"headers": {"Content-Type": "multipart/form-data"}}, "Cannot parse"),
        ("/predict?min_score=nan", {"data": data}, "min_score must be in"),
        ("/predict?min_score=high", {"data": data}, "min_score must be a number"),
        ("/predict?conf=1", {"data": data}, "Unknown query parameter 'conf'"),
    ]:
        response = post(path, **options)
        assert response.status_code == 400
        assert message in response.json()["error"]


def test_server_reports_status_and_metadata(port, post):
    get = partial(send_request, port, "GET")
    assert get("/health").json() == {"status": "ok", "model_version": "1"}
    (status,) = get(f"{MODEL_PATH}/versions/1").json()["model_version_status"]
    assert (status["version"], status["state"]) == ("1", "AVAILABLE")
    metadata = get(f"{MODEL_PATH}/metadata").json()["metadata"]
    assert metadata["ctx_tf"]["classes"] == ["red", "绿 <b>"]
    assert "training_digests" not in metadata["ctx_tf"]
    signature = metadata["signature_def"]["signature_def"]["serving_default"]
    assert signature["inputs"]["image_bytes"]["dtype"] == "DT_STRING"
    dimensions = signature["outputs"]["detection_boxes"]["tensor_shape"]["dim"]
    assert [dimension["size"] for dimension in dimensions] == ["-1", "3", "4"]
    assert post(f"{MODEL_PATH}/versions/1:predict", json=PIXELS_REQUEST).ok
    for path, message in [
        ("/v1/models/other:predict", "Servable not found for request: Latest(other)"),
        (f"{MODEL_PATH}/versions/2:predict", "Specific(detector, 2)"),
        ("/absent", "Not Found"),
    ]:
        response = post(path, json=PIXELS_REQUEST)
        assert response.status_code == 404
        assert message in response.json()["error"]


def test_server_limits_queue_and_recovers(monkeypatch):
    backend, started, released = FixedBackend(), threading.Event(), threading.Event()

    def block(pixels):
        started.set()
        assert released.wait(TIMEOUT_SECONDS)
        return backend.outputs

    limits = {"max_queued_requests": 1, "max_queued_bytes": 1000, "body_timeout_seconds": 0.5}
    with start_server(Predictor(backend), **limits) as port, ThreadPoolExecutor(1) as pool:
        post = partial(send_request, port, "POST", PREDICT_PATH)
        monkeypatch.setattr(backend, "detect_pixels", block)
        blocked = pool.submit(post, json=PIXELS_REQUEST)
        assert started.wait(TIMEOUT_SECONDS)
        rejected = [post(json=PIXELS_REQUEST), post(data=bytes(990))]
        health = send_request(port, "GET", "/health")
        released.set()
        assert [(x.status_code, x.headers["Retry-After"]) for x in rejected] == [(503, "1")] * 2
        assert "1,000 bytes" in rejected[1].json()["error"]
        assert health.ok and blocked.result().ok
        assert post(data=bytes(990)).status_code == 400

        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 60)) as connection:
            connection.request("POST", PREDICT_PATH, b"{", {"Content-Length": "100"})
            assert connection.getresponse().status == 408

        monkeypatch.setattr(backend, "detect_pixels", lambda pixels: 1 / 0)
        assert "ZeroDivisionError" in post(json=PIXELS_REQUEST).json()["error"]
        monkeypatch.undo()
        assert post(json=PIXELS_REQUEST).ok


def test_serve_loads_new_version_without_dropping_requests(exported, tmp_path, monkeypatch, capsys):
    servers, create_server = [], runner.create_server

    def record_server(*arguments):
        servers.append(create_server(*arguments))
        return servers[0]

    def load_backend(directory):
        if not (directory / "saved_model.pb").exists():
            raise UserError(f"{directory} is corrupt")
        return FixedBackend([int(directory.name) / 4])

    monkeypatch.setattr(predictor_module, "load_backend", load_backend)
    monkeypatch.setattr(runner, "create_server", record_server)
    monkeypatch.setattr(models, "POLL_INTERVAL_SECONDS", 0.02)
    shutil.copytree(exported, tmp_path / "1")
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(serve, tmp_path, port=0)
        try:
            wait_until(lambda: future.done() or (servers and servers[0].started))
            host, port = servers[0].servers[0].sockets[0].getsockname()
            assert host == "127.0.0.1"

            def request_version():
                reply = send_request(port, "POST", PREDICT_PATH, json=PIXELS_REQUEST).json()
                return reply["predictions"][0]["detection_scores"][0] * 4

            shutil.copytree(exported, tmp_path / "2", ignore=shutil.ignore_patterns("*.pb"))
            wait_until(lambda: "Still serving version 1" in capsys.readouterr().out)
            assert request_version() == 1
            shutil.copy(exported / "saved_model.pb", tmp_path / "2")
            wait_until(lambda: request_version() == 2)
            assert send_request(port, "GET", "/health").json()["model_version"] == "2"
            shutil.rmtree(tmp_path / "2")
            wait_until(lambda: request_version() == 1)
        finally:
            for server in servers:
                server.should_exit = True
            future.result()


def test_serve_reports_port_in_use(exported):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        port = occupied.getsockname()[1]
        with pytest.raises(UserError, match=rf"Cannot listen on 127\.0\.0\.1, port {port}"):
            serve(exported, port=port)


@pytest.mark.parametrize("package", ["uvicorn", "python_multipart"])
def test_serve_names_missing_extra(package, tmp_path, monkeypatch):
    for module in (app, runner):
        monkeypatch.delitem(sys.modules, module.__name__)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=f"{package} is missing.* extra `serve`"):
        serve(tmp_path, port=0)
