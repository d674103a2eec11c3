"""The JSON bodies of TensorFlow Serving's REST API, and of the reply to an image upload.

An invalid request raises a `UserError`.
"""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from ctx_tf.serving.backends import RawOutputs
from ctx_tf.serving.export.layout import BYTES_SIGNATURE, PIXELS_SIGNATURE
from ctx_tf.serving.server.models import ServedModel
from ctx_tf.utils.errors import UserError

MODEL_NAME = "detector"

_INPUT_NAMES = {BYTES_SIGNATURE: "image_bytes", PIXELS_SIGNATURE: "pixels"}
_DTYPE_NAMES = {"float32": "DT_FLOAT", "int32": "DT_INT32", "object": "DT_STRING"}
_MAX_QUOTED_LENGTH = 100


def answer_predict_request(model: ServedModel, body: bytes, max_images: int) -> bytes:
    """Answers in row format for "instances", and in columnar format for "inputs"."""
    images, key = _parse_predict_request(body, max_images)
    backend = model.predictor.backend
    rows = [
        _convert_outputs(
            backend.detect_encoded(image, f"{key}[{index}]")
            if isinstance(image, bytes)
            else backend.detect_pixels(image)
        )
        for index, image in enumerate(images)
    ]
    if key == "instances":
        reply: dict[str, Any] = {"predictions": rows}
    else:
        reply = {"outputs": {name: [row[name] for row in rows] for name in rows[0]}}
    return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)


def _parse_predict_request(body: bytes, max_images: int) -> tuple[list[bytes | np.ndarray], str]:
    """Returns the encoded images or pixel arrays, and the key that held them."""
    try:
        request = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise UserError(f"The request is not valid JSON: {error}.") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise UserError('The request must be a JSON object with either "instances" or "inputs".')
    signature = request.get("signature_name") or BYTES_SIGNATURE
    if not isinstance(signature, str) or signature not in _INPUT_NAMES:
        raise UserError(
            f"signature_name must be {' or '.join(_INPUT_NAMES)}; "
            f"got {signature!r:.{_MAX_QUOTED_LENGTH}}."
        )
    input_name = _INPUT_NAMES[signature]
    key = "instances" if "instances" in request else "inputs"
    values = request[key] if key == "instances" else _unwrap_input(request[key], input_name)
    if not isinstance(values, list) or not values:
        raise UserError(f'"{key}" must hold a non-empty list of values for "{input_name}".')
    if len(values) > max_images:
        raise UserError(f"The request has {len(values):,} images; the limit is {max_images}.")
    parse = _parse_encoded if signature == BYTES_SIGNATURE else _parse_pixels
    images = [
        parse(_unwrap_input(value, input_name), f"{key}[{index}]")
        for index, value in enumerate(values)
    ]
    return images, key


def _unwrap_input(value: Any, input_name: str) -> Any:
    """The name of a signature's only input is optional."""
    return value[input_name] if isinstance(value, dict) and list(value) == [input_name] else value


def _parse_encoded(value: Any, name: str) -> bytes | np.ndarray:
    if not isinstance(value, dict) or not isinstance(value.get("b64"), str):
        raise UserError(
            f'{name} must be {{"b64": "<an image file in Base64>"}}. '
            f'For pixels, set "signature_name" to "{PIXELS_SIGNATURE}".'
        )
    try:
        return base64.b64decode(value["b64"])
    except ValueError as error:
        raise UserError(f"{name} is not valid Base64: {error}.") from None


def _parse_pixels(value: Any, name: str) -> bytes | np.ndarray:
    error = UserError(f"{name} must be an array [height, width, 3] of integers from 0 to 255.")
    try:
        samples = np.array(value, np.float64)
    except TypeError, ValueError:
        raise error from None
    if samples.shape[2:] != (3,) or not ((samples >= 0) & (samples <= 255)).all():
        raise error
    pixels = samples.astype(np.uint8)
    if (pixels != samples).any():
        raise error
    return pixels


def _convert_outputs(outputs: RawOutputs) -> dict[str, Any]:
    """orjson serializes only contiguous numeric arrays of rank 1 or more."""
    return {
        name: np.ascontiguousarray(value)
        if value.ndim and value.dtype != object
        else value.tolist()
        for name, value in outputs.items()
    }


def answer_upload(model: ServedModel, encoded: bytes, name: str, min_score: float | None) -> bytes:
    """`min_score` defaults to the model's score threshold."""
    predictor = model.predictor
    min_score = predictor.score_threshold if min_score is None else min_score
    prediction = predictor.detect(encoded, min_score, name)
    reply = {
        "model_version": str(model.version),
        "height": prediction.image_size[0],
        "width": prediction.image_size[1],
        "min_score": min_score,
        "reached_limit": prediction.reached_limit,
        "detections": prediction.to_dicts(),
    }
    return orjson.dumps(reply)


def describe_status(model: ServedModel) -> dict[str, Any]:
    status = {"error_code": "OK", "error_message": ""}
    entry = {"version": str(model.version), "state": "AVAILABLE", "status": status}
    return {"model_version_status": [entry]}


def describe_metadata(model: ServedModel) -> dict[str, Any]:
    """Adds the export's own metadata under "ctx_tf"."""
    inputs = {BYTES_SIGNATURE: ("DT_STRING", [-1]), PIXELS_SIGNATURE: ("DT_UINT8", [-1, -1, -1, 3])}
    outputs = {
        name: _describe_tensor(name, _DTYPE_NAMES[value.dtype.name], [-1, *value.shape])
        for name, value in model.example_outputs.items()
    }
    signatures = {
        signature: {
            "inputs": {name: _describe_tensor(name, *inputs[signature])},
            "outputs": outputs,
            "method_name": "tensorflow/serving/predict",
        }
        for signature, name in _INPUT_NAMES.items()
    }
    export_metadata = model.predictor.backend.metadata.to_json()
    export_metadata.pop("training_digests", None)  # Large, and of no use to a client.
    return {
        "model_spec": {"name": MODEL_NAME, "signature_name": "", "version": str(model.version)},
        "metadata": {
            "signature_def": {"signature_def": signatures},
            "ctx_tf": export_metadata,
        },
    }


def _describe_tensor(name: str, dtype: str, shape: Sequence[int]) -> dict[str, Any]:
    dimensions = [{"size": str(size), "name": ""} for size in shape]
    tensor_shape = {"dim": dimensions, "unknown_rank": False}
    return {"dtype": dtype, "tensor_shape": tensor_shape, "name": f"{name}:0"}
