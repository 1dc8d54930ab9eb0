"""First-price markets of `paced_bid`s, beside Numba loops of the same rule."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import numpy as np

import cbwk_jax as cb
from experiments.quality.markets import BUDGET, HORIZON, lognormal_values, market_of
from experiments.recording import record
from experiments.speed.common import side_by_side
from experiments.speed.peers import market_numba

OURS = "**`run_trials`**"


def compare(n_bidders: int, n: int, repeats: int) -> dict[str, dict[str, Any]]:
    values, paced = lognormal_values(n_bidders), cb.policies.paced_bid()
    env = market_of(values, paced, "first_price")
    value, cost = map(float, env.spec.scales)

    def ours() -> np.ndarray:
        trials = cb.run_trials(env, paced, HORIZON, [BUDGET], n)
        return np.c_[trials.reward[0], trials.rivals.reward[0]][:, None]

    same = values, HORIZON, BUDGET, value / cost, (BUDGET * cost) ** -0.5, n
    jobs = {
        OURS: ours,
        "Numba, a trial at a time": partial(market_numba.plain, *same),
        "Numba, trials in vectors": partial(market_numba.side_by_side, *same),
    }
    runs = side_by_side(jobs, repeats)
    return {
        f"{n_bidders} bidders: {name}": {
            "Million bids a second": f"{n * n_bidders * HORIZON / run['seconds'] / 1e6:.0f}",
            "Its time over ours": run["seconds"] / runs[OURS]["seconds"],
            "A bidder's mean reward": f"{run['result'][:, 0].mean():,.0f}",
        }
        for name, run in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2048, help="a multiple of 128")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    rows = compare(5, options.trials, options.repeats) | compare(
        20, options.trials, options.repeats
    )
    record("markets/speed", "Program", rows)


if __name__ == "__main__":
    main()
