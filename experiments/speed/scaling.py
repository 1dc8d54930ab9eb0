"""How the time and memory of `sweep` grow on the reference job, what early stops save, and
what the fluid value costs.

Each size runs in a process of its own, so that its peak memory is its own (Linux only).
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tqdm import tqdm

import cbwk_jax as cb
from experiments.recording import (
    record,
)
from experiments.speed.common import (
    LASTING_RATE,
    peak_memory_mb,
    reference_job,
    side_by_side,
    timed,
)

SIZES = {
    "reference": {},
    "10x trials": {"n_trials": 5120},
    "10x rounds": {"horizon": 20_000},
    "4x arms": {"n_arms": 80},
    "4x features": {"n_features": 64},
    "4x resources": {"n_resources": 8},
}


def run_sweep(n_trials: int = 512, horizon: int = 2000, **shape: int) -> float:
    env, policy = reference_job(**shape)
    # No trial stops, so that every size does all of its work.
    cb.sweep(
        env,
        {"aupd": policy},
        horizon,
        [LASTING_RATE * horizon],
        n_trials,
        stop="never",
        progress=False,
    )
    return peak_memory_mb()


def growth(repeats: int) -> None:
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in SIZES}
        jobs = {n: lambda n=n: pools[n].submit(run_sweep, **SIZES[n]).result() for n in SIZES}
        runs = side_by_side(jobs, repeats)
    base = runs["reference"]
    table = {
        name: {
            "Time": f"{run['seconds'] / base['seconds']:.1f}x",
            "Peak memory": f"{run['result'] / base['result']:.2f}x",
        }
        for name, run in runs.items()
        if run is not base
    }
    first = {"Time": f"{base['seconds']:.2f} s", "Peak memory": f"{base['result']:.0f} MB"}
    record("speed/growth", "`sweep` with", {"512 trials": first} | table | early_stop(repeats))


def early_stop(repeats: int) -> dict[str, dict[str, str]]:
    env, policy = reference_job()
    jobs = {
        b: partial(cb.run_trials, env, policy, 2000, [b], 512) for b in (2000 * LASTING_RATE, 55)
    }
    whole, short = side_by_side(jobs, repeats).values()
    share = short["seconds"] / whole["seconds"]
    name = f"a budget that stops all trials by round {short['result'].rounds.max()} (`run_trials`)"
    return {name: {"Time": f"{share:.2f}x"}}


def fluid(repeats: int) -> None:
    envs = {k: cb.envs.linear(null_arm=True, n_resources=k) for k in (2, 5, 10, 20)}
    jobs = {k: partial(cb.fluid_value, env, 2000, [45, 300, 600], 256) for k, env in envs.items()}
    runs = side_by_side(jobs, repeats)
    table = {str(k): {"Seconds": run["seconds"]} for k, run in runs.items()}
    record("speed/fluid", "Resources", table)


def million() -> None:
    """`run_trials` is timed between the sweep's batches, so both meet the same noise."""
    env, policy = reference_job()
    job = (1000, [1000 * LASTING_RATE])
    direct = partial(cb.run_trials, env, policy, *job, 4096)
    direct()
    samples, update = [], tqdm.update

    def sample_and_update(bar: tqdm, n: int) -> None:
        if bar.n // 50_000 < (bar.n + n) // 50_000:
            samples.append(timed(direct)[0])
        update(bar, n)

    tqdm.update = sample_and_update
    with tempfile.TemporaryDirectory() as out:
        seconds, _ = timed(lambda: cb.sweep(env, {"aupd": policy}, *job, 1_000_000, out=out))
    seconds -= sum(samples)
    share = (1e6 / seconds) / (4096 * len(samples) / sum(samples))
    row = {"Seconds": seconds, "Peak MB": peak_memory_mb(), "Of `run_trials`' rate": f"{share:.0%}"}
    record("speed/million", "A stored sweep", {"a million trials of 1,000 rounds": row}, "{:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--million", action="store_true", help="run the million-trial sweep instead"
    )
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.million:
        million()
    else:
        growth(options.repeats)
        fluid(options.repeats)
