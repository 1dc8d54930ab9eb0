"""Network revenue management on Topaloglu's (2009) test problems, beside his published figures."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import cbwk_jax as cb
from experiments.recording import (
    parser_with_data,
    record,
    with_interval,
)

# The linear program's bound, and the revenues of its bid prices, of the randomized program's and
# of the Lagrangian relaxation's. Each revenue is a mean of 100 runs.
PUBLISHED = {
    "rm_200_4_1.0_4.0": (21_531, 19_367, 19_634, 20_018),
    "rm_200_4_1.2_8.0": (32_922, 27_238, 29_413, 30_852),
    "rm_200_5_1.2_4.0": (21_263, 18_619, 19_253, 19_818),
}


def network(path: Path) -> tuple[Any, int, np.ndarray]:
    """The world, its horizon and the legs' seats. A context is an itinerary."""
    text = re.sub(r"#.*|\[.*?\]", "", path.read_text())
    horizon, legs, trips, demand = (
        np.array(block.split(), float) for block in re.split(r"\n\s*\n", text.strip())
    )
    legs, trips = legs[1:].reshape(-1, 3), trips[1:].reshape(-1, 4)
    # Every leg joins a spoke to the hub, which is 0.
    leaves = (trips[:, :1] == legs[:, 0]) & (legs[:, 0] > 0)
    arrives = (trips[:, 1:2] == legs[:, 1]) & (legs[:, 1] > 0)
    env = cb.envs.table(
        np.eye(len(trips))[:, None],
        trips[:, 3:],
        (leaves | arrives)[:, None],
        weights=demand.reshape(-1, 1 + len(trips))[:, 1:],
        null_arm=True,
    )
    return env, int(horizon.item()), legs[:, 2]


def trained_rule(env: Any, horizon: int, seats: np.ndarray, seed: int) -> Any:
    """What `tune` finds in 5 × 10⁷ rounds, from the rule's default weights."""
    zeros, make = np.zeros(len(seats)), partial(cb.policies.log_linear, cb.oracles.exact())
    space = cb.space(make, level=zeros, slope=zeros + 1, trend=zeros)
    tuned = cb.tune(space, n_trials=5 * 10**7 // horizon)
    return tuned.fit(env, horizon, seats, stop="skip", seed=seed, progress=False).policy


def revenues(path: Path, n: int, seed: int) -> dict[str, Any]:
    env, horizon, seats = network(path)
    job, exact = (horizon, [seats], n, seed), cb.oracles.exact()
    bound, bid_prices, randomized, lagrangian = PUBLISHED[path.stem]

    def earned(policy: Any, n_trials: int = n) -> str:
        trials = cb.run_trials(env, policy, horizon, [seats], n_trials, seed, stop="skip")
        return with_interval(trials.reward, 0)

    return {
        "published: the linear program's bound": bound,
        "`fluid_value`": float(cb.fluid_value(env, *job, stop="skip").mean()),
        "`hindsight_value`": with_interval(cb.hindsight_value(env, *job, stop="skip"), 0),
        "**`log_linear`, trained**": earned(trained_rule(env, horizon, seats, seed), 10 * n),
        "published: Lagrangian relaxation": lagrangian,
        "**`resolving(forecast=env)`**": earned(cb.policies.resolving(exact, forecast=env)),
        "`log_linear`, untrained": earned(cb.policies.log_linear(exact), 10 * n),
        "published: randomized program": randomized,
        "`every=40, bid_prices=True`": earned(
            cb.policies.resolving(exact, forecast=env, every=40, bid_prices=True)
        ),
        "published: the same bid prices": bid_prices,
        "accept whatever fits": earned(cb.policies.fixed(0)),
    }


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument(
        "--trials", type=int, default=2000, help="log_linear plays ten times as many"
    )
    parser.add_argument("--seed", type=int, default=7)
    options = parser.parse_args()
    table = {
        name: revenues(options.data / "airline" / f"{name}.txt", options.trials, options.seed)
        for name in PUBLISHED
    }
    record("worlds/airline", "Revenue", pd.DataFrame(table), "{:,.0f}")


if __name__ == "__main__":
    main()
