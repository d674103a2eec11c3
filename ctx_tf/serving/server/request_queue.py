"""Bounds the memory and the concurrency of the requests that the server accepts."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ctx_tf.serving.predictor import MAX_CONCURRENT_IMAGES

_DRAIN_TIMEOUT_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Limits:
    max_request_bytes: int = 64 * 2**20
    max_request_images: int = 64
    max_queued_requests: int = 64  # Those that are running included.
    max_queued_bytes: int = 512 * 2**20  # Bodies that are still arriving included.
    body_timeout_seconds: float = 60


class RequestQueue:
    """Only the event loop's thread uses an instance, so its counters need no lock."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._request_count = 0
        self._byte_count = 0
        self._worker_semaphore = asyncio.Semaphore(MAX_CONCURRENT_IMAGES)

    @contextlib.asynccontextmanager
    async def read_body(self, request: Request) -> AsyncIterator[bytes]:
        """The body counts toward `max_queued_bytes` until the block ends."""
        limits = self._limits
        self._check_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            try:
                async with asyncio.timeout(limits.body_timeout_seconds):
                    async for chunk in request.stream():
                        chunks.append(chunk)
                        size += len(chunk)
                        self._byte_count += len(chunk)
                        self._check_size(size)
                        if self._byte_count > limits.max_queued_bytes:
                            raise _create_overload_error(f"{limits.max_queued_bytes:,} bytes")
            except TimeoutError:
                message = f"The request's body took over {limits.body_timeout_seconds} seconds."
                raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message) from None
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            chunks.clear()  # A traceback may outlive the request.
            self._byte_count -= size

    async def run_job(self, request: Request, job: Callable[[], bytes]) -> bytes:
        """Runs `job` on a worker thread, in order of arrival, unless its client has left."""
        if self._request_count >= self._limits.max_queued_requests:
            raise _create_overload_error(f"{self._limits.max_queued_requests} requests")
        self._request_count += 1
        try:
            async with self._worker_semaphore:
                if await request.is_disconnected():
                    raise ClientDisconnect
                return await asyncio.to_thread(job)
        finally:
            self._request_count -= 1

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.max_request_bytes):
            message = f"The request is larger than the limit of {limit:,} bytes."
            raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)


def _create_overload_error(limit: str) -> HTTPException:
    message = f"The queue is at its limit of {limit}. Retry later."
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message, {"Retry-After": "1"})


def drain_unread_bodies(app: ASGIApp) -> ASGIApp:
    """Discards the rest of a rejected request after its reply is sent.

    Closing the connection during an upload resets it, and the client never sees the reply.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = True

        async def receive_message() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_message(message: Message) -> None:
            if message["type"] == "http.response.body" and has_unread_body:
                await send({**message, "more_body": True})
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                        while has_unread_body:
                            await receive_message()
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, receive_message, send_message)

    return handle_request
