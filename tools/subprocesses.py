"""Runs each job in a new process, because TensorFlow keeps the memory of the graphs it ran."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

from ctx_tf.cli.native_log import redirect_native_log


def run_in_subprocess[Result](job: Callable[[], Result], thread_count: int = 0) -> Result:
    """`thread_count` limits TensorFlow's thread pools. With 0, they use all the cores."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_run_job, job, thread_count).result()


def run_in_subprocesses(jobs: Iterable[Callable[[], object]], max_concurrency: int) -> None:
    """Concurrent jobs share the cores equally. No job starts after one has failed."""
    core_count = os.process_cpu_count() or 1
    thread_count = 0 if max_concurrency == 1 else max(core_count // max_concurrency, 1)
    has_failed = threading.Event()

    def run_unless_failed(job: Callable[[], object]) -> None:
        try:
            if not has_failed.is_set():
                run_in_subprocess(job, thread_count)
        except BaseException:
            has_failed.set()
            raise

    with ThreadPoolExecutor(max_concurrency) as executor:
        list(executor.map(run_unless_failed, jobs))


def _run_job[Result](job: Callable[[], Result], thread_count: int) -> Result:
    if thread_count:
        for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
            os.environ[name] = str(thread_count)
    with redirect_native_log():
        return job()
