"""Sharing work among threads."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any


def in_threads(
    worker: Callable[[threading.Event], Callable[[Any], None]], tasks: Sequence[Any], n_threads: int
) -> None:
    """Each thread calls `worker(cancelled)` once, and gives tasks to the function that it gets.

    The caller only waits, so Ctrl-C reaches it at once; long tasks should then stop too.
    With no threads, the caller does the work.
    """
    cancelled, waiting = threading.Event(), collections.deque(tasks)

    def serve() -> None:
        work = worker(cancelled)
        while not cancelled.is_set():
            try:
                task = waiting.popleft()
            except IndexError:
                return
            work(task)

    if not n_threads:
        return serve()
    pool = ThreadPoolExecutor(n_threads, "cbwk")
    try:
        futures = [pool.submit(serve) for _ in tasks[:n_threads]]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
    finally:
        cancelled.set()
        pool.shutdown(wait=False)
