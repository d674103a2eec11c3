"""The server's routes, as an ASGI application. Every error is {"error": message}."""

import traceback
from collections.abc import AsyncGenerator
from functools import partial
from http import HTTPStatus

import python_multipart  # noqa: F401  # Starlette would miss it only at the first form upload.
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ctx_tf.serving.server import protocol
from ctx_tf.serving.server.models import ModelSource, ServedModel
from ctx_tf.serving.server.request_queue import Limits, RequestQueue, drain_unread_bodies
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError


def create_app(source: ModelSource, limits: Limits) -> ASGIApp:
    queue = RequestQueue(limits)

    def get_model(request: Request) -> ServedModel:
        model, name = source.model, request.path_params["name"]
        version = request.path_params.get("version")
        if name != protocol.MODEL_NAME or version not in (None, str(model.version)):
            servable = f"Latest({name})" if version is None else f"Specific({name}, {version})"
            raise HTTPException(HTTPStatus.NOT_FOUND, f"Servable not found for request: {servable}")
        return model

    async def get_health(request: Request) -> Response:
        return JSONResponse({"status": "ok", "model_version": str(source.model.version)})

    async def get_status(request: Request) -> Response:
        return JSONResponse(protocol.describe_status(get_model(request)))

    async def get_metadata(request: Request) -> Response:
        return JSONResponse(protocol.describe_metadata(get_model(request)))

    async def post_predict(request: Request) -> Response:
        model = get_model(request)
        async with queue.read_body(request) as body:
            job = partial(protocol.answer_predict_request, model, body, limits.max_request_images)
            return Response(await queue.run_job(request, job), media_type="application/json")

    async def post_upload(request: Request) -> Response:
        min_score = _parse_min_score(request)
        async with queue.read_body(request) as body:
            encoded, name = await _extract_upload(request, body)
            job = partial(protocol.answer_upload, source.model, encoded, name, min_score)
            return Response(await queue.run_job(request, job), media_type="application/json")

    routes = [Route("/health", get_health), Route("/predict", post_upload, methods=["POST"])]
    for model_path in ("/v1/models/{name}/versions/{version}", "/v1/models/{name}"):
        routes += [
            Route(f"{model_path}:predict", post_predict, methods=["POST"]),
            Route(f"{model_path}/metadata", get_metadata),
            Route(model_path, get_status),
        ]
    handlers = dict.fromkeys([ClientDisconnect, HTTPException, UserError, Exception], _handle_error)
    return drain_unread_bodies(Starlette(routes=routes, exception_handlers=handlers))


def _parse_min_score(request: Request) -> float | None:
    if unknown_names := request.query_params.keys() - {"min_score"}:
        raise UserError(f"Unknown query parameter {min(unknown_names)!r}. Only min_score is known.")
    text = request.query_params.get("min_score")
    try:
        return None if text is None else float(text)
    except ValueError:
        raise UserError(f"min_score must be a number; got {text!r}.") from None


async def _extract_upload(request: Request, body: bytes) -> tuple[bytes, str]:
    """Returns the image and its name: the one file of a multipart form, or else the body."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return body, "the request's body"

    async def stream_body() -> AsyncGenerator[bytes]:
        yield body

    try:
        form = await MultiPartParser(request.headers, stream_body(), max_files=1).parse()
    except (MultiPartException, ValueError) as error:
        raise UserError(f"Cannot parse the form: {error}") from None
    try:
        file = next((x for _, x in form.multi_items() if isinstance(x, UploadFile)), None)
        if file is None:
            raise UserError("The form has no file.")
        return await file.read(), file.filename or "the uploaded file"
    finally:
        await form.close()


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, UserError | ClientDisconnect):
        return JSONResponse({"error": str(error)}, HTTPStatus.BAD_REQUEST)
    logger.error("".join(traceback.format_exception(error)).rstrip())
    message = f"Internal error: {type(error).__name__}. The server's log has the details."
    return JSONResponse({"error": message}, HTTPStatus.INTERNAL_SERVER_ERROR)
