"""How many cores this process may use, and sharing work among them."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any


def _quotas(membership: Path, mounts: Path) -> Iterator[float]:
    """The limits, in cores, of this process's control groups and of those above them."""
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controller, and keeps both numbers in one file.
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for level in (Path(group), *Path(group).parents):
            folder = mounts / controllers / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # no file, or "max"
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield quota / period


def usable_cores(
    membership: Path = Path("/proc/self/cgroup"), mounts: Path = Path("/sys/fs/cgroup")
) -> int:
    """Linux alone can say what a job was given, as under Slurm, taskset or Docker."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    limits = [len(os.sched_getaffinity(0))]
    with contextlib.suppress(OSError):
        limits += map(math.ceil, _quotas(membership, mounts))
    return min(limits)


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
