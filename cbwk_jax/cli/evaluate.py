"""Estimate from a log of choices what policies would have earned and spent."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from cbwk_jax.cli import options as shared
from cbwk_jax.cli import output
from cbwk_jax.core.lazy import pd
from cbwk_jax.core.protocols.constraints import USUALLY
from cbwk_jax.data.logs.log import COST_IF_ANY, read_log
from cbwk_jax.offline.evaluation import STOPS, evaluate
from cbwk_jax.offline.methods import METHODS

_COLUMNS = (
    "arm", "probability", "reward", "features", "categories", "components",
    "available", "arms", "null_arm", "separator", "decimal", "encoding", "default_reward",
    "drop_missing", "name",
)  # fmt: skip
_RUN = ("method", "stop", "periods", "carry_over", "seed", "minimize")
_SHOWN_ARMS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file", metavar="FILE", help="CSV, JSON Lines or Parquet, a row for each choice; or a store"
    )
    add("--name", help="of the agent, in a store that has several")
    add("--out", type=Path, help="also write the table to this new CSV file")

    add = parser.add_argument_group("columns").add_argument
    add("--arm", default="arm", help="names the arm that was chosen")
    add("--probability", default="probability", help="with which it was chosen")
    add("--reward", default="reward", help="holds the reward")
    add("--costs", nargs="*", help="one for each resource; None is cost, needed only with budgets")
    add("--arms", nargs="+", help="all the arms, if the log may lack some")
    add("--available", metavar="PATTERN", help="True or False for each arm, as in available.{arm}")
    add("--default-reward", type=float, help="for choices that have no reward")
    add("--drop-missing", action="store_true", help="leave those choices out instead")
    shared.add_features(add)

    add = parser.add_argument_group("the runs to estimate").add_argument
    add("--horizon", type=int, help="rounds in one run; None gives a mean per round")
    shared.add_budgets(add, required=False)
    add("--stop", choices=STOPS, default="fallback", help="go on with the arms that fit, or end")
    add(
        "--method",
        nargs="+",
        action="extend",
        choices=METHODS,
        metavar="METHOD",
        help=f"{', '.join(METHODS)}; None picks one for each policy",
    )
    add(
        "--policies",
        nargs="*",
        choices=shared.POLICIES,
        metavar="POLICY",
        help=f"{', '.join(shared.POLICIES)}; None is auto, if there is a horizon and the method "
        "can follow it. The fixed arms are always shown",
    )
    add(
        "--tables",
        nargs="+",
        type=Path,
        default=[],
        metavar="TABLE",
        help="policies as files of probabilities: a column for each arm, and any to join on",
    )
    shared.add_oracle(add)
    add("--seed", type=int, default=0, help="of all draws")
    add("--null-arm", action="store_true", help="let policies skip a round for free")
    shared.add_csv(parser)


def _tables(paths: list[Path], taken: Any) -> dict[str, Path]:
    """Name each table by its file's stem, or all by their paths if two policies would clash."""
    for path in (path for path in paths if not path.is_file()):
        raise FileNotFoundError(f"--tables {path} is not a file")
    names = [path.stem for path in paths]
    is_clear = len({*names, *taken}) == len(names) + len(taken)
    return {path.stem if is_clear else f"table {path}": path for path in paths}


def _ranked(table: pd.DataFrame, minimize: str | None) -> pd.DataFrame:
    """The best first, and those that miss a constraint last."""
    spent = "spent" if "spent" in table else f"spent {minimize}"
    misses = (table.filter(regex="^violation") > 0).any(axis=1)
    misses = table.met < USUALLY if "met" in table else misses
    return table.iloc[np.lexsort((table[spent] if minimize else -table.reward, misses))]


def _print(table: pd.DataFrame, arms: list[str], options: argparse.Namespace) -> None:
    """Print the estimates. Of many fixed arms, show only those that rank high at some budget."""
    table, is_per_round = table.dropna(), options.horizon is None
    fixed = _ranked(table[table.policy.isin(arms)], options.minimize)
    groups = [name for name in ("budget", "method") if name in table]
    best = fixed.groupby(groups).head(_SHOWN_ARMS).policy
    shown = table[~table.policy.isin(arms) | table.policy.isin(best)]
    output.print_table(shown.drop(columns=["note", *["rounds"] * is_per_round]), digits=3)
    if is_per_round:
        print("These are means per round.")
    if hidden := table.policy.nunique() - shown.policy.nunique():
        print(f"{hidden} more fixed arms came out lower; --out writes them all.")
    for (method, note), own in shown[shown.note != ""].groupby(["method", "note"]):
        print(f"For {', '.join(own.policy.unique())} by {method}, {note}.")


def main(options: argparse.Namespace) -> None:
    if options.out and (options.out.exists() or not options.out.absolute().parent.is_dir()):
        raise ValueError(f"--out {options.out} must be a new file, in a folder that exists")
    if options.budgets and options.horizon is None:
        raise ValueError("--budgets need a --horizon, the number of rounds that they are for")
    follows = not options.method or {"replay", "bootstrap"} >= set(options.method)
    usual = ["auto"] if follows and options.horizon is not None else []
    names, k = usual if options.policies is None else options.policies, len(options.costs or "1")
    chosen: dict[str, Any] = shared.named_policies(options, names, k)
    chosen |= _tables(options.tables, chosen)
    constraints = shared.constraints(options)
    budgets = shared.budgets(options, k) if options.budgets else None
    columns = {name: getattr(options, name) for name in _COLUMNS}
    usual_costs = "cost" if budgets else COST_IF_ANY
    columns["costs"] = usual_costs if options.costs is None else options.costs
    log = read_log(options.file, per_arm=not options.shared_features, **columns)
    fixed = {f"always {arm}": {arm: 1.0} for arm in log.spec.arm_names or ()}
    run = {name: getattr(options, name) for name in _RUN}
    table = evaluate(log, chosen | fixed, options.horizon, budgets, constraints=constraints, **run)
    if table.reward.isna().all():
        raise ValueError("the log cannot answer for any policy")
    _print(table, list(fixed), options)
    if options.out:
        output.write_table(table, options.out)
