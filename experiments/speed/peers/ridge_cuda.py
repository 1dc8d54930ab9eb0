"""Launching ridge.cu through CuPy."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from experiments.speed.common import BETA, NOISE, REG, reference_table

SOURCE = Path(__file__).with_name("ridge.cu")
THREADS = {"in_threads": 1, "in_warps": 32}  # for each trial
BLOCK, CHAINS, DEPTH = 64, 16, 16


def definitions() -> list[str]:
    features, means = reference_table()
    sizes = dict(zip(("CONTEXTS", "ARMS", "FEATURES"), features.shape, strict=True))
    sizes |= {"OUTCOMES": means.shape[2], "BLOCK": BLOCK, "CHAINS": CHAINS, "DEPTH": DEPTH}
    floats = {"BETA": f"{BETA}f", "NOISE": f"{NOISE}f", "REG": f"{REG}f"}
    names = {"CONTEXT_STREAM": "context"} | {f"NOISE_STREAM_{k}": f"noise {k}" for k in range(3)}
    streams = {key: f"{zlib.crc32(name.encode())}u" for key, name in names.items()}
    return [f"-D{key}={value}" for key, value in (sizes | floats | streams).items()]


@functools.cache
def _kernel(name: str) -> Any:
    options = "--std=c++17", "--use_fast_math", *definitions()
    return cupy.RawKernel(SOURCE.read_text(encoding="utf-8"), name, options)


def reference(name: str, horizon: int, budget: float, n: int) -> Callable[[], np.ndarray]:
    """A job that gives each trial's reward. The table is already on the card."""
    table, rewards = [*map(cupy.asarray, reference_table())], cupy.zeros(n, np.float32)
    arguments = *table, np.int32(horizon), np.float32(budget), np.int32(n), rewards

    def play() -> np.ndarray:
        _kernel(name)((-(-n * THREADS[name] // BLOCK),), (BLOCK,), arguments)
        return rewards.get()

    return play


def peak() -> tuple[Callable[[], Any], float]:
    """A job to time, and how many multiply-adds it does."""
    n_blocks, n_passes = 32 * cupy.cuda.Device().attributes["MultiProcessorCount"], 10_000
    numbers = cupy.full(2, 0.5, np.float32)

    def spin() -> np.ndarray:
        _kernel("multiply_add")((n_blocks,), (BLOCK,), (numbers, np.int32(n_passes)))
        return numbers.get()

    return spin, n_blocks * BLOCK * n_passes * CHAINS * DEPTH
