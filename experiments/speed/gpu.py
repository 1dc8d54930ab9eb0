"""Each job on each engine, and the reference job beside hand-written CUDA, which needs CuPy."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import cbwk_jax as cb
from experiments.recording import (
    record,
)
from experiments.speed.common import MULTIPLY_ADDS, reference_job, side_by_side
from experiments.speed.gpu_jobs import JOBS, GpuJob

SWEEP_FROM = 2048  # trials; a user with fewer calls `run_trials`


def on_engine(engine: str, job: GpuJob) -> Callable[[], np.ndarray]:
    """A whole call, as a user makes it, which gives each trial's reward."""
    env, policy = job.make()
    given = job.horizon, [job.rate * job.horizon], job.n_trials
    options: dict[str, Any] = {"engine": engine, "devices": jax.devices()[:1]}
    if job.n_trials < SWEEP_FROM:
        play: Any = partial(cb.run_trials, env, policy, *given, **options)
    else:
        options |= {"regret": job.regret, "progress": False}
        play = partial(cb.sweep, env, {"policy": policy}, *given, **options)
    return lambda: np.ravel(play().reward)


def compare(name: str, job: GpuJob, engines: list[str], repeats: int) -> dict[str, float]:
    """Million rounds a second, for each engine and peer. All must earn the same reward."""
    from experiments.speed.peers import ridge_cuda

    calls = {engine: on_engine(engine, job) for engine in engines}
    if job.make is reference_job:
        given = job.horizon, job.rate * job.horizon, job.n_trials
        calls |= {f"CUDA, {x}": ridge_cuda.reference(x, *given) for x in ridge_cuda.THREADS}
    runs, rates = side_by_side(calls, repeats), {}
    first = runs[engines[0]]
    for played, run in runs.items():
        rates[played], rewards = job.n_trials * job.horizon / run["seconds"] / 1e6, run["result"]
        print(f"{name}, {played}: {rates[played]:.1f}", flush=True)
        # The draws are the same, so only rounding and the near ties that it flips may differ.
        gaps = rewards.astype(float) - first["result"]
        if not abs(gaps.mean()) <= 4 * gaps.std() / np.sqrt(len(gaps)) + 1e-5 * job.horizon:
            raise SystemExit(f"{played} earns another reward than {engines[0]} on {name}")
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument("--engines", nargs="+", choices=["scan", "auto", "kernel"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.set_defaults(engines=["scan", "auto"])
    options = parser.parse_args()
    if jax.default_backend() != "gpu":
        raise SystemExit("JAX sees no GPU. experiments.speed.simulators is for a CPU.")
    from experiments.speed.peers.ridge_cuda import peak

    spin, multiply_adds = peak()
    limit = multiply_adds / side_by_side({"peak": spin}, options.repeats)["peak"]["seconds"]
    table = {x: compare(x, JOBS[x], options.engines, options.repeats) for x in options.jobs}
    table["the limit that multiply-adds set for the reference job"] = {
        options.engines[-1]: limit / MULTIPLY_ADDS / 1e6
    }
    record("gpu/speed", "Million rounds a second", table, "{:,.1f}")


if __name__ == "__main__":
    main()
