"""The doctor's steps. Each returns its findings or raises, and `command.py` runs it."""

from __future__ import annotations

import json
import platform
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cbwk_jax import envs, invariants, oracles, policies
from cbwk_jax.cli.doctor import in_float64
from cbwk_jax.core.machine import device_memory, free_memory, usable_cores
from cbwk_jax.engine.job import Job, Rules, checked_job
from cbwk_jax.kernel import GpuKernel
from cbwk_jax.kernel.cpu import native
from cbwk_jax.kernel.gpu.layouts import GROUPS
from cbwk_jax.runners import devices as placing
from cbwk_jax.runners.choice import Runner, choose_runner
from cbwk_jax.runners.cpu.stages import threads_for
from cbwk_jax.runners.run_trials import run_trials
from cbwk_jax.runners.scan.blocks import ScanConfig
from cbwk_jax.sweeps.batches import versions
from cbwk_jax.sweeps.reducing import play_reduced
from cbwk_jax.sweeps.sweep import load, sweep
from cbwk_jax.types import Environment, Policy

Findings = dict[str, Any]
HORIZON, N_TRIALS = 2000, 1024
BUDGET = 0.6 * HORIZON  # every trial stays within it
_FILLS_A_CARD = 2**16
_BLOCKS = {True: (16, 128, 512), False: (2**12, 2**15, 2**16 - 256)}  # on a CPU, or not


def reference_job() -> tuple[Environment, Policy]:
    """The job that all figures for speed refer to: the textbook's AUPD with `ridge`.

    Its table has 1000 contexts, 20 arms, 16 features and 2 resources.
    """
    random = np.random.RandomState(0)
    features = random.dirichlet([0.3] * 16, (1000, 20))
    means = features @ random.uniform(size=(16, 3))
    env = envs.table(
        features, means[..., 0], means[..., 1:], noise=0.1, reward_range=(0, 1), cost_range=(0, 1)
    )
    return env, policies.aupd(oracles.ridge(units="raw", prior=0), units="raw")


def _runner(engine: str, n_trials: int = N_TRIALS) -> tuple[Runner, Job]:
    env, policy = reference_job()
    job = checked_job(env, HORIZON, [BUDGET], n_trials, 0, 0)
    where = placing.choose_devices(None, job.n_trials)
    return choose_runner(engine, job, policy, Rules(HORIZON, "strict"), where), job


def _layout(n_trials: int) -> str:
    return _runner("kernel", n_trials)[0].config.kernel.layout


def setup() -> Findings:
    runner, cards = _runner("auto")[0], filter(None, map(device_memory, jax.local_devices()))
    found = {
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "engine": runner.engine,
        "threads": threads_for(runner.bytes_per_trial) if runner.stages else usable_cores(),
        "free_gb": round(free_memory() / 1e9, 1),
        "free_gb_on_cards": [round(free / 1e9, 1) for _, free in cards],
        "versions": {"python": platform.python_version()} | versions(),
        "backend": " ".join(jax.devices()[0].client.platform_version.split()),
        "engines": ["scan", "kernel"],
    }
    try:
        if _runner("kernel")[0].stages:
            found["processor"] = f"{native.host().processor}, {native.host().vectors.lanes} lanes"
        else:
            sizes = N_TRIALS, _FILLS_A_CARD * jax.device_count()
            found["layout"] = {f"{n} trials": _layout(n) for n in sizes}
    except ValueError as error:
        found |= {"engines": ["scan"], "no_kernel": str(error)}
    return found


def _replayed(env: Any, policy: Any, engine: str) -> float:
    trials = run_trials(env, policy, 200, [60], 64, trace=True, engine=engine)
    invariants.check(trials)
    worst = 0.0
    for trial in (0, 31, 32, 63):
        for name, error in in_float64.errors(env, policy, trials, 0, trial).items():
            if not error <= 1:
                raise RuntimeError(f"trial {trial}'s {name} is off by {error:.3g} tolerances")
            worst = max(worst, error)
    return round(worst, 4)


