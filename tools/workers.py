"""Starts Python commands as child processes, alone or as the workers of a loopback cluster."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[1]


@contextlib.contextmanager
def start_python(arguments: Sequence[str], **environment: str) -> Iterator[subprocess.Popen]:
    """Runs Python in the project's root, with its output piped. The block's end kills it."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=PROJECT_ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | environment,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def start_workers(arguments: Sequence[str], worker_count: int) -> Iterator[list[subprocess.Popen]]:
    """Runs the same command once for each worker, each with its own TF_CONFIG."""
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(worker_count)
        ]
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]}
    tf_configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        for index in range(worker_count)
    ]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                start_python(arguments, TF_CONFIG=config if worker_count > 1 else "")
            )
            for config in tf_configs
        ]
