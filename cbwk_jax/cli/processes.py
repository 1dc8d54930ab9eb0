"""Sharing the drawing of figures among cores. Matplotlib holds the interpreter's lock."""

from __future__ import annotations

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence

from cbwk_jax.core.machine import usable_cores

Task = Callable[[], None]


def _quietly(tasks: Sequence[Task]) -> None:
    try:
        for task in tasks:
            task()
    except BaseException:  # the parent meets it again, and reports it
        sys.exit(1)


def in_processes(tasks: Sequence[Task], sizes: Sequence[int]) -> None:
    """Tasks that write files and call no JAX. Only Linux forks safely, so elsewhere they queue."""
    n = max(min(usable_cores(), len(tasks)), 1) if sys.platform == "linux" else 1
    shares, loads = [list[Task]() for _ in range(n)], [0] * n
    for i in sorted(range(len(tasks)), key=lambda i: -sizes[i]):
        least = loads.index(min(loads))
        shares[least].append(tasks[i])
        loads[least] += sizes[i]
    helpers = [
        multiprocessing.get_context("fork").Process(target=_quietly, args=[share])
        for share in shares[1:]
    ]
    with warnings.catch_warnings(action="ignore"):  # of JAX's threads, which are idle now
        for helper in helpers:
            helper.start()
    for task in shares[0]:
        task()
    for helper, share in zip(helpers, shares[1:], strict=True):
        helper.join()
        for task in share if helper.exitcode else ():
            task()
