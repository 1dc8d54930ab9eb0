"""The most multiply-adds that this machine can do: a loop of nothing else, on every core."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cbwk_jax.core.machine import usable_cores
from cbwk_jax.kernel.cpu import native
from cbwk_jax.kernel.rendering.ir import Value, Writer

PASSES = 100_000_000


def peak() -> tuple[Callable[[], None], float]:
    """A job to time, and how many multiply-adds it does."""
    (lanes, registers, *_), w, cores = native.host().vectors, Writer(), usable_cores()
    x = w.spread(w.do("load float, ptr %numbers", "float"), lanes)
    firsts = [
        w.do(f"load volatile {x.type}, ptr %numbers", "float", lanes) for _ in range(registers - 4)
    ]
    with w.count(Value("%n", "i64"), firsts) as loop:
        loop.next = [w.apply("fma", "f", x, x, total) for total in loop.values[1:]]
    for total in loop.values[1:]:
        w.do(f"store volatile {total}, ptr %numbers")
    code = native.machine_code(
        w.function("@work", "ptr %numbers, i64 %n, ptr %unused"), native.host()
    )
    function, pool = native.load(code), ThreadPoolExecutor(cores)

    def spin(_: int) -> None:
        numbers = np.full(4 * lanes, 1e-3, np.float32)
        function(numbers.ctypes.data + -numbers.ctypes.data % (4 * lanes), PASSES, 0)

    return lambda: [*pool.map(spin, range(cores))], cores * PASSES * len(firsts) * lanes
