"""Ordered maps over a thread pool, with a bounded number of results in memory.

Threads suffice because the codecs release the GIL, and forking under TensorFlow is unsafe.
"""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ctx_tf.utils.console import create_progress_bar

_MAX_THREADS = 8


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, buffer_size: int
) -> Generator[Result]:
    """Yields results in input order. At most `buffer_size` are running or waiting."""
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=buffer_size)


def map_with_progress[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], title: str
) -> Generator[Result]:
    """As `map_in_threads` on every core, with a progress bar."""
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS)
    with create_progress_bar() as bar:
        task = bar.add_task(title, total=len(items))
        for result in map_in_threads(function, items, thread_count, 4 * thread_count):
            yield result
            bar.advance(task)