def check(engine: str) -> Findings:
    return {"worst_error_in_tolerances": _replayed(*reference_job(), engine)}


def _refitting_job() -> tuple[Any, Any]:
    trees = oracles.boosted_trees(n_trees=2, depth=2, n_bins=4)
    env = envs.linear(n_arms=4, n_features=3, n_resources=2, null_arm=True)
    return env, policies.paced(trees, cost_oracle=oracles.ridge())


def check_refits(engine: str) -> Findings:
    return {"worst_error_in_tolerances": _replayed(*_refitting_job(), engine)}


def _timed(call: Callable[[], Any], n_trials: int) -> Findings:
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - began)
    rate = n_trials * HORIZON / statistics.median(seconds[1:]) / 1e6
    return {"million_rounds_per_s": round(rate, 2), "first_call_s": round(seconds[0], 1)}


def speed(engine: str) -> Findings:
    env, policy = reference_job()
    call = partial(run_trials, env, policy, HORIZON, [BUDGET], N_TRIALS, engine=engine)
    found = {f"run_trials of {N_TRIALS}": _timed(call, N_TRIALS)}
    if not placing.on_cpu(jax.devices()):
        n, options = _FILLS_A_CARD * jax.device_count(), {"regret": False, "progress": False}
        many = partial(sweep, env, {"aupd": policy}, HORIZON, [BUDGET], n, engine=engine, **options)  # type: ignore[arg-type]
        found[f"sweep of {n}"] = _timed(many, n)
    return found


def blocks(engine: str) -> Findings:
    sizes = _BLOCKS[placing.on_cpu(jax.devices())]
    runner, job = _runner(engine, sizes[-1] * jax.device_count())
    if runner.stages:
        return {"note": "on a CPU the kernel has no size of block to set"}
    config = runner.config
    configs = {f"{size} runs": config._replace(block=size) for size in sizes}
    for group in GROUPS if config.kernel else ():
        kernel = GpuKernel(config.kernel.program, config.kernel.shared, group)
        configs[f"{config.block} runs, {kernel.layout}"] = config._replace(kernel=kernel)
    found: Findings = {"default": f"{config.block} runs"}
    rewards: set[bytes] = set()

    def play(config: ScanConfig) -> None:
        batch = play_reduced(replace(runner, config=config), job, job.n_trials, None)
        rewards.add(batch["reward"].tobytes())

    for name, config in configs.items():
        found[name] = _timed(partial(play, config), job.n_trials)
        if config.kernel and len(rewards) > 1:
            raise RuntimeError(f"the kernel gave other bits in blocks of {name}")
    return found


def _stored_sweep(engine: str, folder: str) -> Any:
    env, policy = _refitting_job()
    options: Any = {"batch_size": 64, "progress": False, "engine": engine}
    return sweep(env, {"paced": policy}, 200, [15, 60], 192, out=folder, **options)


def store(engine: str, folder: str) -> Findings:
    return {"mean_regret": round(float(_stored_sweep(engine, folder).regret.mean()), 3)}


def resume(engine: str, folder: str) -> Findings:
    """Delete and replay all but the first batch that `store` wrote, and demand the same bits."""
    unbroken = load(folder)
    for path in sorted(Path(folder).glob("trials-*"))[1:]:
        path.unlink()
    resumed = _stored_sweep(engine, folder)
    if other := [name for name in unbroken if not unbroken[name].equals(resumed[name])]:
        raise RuntimeError(f"another process gave other bits in {', '.join(map(str, other))}")
    return {"bit_for_bit": True}


STEPS: dict[str, Callable[..., Findings]] = {
    step.__name__: step for step in (setup, check, check_refits, speed, blocks, store, resume)
}


if __name__ == "__main__":
    print(json.dumps(STEPS[sys.argv[1]](*sys.argv[2:])))
