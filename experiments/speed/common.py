"""What the benchmarks share: the reference job, and timing side by side."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from typing import Any

import numpy as np

NOISE, BETA, REG = 0.1, 0.3, 1.0
LASTING_RATE = 0.6  # a budget per round that every trial of the reference job stays within
MULTIPLY_ADDS = 4512  # in a round of the reference job


def reference_table(
    n_arms: int = 20, n_features: int = 16, n_resources: int = 2
) -> tuple[np.ndarray, np.ndarray]:
    """Features `[1000, A, d]` and linear means `[1000, A, 1 + K]`."""
    random = np.random.RandomState(0)
    features = random.dirichlet([0.3] * n_features, (1000, n_arms))
    means = features @ random.uniform(size=(n_features, 1 + n_resources))
    return features.astype(np.float32), means.astype(np.float32)


def reference_job(**shape: int) -> tuple[Any, Any]:
    """The environment and the policy."""
    import cbwk_jax as cb

    features, means = reference_table(**shape)
    env = cb.envs.table(
        features, means[..., 0], means[..., 1:], noise=NOISE, reward_range=(0, 1), cost_range=(0, 1)
    )
    # `commits.py` also calls this in commits that had only the textbook forms.
    raw: Any = {"units": "raw"} if "units" in inspect.signature(cb.oracles.ridge).parameters else {}
    start: Any = {"prior": 0} if raw else {}
    return env, cb.policies.aupd(cb.oracles.ridge(beta=BETA, reg=REG, **raw, **start), **raw)


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def side_by_side(jobs: dict[Any, Callable[[], Any]], repeats: int) -> dict[Any, dict[str, Any]]:
    """Take turns, so that a noisy machine slows all alike. The first turn also compiles."""
    first = {name: timed(job) for name, job in jobs.items()}
    turns = [{name: timed(job)[0] for name, job in jobs.items()} for _ in range(repeats)]
    seconds = {name: float(np.median([turn[name] for turn in turns])) for name in jobs}
    return {
        name: {"seconds": seconds[name], "compile": max(cold - seconds[name], 0), "result": result}
        for name, (cold, result) in first.items()
    }


def peak_memory_mb() -> float:
    """This process's own peak. `getrusage` would count that of the process that started it."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
