"""`tune` on grids of 64 points, beside a search of every point on all of the same trials."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

import cbwk_jax as cb
from cbwk_jax.sweeps import tuning
from experiments.recording import (
    record,
)

HORIZON, BUDGETS, TRIALS = 2000, (45, 300, 600), 128
WIDTHS = (0, 0.01, 0.03, 0.06, 0.1, 0.2, 0.3, 1)
GRIDS = {
    "aupd": cb.grid(
        lambda beta, v: cb.policies.aupd(
            cb.oracles.ridge(beta=beta, units="raw", prior=0), v_scale=v
        ),
        beta=WIDTHS,
        v=np.geomspace(0.03, 30, 8),
    ),
    "pgd": cb.grid(
        lambda beta, step: cb.policies.pgd(
            cb.oracles.ridge(beta=beta, units="raw", prior=0), step=step, margin=0
        ),
        beta=WIDTHS,
        step=np.geomspace(0.003, 1, 8),
    ),
}


def compared(env: Any, grid: Any, seed: int) -> list[tuple[float, float]]:
    """For each budget: the race's loss in standard errors, and its share of the rounds."""
    job = {"horizon": HORIZON, "budgets": BUDGETS, "seed": seed}
    tried = [
        replace(
            cb.run_trials(env, policy, **job, n_trials=TRIALS, first_trial=tuning.FIRST_TRIAL),
            curve=None,
        )
        for _, policy in grid.points
    ]
    rewards, rounds = (np.stack([getattr(t, x) for t in tried], 1) for x in ("reward", "rounds"))
    fluid = np.asarray(cb.fluid_value(env, **job, n_trials=1024))
    found = []
    for i in range(len(BUDGETS)):
        played = []

        def play(points: Any, start: int, stop: int, i: int = i, played: Any = played) -> Any:
            played.append(rounds[i, points, start:stop].sum())
            return rewards[i, points, start:stop].astype(float)

        picks = tuning.race(play, len(tried), TRIALS), rewards[i].mean(axis=1).argmax()
        raced, full = (
            fluid[i] - cb.run_trials(env, grid.points[p][1], **job, n_trials=1024).reward[i]
            for p in picks
        )
        error = full.std() / TRIALS**0.5
        found.append((float((raced - full).mean() / error), sum(played) / rounds[i].sum()))
    return found


def main() -> None:
    envs = [cb.envs.linear(null_arm=True), cb.envs.linear(noise="bernoulli"), cb.envs.pricing()]
    cells = [cell for env in envs for grid in GRIDS.values() for cell in compared(env, grid, 3000)]
    losses, shares = np.transpose(cells)
    found = {
        "cells in which it picks the same point": f"{(losses == 0).sum()} of {len(cells)}",
        "its greatest loss on fresh trials, in standard errors": f"{losses.max():.1f}",
        "its share of the rounds": f"{shares.min():.0%} to {shares.max():.0%}",
    }
    record("ablations/tuning", "`tune`, beside a full search", pd.DataFrame({"Measured": found}))


if __name__ == "__main__":
    main()
