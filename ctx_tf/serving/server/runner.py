"""Binds the server's socket and runs the application on it."""

import os
import socket
from collections.abc import Callable

import uvicorn

from ctx_tf.serving.server.app import create_app
from ctx_tf.serving.server.models import ModelSource
from ctx_tf.serving.server.protocol import MODEL_NAME
from ctx_tf.serving.server.request_queue import Limits
from ctx_tf.utils.console import logger
from ctx_tf.utils.errors import UserError

_SHUTDOWN_TIMEOUT_SECONDS = 30
_MAX_PORT = 65535


def run_server(load_source: Callable[[], ModelSource], host: str, port: int) -> None:
    """Serves until SIGINT or SIGTERM. A port in use is reported before the model is loaded."""
    with bind_socket(host, port) as server_socket:
        source = load_source()
        server = create_server(source, Limits())
        server_socket.listen()
        address, port = server_socket.getsockname()[:2]
        authority = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
        url = f"http://{authority}/v1/models/{MODEL_NAME}"
        logger.info(f"Serving version {source.model.version} at {url}")
        with source.watch():
            server.run([server_socket])


def create_server(source: ModelSource, limits: Limits) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(source, limits),
        lifespan="off",
        ws="none",
        log_config=None,  # Leaves the host's logging configuration alone.
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def bind_socket(host: str, port: int) -> socket.socket:
    """Port 0 selects a free port."""
    if not 0 <= port <= _MAX_PORT:
        raise UserError(f"port must be in [0, {_MAX_PORT}]; got {port}.")
    server_socket = None
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, socket_type, protocol, _, address = addresses[0]
        server_socket = socket.socket(family, socket_type, protocol)
        if os.name == "posix":  # On Windows, this option would allow two servers on one port.
            server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server_socket.bind(address)
    except (OSError, UnicodeError) as error:
        if server_socket:
            server_socket.close()
        cause = getattr(error, "strerror", error)
        raise UserError(f"Cannot listen on {host}, port {port}: {cause}.") from error
    return server_socket
