"""Shuffled second-price replays of `paced_bid`, beside Numba loops of the same rule."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from experiments.speed.common import machine, side_by_side
from experiments.speed.peers import bidder_numba

import cbwk_jax as cb

BUDGET = 1_229_342


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="auctions, with the columns pctr and price")
    parser.add_argument("--trials", type=int, default=1024, help="a multiple of 16")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    rows = np.ascontiguousarray(pd.read_csv(options.file)[["pctr", "price"]], np.float32)
    env, n = cb.envs.auctions(*rows.T, order="shuffled"), options.trials
    value, cost = map(float, env.spec.scales)

    def ours() -> Any:
        trials = cb.run_trials(env, cb.policies.paced_bid(), len(rows), [BUDGET], n)
        return np.c_[trials.reward[0], trials.spent[0]], trials.pulls

    same = rows, BUDGET, value / cost, (BUDGET * cost) ** -0.5, n
    jobs = {
        "cbwk-jax": ours,
        "Numba, a trial at a time": partial(bidder_numba.plain, *same),
        "Numba, 16 trials in a vector": partial(bidder_numba.side_by_side, *same),
    }
    runs = side_by_side(jobs, options.repeats)
    print(machine())
    for name, run in runs.items():
        (reward, spent), seconds = run["result"][0].mean(axis=0), run["seconds"]
        print(
            f"{name}: {seconds:.3f} s, {n * len(rows) / seconds / 1e6:.0f} million a second, "
            f"{seconds / runs['cbwk-jax']['seconds']:.2f} of our time; "
            f"reward {reward:.2f}, spent {spent:.0f}"
        )


if __name__ == "__main__":
    main()
