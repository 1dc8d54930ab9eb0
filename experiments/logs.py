"""How often `evaluate` covers the truth, on logs drawn from a full table; and its time."""

from __future__ import annotations

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import machine, side_by_side

import cbwk_jax as cb

HORIZON, BUDGETS = 500, [0.2, 2.0]
COLUMNS = {"arm": "model", "reward": "quality", "costs": "cost_usd"}
FEATURES = ["task", "prompt_chars", "prompt_digits"]


def drawn_log(table: pd.DataFrame, n: int, is_skewed: bool, seed: int) -> pd.DataFrame:
    """The skewed logger favours the cheapest model on short prompts, and the next on long ones."""
    random, table = np.random.RandomState(seed), table.sort_values(["prompt", "model"])
    prompts, by_price = random.randint(len(table) // 4, size=n), table.groupby("model").cost_usd
    chances, ranks = np.full((n, 4), 0.25), by_price.mean().rank().to_numpy(int) - 1
    if is_skewed:
        is_long = (table.prompt_chars > table.prompt_chars.median()).to_numpy()[4 * prompts, None]
        chances = np.where(is_long, [0.15, 0.6, 0.2, 0.05], [0.7, 0.15, 0.1, 0.05])[:, ranks]
    arms = (chances.cumsum(axis=1)[:, :-1] < random.rand(n, 1)).sum(axis=1)
    log = table.iloc[4 * prompts + arms].reset_index(drop=True)
    return log.assign(probability=chances[np.arange(n), arms])


def coverage(table: pd.DataFrame, n_logs: int, n_rows: int, seed: int) -> None:
    env = cb.envs.from_frame(
        table, context="prompt", features=FEATURES, shared_context=True, **COLUMNS
    )
    policies = {"auto": cb.policies.auto()} | {x: cb.policies.fixed(x) for x in env.spec.arm_names}
    runs = (cb.run_trials(env, x, HORIZON, BUDGETS, 20_000, seed) for x in policies.values())
    truth, found = np.concatenate([np.asarray(x.reward, float).mean(axis=1) for x in runs]), []
    for logger, i in np.ndindex(2, n_logs):
        log = drawn_log(table, n_rows, bool(logger), seed + i)
        log = cb.read_log(log, features=FEATURES, **COLUMNS)
        for method in ("replay", "doubly_robust"):
            with warnings.catch_warnings(action="ignore"):
                own = cb.evaluate(log, policies, HORIZON, BUDGETS, method=method, seed=i)
            covers = (own.reward_low <= truth) & (truth <= own.reward_high)
            measures = {
                "truth": truth,
                "answered": own.reward.notna(),
                "covered": covers.where(own.reward.notna()).astype(float),
                "width": (own.reward_high - own.reward_low) / truth,
                "error": own.reward / truth - 1,
            }
            names = {"method": method, "logger": ("uniform", "skewed")[logger]}
            found.append(own[["policy", "budget"]].assign(**names, **measures))
    cells = pd.concat(found).groupby(["method", "logger", "policy", "budget"])
    print(cells.mean().assign(widest=cells.width.max()).round(3).to_string())


def growth(table: pd.DataFrame, seed: int) -> None:
    policies = {"replay": cb.policies.auto(), "doubly_robust": cb.policies.fixed(0)}
    with tempfile.TemporaryDirectory() as folder:
        paths = {n: Path(folder, f"{n}.csv") for n in (10**5, 10**6)}
        for n, path in paths.items():
            drawn_log(table, n, False, seed).to_csv(path, index=False)
        for method, policy in policies.items():
            job = partial(cb.evaluate, policies={"": policy}, horizon=HORIZON, budgets=BUDGETS[:1])
            job = partial(job, method=method, features=FEATURES, **COLUMNS)
            times = side_by_side({n: partial(job, path) for n, path in paths.items()}, 3)
            tenth, whole = (x["seconds"] for x in times.values())
            print(f"{method}: {tenth:.2f} s and {whole:.2f} s, {whole / tenth:.1f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="llm-routing.csv")
    parser.add_argument("--growth", action="store_true", help="time a million rows instead")
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--rows", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=7000)
    options = parser.parse_args()
    table = pd.read_csv(options.table)
    if options.growth:
        print(machine())
        growth(table, options.seed)
    else:
        coverage(table, options.logs, options.rows, options.seed)


if __name__ == "__main__":
    main()
