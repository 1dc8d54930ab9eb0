"""Bidding on iPinYou's campaign 2997, and with very many bids on a known market."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import pandas as pd

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from experiments.recording import (
    AUCTIONS,
    parser_with_data,
    record,
)

PERIODS, ROUNDS = 156, 156_000
BUDGETS, BASE_BIDS = (1969, 3938, 7877, 15_754, 31_508), (10, 15, 20, 85, 130)
TRAINING_RATE = 1386 / 312_437  # of clicks
RLB = 163.08, 224.49, 295.56, 393.61, 517.57  # Cai et al.'s policy, as expected clicks
ONE_BUDGET, CAPS = 1_229_342, (2000, 3000, 4000)


def by_period(frame: pd.DataFrame) -> pd.DataFrame:
    linear = []
    with jax.enable_x64():
        env = cb.envs.auctions(frame.pctr, frame.price)
        for budget, base in zip(BUDGETS, BASE_BIDS, strict=True):
            job: Any = policies.linear_bid(base / TRAINING_RATE), ROUNDS, [PERIODS * budget]
            linear.append(cb.run_trials(env, *job, periods=PERIODS).reward.item())
    env, budgets = cb.envs.auctions(frame.pctr, frame.price), PERIODS * np.array(BUDGETS)
    rows = pd.DataFrame([linear, RLB], ["`linear_bid`", "RLB"], [f"{x:,}" for x in BUDGETS])
    for name, policy in {"`paced_bid`": policies.paced_bid(), "`auto`": policies.auto()}.items():
        rows.loc[name] = cb.run_trials(env, policy, ROUNDS, budgets, periods=PERIODS).reward[:, 0]
    rows.loc["hindsight value"] = cb.hindsight_value(env, ROUNDS, budgets, periods=PERIODS)[:, 0]
    return rows


def with_caps(frame: pd.DataFrame) -> pd.DataFrame:
    env, job, table = cb.envs.auctions(frame.pctr, frame.price), (len(frame), [ONE_BUDGET]), {}
    for cap in CAPS:
        stated: Any = {"constraints": [cb.at_most("cost", cap, per="reward")]}
        linear = cb.run_trials(env, policies.linear_bid(cap), *job, **stated)
        auto = cb.run_trials(env, policies.auto(), *job, **stated)
        table[f"{cap:,}"] = {
            "`linear_bid(cap)`, which can never pass the cap": linear.reward.item(),
            "`auto`": auto.reward.item(),
            "`auto`'s cost of a click": f"{auto.spent.item() / auto.reward.item():,.0f}",
            "hindsight value": cb.hindsight_value(env, *job, **stated).item(),
        }
    return pd.DataFrame(table)


def with_many_bids(seed: int) -> pd.DataFrame:
    """Percent of the fluid value, for a value of 1 and P(price ≤ b) = √b."""
    prices, table = ((np.arange(100_000) + 0.5) / 100_000) ** 2, {}
    for rule in ("first_price", "second_price"):
        for n in (10, 100, 1000):
            bids = np.linspace(0.01, 1, n)
            env = cb.envs.auctions(1, prices, bids=bids, rule=rule, order="random")
            rivals = {
                "`auto`": policies.auto(),
                "`auto(oracle=bayes())`, to which bids are unrelated arms": policies.auto(
                    oracle=oracles.bayes()
                ),
                "`paced_bid`": policies.paced_bid(),
                "best fixed bid, knowing the market": policies.best_mix(env, one_arm=True),
            }
            results = cb.sweep(env, rivals, 2000, [100], 128, seed, progress=False)
            shares = (100 * results.reward / results.fluid_value).mean(["trial", "budget"])
            table[f"{rule.replace('_', ' ')}, {n} bids"] = shares.to_series()
    return pd.DataFrame(table)


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--seed", type=int, default=5000)
    options = parser.parse_args()
    frame = pd.read_csv(options.data / AUCTIONS)
    record("constraints/periods", "A period's budget", by_period(frame))
    record("constraints/caps", "Cap", with_caps(frame))
    record("constraints/many_bids", "% of Tν", with_many_bids(options.seed), "{:.1f}")


if __name__ == "__main__":
    main()
