"""The jobs of docs/gpu.md on each engine, and the reference job beside hand-written CUDA.

Run it from the checkout's root: `python -m experiments.benchmark_gpu`. The peer needs CuPy.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import cbwk_jax as cb
from experiments.speed.common import MULTIPLY_ADDS, machine, reference_job, side_by_side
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


def compare(name: str, job: GpuJob, engines: list[str], repeats: int) -> list[str]:
    """Print a row for each engine and peer. It returns those that earn another reward."""
    from experiments.speed.peers import ridge_cuda

    calls = {engine: on_engine(engine, job) for engine in engines}
    if job.make is reference_job:
        given = job.horizon, job.rate * job.horizon, job.n_trials
        calls |= {f"CUDA, {x}": ridge_cuda.reference(x, *given) for x in ridge_cuda.THREADS}
    runs, wrong = side_by_side(calls, repeats), []
    first = runs[engines[0]]
    for played, run in runs.items():
        rate, rewards = job.n_trials * job.horizon / run["seconds"] / 1e6, run["result"]
        print(
            f"| {name} | {played} | {rate:.1f} | {first['seconds'] / run['seconds']:.2f} "
            f"| {run['compile']:.1f} | {rewards.mean():.2f} |",
            flush=True,
        )
        # The draws are the same, so only rounding and the near ties that it flips may differ.
        gaps = rewards.astype(float) - first["result"]
        if not abs(gaps.mean()) <= 4 * gaps.std() / np.sqrt(len(gaps)) + 1e-5 * job.horizon:
            wrong.append(f"{played} on {name}")
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument("--engines", nargs="+", choices=["scan", "auto", "kernel"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.set_defaults(engines=["scan", "auto"])
    options = parser.parse_args()
    if jax.default_backend() != "gpu":
        raise SystemExit("JAX sees no GPU. experiments/benchmark.py is for a CPU.")
    from experiments.speed.peers.ridge_cuda import peak

    spin, multiply_adds = peak()
    limit = multiply_adds / side_by_side({"peak": spin}, options.repeats)["peak"]["seconds"]
    print(f"{machine()}; cbwk-jax {cb.__version__}")
    print(f"Multiply-adds allow {limit / MULTIPLY_ADDS / 1e6:.0f} M reference rounds/s.")
    print(f"| Job | Played by | M rounds/s | Over {options.engines[0]} | Compiling, s | Reward |")
    wrong = []
    for name in options.jobs:
        wrong += compare(name, JOBS[name], options.engines, options.repeats)
    if wrong:
        raise SystemExit(f"These earn another reward: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
