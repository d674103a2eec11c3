"""Load-tests `--mode=serve` with concurrent clients that mix invalid requests among valid ones.

    python tools/benchmark_server.py EXPORT IMAGES [--seconds 300] [--clients 16]

It starts its own server on a free loopback port, and compares every reply with the bare model's
outputs. The bare model gets the same files from memory, from one thread and then from two; the
faster of the two is the baseline. The clients share the machine with the server. The exit status
is 1 if a reply is wrong, or the rate or the memory misses its target.
"""

import argparse
import base64
import collections
import contextlib
import dataclasses
import http.client
import itertools
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import orjson
import psutil

from ctx_tf.serving.backends import Backend, RawOutputs, load_backend
from ctx_tf.serving.inputs import find_files
from ctx_tf.serving.server.request_queue import Limits

MAIN = Path(__file__).resolve().parents[1] / "main.py"
PREDICT_PATH = "/v1/models/detector:predict"
INVALID_FRACTION = 0.1
MIN_RATE_RATIO = 0.9
MAX_MEMORY_GROWTH = 1.1  # From the second quarter of the run to the last.
TIMEOUT_SECONDS = 120


@dataclasses.dataclass
class Case:
    kind: str
    body: bytes
    expected_status: int
    expected_outputs: RawOutputs | None = None
    expected_error: str = ""
    verified_reply: bytes | None = None  # An identical reply needs no parsing.

    def check_reply(self, status: int, reply: bytes) -> bool:
        if status != self.expected_status:
            return False
        if reply == self.verified_reply:
            return True
        document = orjson.loads(reply)
        if self.expected_outputs is None:
            return self.expected_error in document["error"]
        (outputs,) = document["predictions"]
        is_correct = outputs.keys() == self.expected_outputs.keys() and all(
            outputs[name] == expected.tolist()
            if expected.dtype == object
            else np.allclose(outputs[name], expected, atol=1e-3)
            for name, expected in self.expected_outputs.items()
        )
        if is_correct:
            self.verified_reply = reply
        return is_correct


def encode_request(*images: bytes) -> bytes:
    return orjson.dumps({"instances": [{"b64": base64.b64encode(x).decode()} for x in images]})


def create_invalid_cases(image: bytes) -> list[Case]:
    oversized_body = bytes(Limits().max_request_bytes + 1)
    return [
        Case("truncated image", encode_request(image[: len(image) // 2]), 400, None, "[0]"),
        Case("not an image", encode_request(b"text", image), 400, None, "instances[0]"),
        Case("too many pixels", encode_request(b"P5 20000 20000 255 "), 400, None, "pixels"),
        Case("truncated JSON", encode_request(image)[:-9], 400, None, "JSON"),
        Case("oversized", oversized_body, 413, None, "limit"),
    ]


def measure_bare_rate(
    backend: Backend, images: list[bytes], thread_count: int, seconds: float
) -> float:
    """Returns images a second."""
    start = time.perf_counter()
    inputs = itertools.takewhile(
        lambda _: time.perf_counter() < start + seconds, itertools.cycle(images)
    )
    with ThreadPoolExecutor(thread_count) as pool:
        results = pool.map(backend.detect_encoded, inputs, buffersize=2 * thread_count)
        image_count = sum(1 for _ in results)
    return image_count / (time.perf_counter() - start)


@contextlib.contextmanager
def start_server(export: Path) -> Iterator[tuple[psutil.Process, int]]:
    """Yields the server's process and port."""
    command = [sys.executable, "-u", str(MAIN), "--mode=serve", f"--model_dir={export}", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(r"http://127\.0\.0\.1:(\d+)", x) for x in process.stdout or ())
            if (match := next(filter(None, matches), None)) is None:
                sys.exit("The server did not start.")
            yield psutil.Process(process.pid), int(match[1])
        finally:
            process.terminate()


def run_client(
    port: int, valid_cases: list[Case], invalid_cases: list[Case], deadline: float, seed: int
) -> collections.Counter[tuple[str, bool]]:
    """Counts the replies by the request's kind and by whether they were correct."""
    generator = random.Random(seed)
    counts: collections.Counter[tuple[str, bool]] = collections.Counter()
    connection = http.client.HTTPConnection("127.0.0.1", port, TIMEOUT_SECONDS)
    with contextlib.closing(connection):
        while time.perf_counter() < deadline:
            is_invalid = generator.random() < INVALID_FRACTION
            case = generator.choice(invalid_cases if is_invalid else valid_cases)
            try:
                connection.request("POST", PREDICT_PATH, case.body)
                response = connection.getresponse()
                counts[case.kind, case.check_reply(response.status, response.read())] += 1
            except OSError, http.client.HTTPException:
                counts[case.kind, False] += 1
                connection.close()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("export", type=Path)
    parser.add_argument("images", type=Path, help="a directory of JPEG or PNG images")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=16)
    args = parser.parse_args()

    images = [path.read_bytes() for path in find_files(args.images).values()]
    backend = load_backend(args.export)
    valid_cases = [Case("valid", encode_request(x), 200, backend.detect_encoded(x)) for x in images]
    invalid_cases = create_invalid_cases(images[0])
    bare_rates = [measure_bare_rate(backend, images, count, args.seconds / 15) for count in (1, 2)]

    with start_server(args.export) as (server, port), ThreadPoolExecutor(args.clients) as pool:
        start = time.perf_counter()
        clients = [
            pool.submit(run_client, port, valid_cases, invalid_cases, start + args.seconds, seed)
            for seed in range(args.clients)
        ]
        memory_samples = []
        while wait(clients, args.seconds / 100).not_done:
            memory_samples.append(server.memory_info().rss / 2**20)
        elapsed = time.perf_counter() - start

    counts = sum((client.result() for client in clients), collections.Counter())
    for kind in sorted({kind for kind, _ in counts}):
        print(f"{kind:<16}{counts[kind, True]:>8,} correct {counts[kind, False]:>8,} wrong")
    rate = counts["valid", True] / elapsed
    ratio = rate / max(bare_rates)
    print(f"Bare model: {bare_rates[0]:.1f} images/s from one thread, {bare_rates[1]:.1f} from two")
    print(f"Server:     {rate:.1f} images/s, {ratio:.2f} of the faster rate")
    quarters = [statistics.median(part) for part in np.array_split(memory_samples, 4)]
    medians = ", ".join(f"{median:.0f}" for median in quarters)
    print(f"Memory:     {medians} MiB by quarter, {max(memory_samples):.0f} MiB at most")
    has_wrong_reply = any(not is_correct for _, is_correct in counts)
    if has_wrong_reply or ratio < MIN_RATE_RATIO or quarters[3] > MAX_MEMORY_GROWTH * quarters[1]:
        sys.exit(1)


if __name__ == "__main__":
    main()
