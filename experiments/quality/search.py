"""Searching a space with `tune`'s defaults, beside the best point of a grid of about 500."""

from __future__ import annotations

import argparse
import time
from typing import Any
from unittest import mock

import numpy as np

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies
from cbwk_jax.runners.choice import Runner
from experiments.recording import listed, record

HORIZON, ROUNDS, HELD_OUT, FINALISTS = 500, 10**6, 4096, 16


def queue_rule(v_scale: float, beta: float, reg: float) -> Any:
    return policies.aupd(oracles.ridge(beta=beta, reg=reg), v_scale=v_scale)


def dual_descent(step: float, margin: float, beta: float, reg: float) -> Any:
    return policies.pgd(oracles.ridge(beta=beta, reg=reg), step=step, margin=margin)


# Each parameter's ends, and its number of points in the grid.
FAMILIES = {
    "`aupd`": (queue_rule, {"v_scale": (0.03, 10, 8), "beta": (0.01, 3, 8), "reg": (0.01, 10, 8)}),
    "`pgd`": (
        dual_descent,
        {
            "step": (0.003, 1, 5),
            "margin": (0.001, 0.1, 4),
            "beta": (0.01, 3, 5),
            "reg": (0.01, 10, 5),
        },
    ),
}


def worlds() -> dict[str, tuple[Any, float]]:
    return {
        "`linear`, B = 22": (envs.linear(null_arm=True), 22),
        "3 resources, B = 100": (envs.linear(null_arm=True, n_resources=3), 100),
        "`pricing`, B = 100": (envs.pricing(), 100),
    }


def held_out(env: Any, budget: float, policy: Any, seed: int) -> float:
    return float(cb.run_trials(env, policy, HORIZON, [budget], HELD_OUT, seed).reward.mean())


def best_of_grid(env: Any, budget: float, make: Any, axes: dict[str, Any], seed: int) -> float:
    """The last choice is made on the held-out trials themselves, which favours the grid."""
    grid = cb.grid(make, **{name: np.geomspace(*axis) for name, axis in axes.items()})
    results = cb.sweep(
        env, {"grid": grid}, HORIZON, [budget], 128, seed, regret=False, progress=False
    )
    finalists = np.argsort(-results.reward.mean(["budget", "trial"]).values)[:FINALISTS]
    return max(held_out(env, budget, grid.points[i][1], seed) for i in finalists)


def tuned(make: Any, axes: dict[str, Any]) -> Any:
    ranges = {name: cb.log_range(*axis[:2]) for name, axis in axes.items()}
    return cb.tune(cb.space(make, **ranges), n_trials=ROUNDS // HORIZON)


def share_in_simulation(search: Any, *job: Any) -> float:
    """The median share of a generation's time that is spent in its call of the engine."""
    times, play = [], Runner.play

    def timed(*args: Any) -> Any:
        start, outcome = time.perf_counter(), play(*args)
        times.append((start, time.perf_counter()))
        return outcome

    with mock.patch.object(Runner, "play", timed):
        search.fit(*job, progress=False)
    starts, ends = np.transpose(times)
    return float(np.median((ends - starts)[1:] / np.diff(ends)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=8000)
    seed, rows = parser.parse_args().seed, {}
    for family, (make, axes) in FAMILIES.items():
        for world, (env, budget) in worlds().items():
            best, search = best_of_grid(env, budget, make, axes, seed), tuned(make, axes)
            fits = [
                search.fit(env, HORIZON, budget, seed=seed + i, progress=False) for i in range(5)
            ]
            found = np.array([held_out(env, budget, fit.policy, seed) for fit in fits])
            start = held_out(env, budget, search.grid.points[0][1], seed)
            mix = held_out(env, budget, policies.best_mix(env), seed)
            rows[f"{family} on {world}"] = {
                "The grid's best": f"{best:.1f}",
                "Five searches, % over it": listed(100 * (found / best - 1), "{:+.2f}"),
                "Their start": listed(100 * (start / best - 1), "{:+.1f}"),
                "Best fixed mix": listed(100 * (mix / best - 1), "{:+.1f}"),
                "Time in simulation": f"{share_in_simulation(search, env, HORIZON, budget):.0%}",
            }
    record("ablations/search", "Cell", rows)


if __name__ == "__main__":
    main()
