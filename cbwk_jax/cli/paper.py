"""Run the AUPD paper's experiment: its Figure 1, and a table."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

from cbwk_jax import data, envs, oracles, plots, policies
from cbwk_jax.analysis.summaries import compare, summary
from cbwk_jax.cli import output
from cbwk_jax.cli.options import add_units
from cbwk_jax.core import checks
from cbwk_jax.engine.ledger import STOPS
from cbwk_jax.runners.choice import ENGINES
from cbwk_jax.sweeps.sweep import sweep
from cbwk_jax.types import Policy

STAND_IN = "GENERATED STAND-IN data, not MSLR"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, help="an MSLR file or zip; without it, a generated stand-in")
    add("--out", type=Path, required=True, help="the folder for summary.csv and figure1")
    add("--overwrite", action="store_true", help="replace earlier results")
    add("--engine", choices=ENGINES, default="auto", help="auto takes the kernel where it pays")
    output.add_format(parser)

    add = parser.add_argument_group("as in the paper").add_argument
    add("--arms", type=int, default=20, help="documents per query")
    add("--horizon", type=int, default=5000, help="rounds")
    add("--budgets", type=float, nargs="+", default=[100, 600, 1000], help="a panel each")
    add("--trials", type=int, default=50, help="per policy and budget")
    add("--v-scale", type=float, default=0.1, help="AUPD's V over b*sqrt(T)")

    add = parser.add_argument_group("where the paper is silent").add_argument
    add("--seed", type=int, default=0, help="of all draws")
    add("--stop", choices=STOPS, default="paper", help="the stopping rule")
    add_units(add, "raw")
    add("--noise", type=float, default=0.05, help="standard deviation of observations")
    add(
        "--reward-bonus",
        type=float,
        default=0.0,
        help="adds this/sqrt(n) to the trees' value",
    )
    add("--cost-width", type=float, default=0.1, help="a cost is an arm's mean - this/sqrt(n)")
    add("--trees", type=int, default=30, help="per forest")
    add("--depth", type=int, default=4, help="of each tree")
    add("--bins", type=int, default=16, help="per feature")
    add("--candidates", type=int, default=16, help="features that each tree weighs")
    add("--first-refit", type=int, default=32, help="rows at the first fit")
    add("--refit-growth", type=float, default=2.0, help="growth of the rows between fits")
    add("--square-z", type=float, help="SquareCBwK's Z; None is T/B")
    add("--square-step", type=float, help="SquareCBwK's step; None is 2 ln 2/sqrt(T)")


def table_2_gamma(horizon: int) -> float:
    """γ = 0.1√(T/U), with U = √(T ln T)."""
    return 0.1 * math.sqrt(horizon / math.sqrt(horizon * math.log(horizon)))


def paper_policies(options: argparse.Namespace) -> dict[str, Policy]:
    """The three policies with Table 2's parameters, which are `pgd_adaptive`'s defaults."""
    trees = oracles.boosted_trees(
        n_trees=options.trees,
        depth=options.depth,
        n_bins=options.bins,
        n_candidates=options.candidates,
        bonus=checks.number("--reward-bonus", options.reward_bonus, at_least=0).item(),
        first_refit=options.first_refit,
        growth=options.refit_growth,
        prior=0,
    )
    width = checks.number("--cost-width", options.cost_width, at_least=0).item()
    means = oracles.arm_mean(width=width, prior=0)
    gamma = table_2_gamma(checks.count("--horizon", options.horizon, at_least=2))
    shared: Any = {"cost_oracle": means, "units": "raw"}
    chosen = {
        "aupd": policies.aupd(trees, v_scale=options.v_scale, **shared),
        "pgd_adaptive": policies.pgd_adaptive(trees, **shared),
        "square_cbwk": policies.square_cbwk(
            trees, gamma=gamma, z=options.square_z, step=options.square_step, **shared
        ),
    }
    if options.units == "raw":
        return chosen
    return {name: policies.in_unit_ranges(policy) for name, policy in chosen.items()}


def main(options: argparse.Namespace) -> None:
    chosen = paper_policies(options)
    checks.array("--budgets", options.budgets, above=0)
    checks.count("--trials", options.trials)
    checks.count("--arms", options.arms)
    checks.word("--seed", options.seed)
    checks.number("--noise", options.noise, at_least=0)
    files = "summary.csv", f"figure1.{options.format}"
    output.claim(options.out, files, options.overwrite)

    if options.data is None:
        queries, note = data.ranking_stand_in(n_arms=options.arms), STAND_IN
    else:
        queries = data.read_ranking(options.data, options.arms)
        note = f"{options.data.name}, {len(queries.labels):,} queries"
    env = envs.ranking(queries, noise=options.noise, scale=False)
    del queries
    print(f"Data: {note}", flush=True)
    results = sweep(
        env,
        chosen,
        options.horizon,
        options.budgets,
        options.trials,
        options.seed,
        stop=options.stop,
        engine=options.engine,
        note=note,
    )

    table = summary(results)
    output.print_table(table)
    print("\nReward less AUPD's, on the same draws")
    output.print_table(compare(results, baseline="aupd"))
    options.out.mkdir(parents=True, exist_ok=True)
    output.write_table(table.assign(data=note), options.out / files[0])
    output.write_panels(
        results, [output.each(plots.reward, results, "budget")], options.out / files[1]
    )
    print(f"Wrote {' and '.join(files)} in {options.out}; intervals and bands are 95%.")
