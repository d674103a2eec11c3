"""Runs an implementation in its own process, which is suspended between calls."""

import contextlib
import importlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from tools.baselines.job import Job

_REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


class Sample(NamedTuple):
    """The measurements of one call."""

    seconds: float
    result: Any
    peak_megabytes: float


class Worker:
    def __init__(self, process: subprocess.Popen[bytes], log_file: IO[str]) -> None:
        self._process = process
        self._log_file = log_file

    def run_workload(self, *arguments: Any) -> Sample:
        process = self._process
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        try:
            _send_message(arguments, process.stdin)
            sample = Sample(*pickle.load(process.stdout))
        except BrokenPipeError, EOFError:
            status = process.wait()
            self._log_file.seek(0)
            sys.exit(f"{self._log_file.read()}\n{process.args!r} exited with status {status}.")
        # A suspended process can neither prefetch nor spin its threads while another is timed.
        process.send_signal(signal.SIGSTOP)
        return sample


@contextlib.contextmanager
def start_worker(
    python: str, implementation: str, function_name: str, job: Job
) -> Iterator[Worker]:
    """Calls `function_name` of the module `implementation`. The first workload waits for that.

    The worker inherits the CPU kernels that importing ctx_tf chose, which also suit `stock`.
    """
    environment = os.environ | {"PYTHONPATH": str(_REPOSITORY_ROOT), "CUDA_VISIBLE_DEVICES": ""}
    command = [python, "-m", __name__, implementation, function_name]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment) as process,
    ):
        try:
            assert process.stdin
            _send_message(job, process.stdin)
            yield Worker(process, log)
        finally:
            process.kill()


def _send_message(message: Any, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _read_peak_megabytes() -> float:
    # getrusage would report the parent's peak if that is higher.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _serve_requests(implementation: str, function_name: str) -> None:
    reply_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    job = pickle.load(sys.stdin.buffer)
    module = importlib.import_module(f"tools.baselines.{implementation}")
    workload = getattr(module, function_name)(job)
    while True:
        arguments = pickle.load(sys.stdin.buffer)
        start = time.perf_counter()
        result = workload(*arguments)
        _send_message((time.perf_counter() - start, result, _read_peak_megabytes()), reply_pipe)


if __name__ == "__main__":
    _serve_requests(*sys.argv[1:])
