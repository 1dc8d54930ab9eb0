"""The reference job, side by side with every installed peer (`pip install '.[peers]'`)."""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from experiments.recording import (
    record,
)
from experiments.speed.common import (
    LASTING_RATE,
    MULTIPLY_ADDS,
    reference_job,
    reference_table,
    side_by_side,
)
from experiments.speed.peers import libraries, ridge_numpy

OURS, NO_BUDGET, RATE = "**`run_trials`**", ", with no budget", "Million rounds a second"


def check_reward(name: str, rewards: np.ndarray, expected: np.ndarray) -> None:
    error = expected.std() * np.sqrt(1 / len(rewards) + 1 / len(expected))
    if abs(rewards.mean() - expected.mean()) > 4 * error:
        raise SystemExit(f"{name} earns {rewards.mean():.1f}, and cbwk-jax {expected.mean():.1f}")


def main() -> None:
    import cbwk_jax as cb
    from cbwk_jax.core.machine import usable_cores
    from experiments.speed.peers.peak import peak

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1024)
    parser.add_argument("--horizon", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    cores = usable_cores()
    n, horizon, budget = options.trials, options.horizon, LASTING_RATE * options.horizon
    (env, policy), table = reference_job(), reference_table()
    greedy = cb.policies.greedy(policy.learner.oracle)

    paced = {
        "NumPy, a trial at a time": partial(ridge_numpy.loop, *table, horizon, n=4),
        "NumPy, batched": partial(ridge_numpy.batched, *table, horizon, n=n),
    }
    if importlib.util.find_spec("numba"):
        from experiments.speed.peers import ridge_numba

        paced["Numba, plain loops"] = partial(ridge_numba.plain, *table, horizon, n=n)
        paced["Numba, tuned"] = partial(ridge_numba.tuned(*table), horizon, n=n)
    jobs = {OURS: lambda: cb.run_trials(env, policy, horizon, [budget], n).reward[0]}
    jobs['`engine="scan"`'] = lambda: cb.run_trials(
        env, policy, horizon, [budget], n, engine="scan"
    ).reward[0]
    jobs |= {name: partial(job, budget) for name, job in paced.items()}
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"))
    share = partial(ridge_numpy.batched, *table, horizon, budget, n // cores)
    jobs["NumPy, batched, a process per core"] = lambda: np.hstack(
        list(pool.map(share, range(cores)))
    )
    jobs[OURS + NO_BUDGET] = lambda: cb.run_trials(
        env, greedy, horizon, [1], n, stop="never"
    ).reward[0]
    if importlib.util.find_spec("vowpalwabbit"):
        jobs["Vowpal Wabbit" + NO_BUDGET] = partial(libraries.vowpal_wabbit, *table, horizon)
    if importlib.util.find_spec("mabwiser"):
        jobs["MABWiser" + NO_BUDGET] = partial(libraries.mabwiser, *table, horizon)
    jobs["peak"], multiply_adds = peak()
    with pool:
        runs = side_by_side(jobs, options.repeats)
    limit = multiply_adds / runs.pop("peak")["seconds"] / MULTIPLY_ADDS

    table = {"the limit that multiply-adds set": {RATE: f"{limit / 1e6:.3g}"}}
    for name, run in runs.items():
        ours = runs[OURS + NO_BUDGET * name.endswith(NO_BUDGET)]
        rewards, expected = np.asarray(run["result"]), np.asarray(ours["result"])
        rate = len(rewards) * horizon / run["seconds"]
        lead = n * horizon / ours["seconds"] / rate
        table[name] = {
            RATE: f"{rate / 1e6:.3g}",
            "Our lead": "" if run is ours else f"{lead:,.{int(lead < 20)}f}x",
            "Share of the limit": f"{rate / limit:.0%}" * (rate > limit / 200),
            "Mean reward": rewards.mean(),
        }
        if "Vowpal" not in name:  # it has no LinUCB, so its reward is another algorithm's
            check_reward(name, rewards, expected)

    # The timed budget never binds, so check the pacing too, on one that does.
    tight = 0.45 * horizon
    expected = np.asarray(cb.run_trials(env, policy, horizon, [tight], n).reward[0])
    for name, job in paced.items():
        check_reward(f"{name}, at a tight budget,", job(tight), expected)
    record("speed/simulators", "Program", table, "{:,.0f}")


if __name__ == "__main__":
    main()
