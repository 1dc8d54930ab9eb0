"""Shuffled second-price replays of `paced_bid`, beside Numba loops of the same rule."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import cbwk_jax as cb
from experiments.recording import (
    AUCTIONS,
    parser_with_data,
    record,
)
from experiments.speed.common import side_by_side
from experiments.speed.peers import bidder_numba

BUDGET = 1_229_342


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--trials", type=int, default=1024, help="a multiple of 16")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    rows = np.ascontiguousarray(pd.read_csv(options.data / AUCTIONS)[["pctr", "price"]], np.float32)
    env, n = cb.envs.auctions(*rows.T, order="shuffled"), options.trials
    value, cost = map(float, env.spec.scales)

    def ours() -> Any:
        trials = cb.run_trials(env, cb.policies.paced_bid(), len(rows), [BUDGET], n)
        return np.c_[trials.reward[0], trials.spent[0]], trials.pulls

    same = rows, BUDGET, value / cost, (BUDGET * cost) ** -0.5, n
    jobs = {
        "**`run_trials`**": ours,
        "Numba, a trial at a time": partial(bidder_numba.plain, *same),
        "Numba, 16 trials in a vector": partial(bidder_numba.side_by_side, *same),
    }
    runs = side_by_side(jobs, options.repeats)
    table, our_time = {}, runs["**`run_trials`**"]["seconds"]
    for name, run in runs.items():
        table[name] = {
            "Million rounds a second": f"{n * len(rows) / run['seconds'] / 1e6:.0f}",
            "Its time over ours": run["seconds"] / our_time,
            "Mean reward": run["result"][0][:, 0].mean(),
        }
    record("speed/bidding", "Program", table)


if __name__ == "__main__":
    main()
