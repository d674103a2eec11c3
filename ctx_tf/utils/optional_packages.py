"""Installation advice for the packages that `pip install ctx-tf` does not bring."""

import contextlib
from collections.abc import Iterator

from ctx_tf.utils.errors import UserError

_EXTRA_ADVICE = "Install the extra `{0}`. In a clone of ctx-tf, run: pip install '.[{0}]'"
_GARDEN_ADVICE = "Install the Model Garden: pip install --no-deps tf-models-official==2.20.0"
_ADVICE_BY_PACKAGE = {
    **dict.fromkeys(["official", "orbit"], _GARDEN_ADVICE),
    **dict.fromkeys(["onnx", "onnxruntime", "tf2onnx"], _EXTRA_ADVICE.format("onnx")),
    **dict.fromkeys(
        ["orjson", "python_multipart", "starlette", "uvicorn"], _EXTRA_ADVICE.format("serve")
    ),
    "supervision": "Run: pip install supervision",
}


@contextlib.contextmanager
def translate_missing_packages() -> Iterator[None]:
    """Turns a failed import of an optional package into a `UserError` with its install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        if package not in _ADVICE_BY_PACKAGE:
            raise
        advice = _ADVICE_BY_PACKAGE[package]
        raise UserError(f"The package {package} is missing. {advice}") from error
