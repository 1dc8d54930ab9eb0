"""Network revenue management on Topaloglu's (2009) test problems, beside his published figures."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np

import cbwk_jax as cb
from cbwk_jax.core.intervals import half_width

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the three instances")
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=7)
    options = parser.parse_args()
    exact = cb.oracles.exact()
    for name, published in PUBLISHED.items():
        env, horizon, seats = network(options.folder / f"{name}.txt")
        job = env, horizon, [seats], options.trials, options.seed
        print(f"{name}: published {published}")
        print(f"  fluid value {cb.fluid_value(*job, stop='skip').mean():.1f}")
        print(f"  hindsight value {cb.hindsight_value(*job, stop='skip').mean():.0f}")
        for label, policy in {
            "accept what fits": cb.policies.fixed(0),
            "bid prices": cb.policies.resolving(exact, forecast=env, every=40, bid_prices=True),
            "every=10": cb.policies.resolving(exact, forecast=env, every=10),
            "default": cb.policies.resolving(exact, forecast=env),
        }.items():
            revenue = np.asarray(cb.run_trials(env, policy, *job[1:], stop="skip").reward[0], float)
            half = half_width(revenue.std(ddof=1), len(revenue))
            print(f"  {label} {revenue.mean():.0f} ± {half:.0f}", flush=True)


if __name__ == "__main__":
    main()
