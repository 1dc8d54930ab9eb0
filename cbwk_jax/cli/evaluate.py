"""Estimate from a log of choices what policies would have earned and spent."""

from __future__ import annotations

import argparse
from pathlib import Path

from cbwk_jax import policies
from cbwk_jax.cli import options as shared
from cbwk_jax.cli import output
from cbwk_jax.data.logs import read_log
from cbwk_jax.offline.evaluation import METHODS, evaluate

_COLUMNS = (
    "arm", "probability", "reward", "costs", "features", "categories", "components",
    "available", "arms", "null_arm", "separator", "decimal", "encoding", "default_reward",
    "drop_missing",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file", metavar="FILE", help="CSV, JSON Lines or Parquet, a row for each choice; or a store"
    )
    add("--out", type=Path, help="also write the table to this new CSV file")

    add = parser.add_argument_group("columns").add_argument
    add("--arm", default="arm", help="names the arm that was chosen")
    add("--probability", default="probability", help="with which it was chosen")
    add("--reward", default="reward", help="holds the reward")
    add("--costs", nargs="+", default=["cost"], help="one for each resource")
    add("--arms", nargs="+", help="all the arms, if the log may lack some")
    add("--available", metavar="PATTERN", help="True or False for each arm, as in available.{arm}")
    add("--default-reward", type=float, help="for an agent's choices whose rewards never came")
    add("--drop-missing", action="store_true", help="leave those choices out instead")
    shared.add_features(add)

    add = parser.add_argument_group("the runs to estimate").add_argument
    add("--horizon", type=int, required=True, help="rounds in one run")
    shared.add_budgets(add)
    add("--method", choices=METHODS, default="replay", help="doubly_robust is for fixed arms")
    add(
        "--policies",
        nargs="*",
        choices=shared.POLICIES,
        metavar="POLICY",
        help=f"{', '.join(shared.POLICIES)}; None is auto, or with doubly_robust none. "
        "Each fixed arm is always shown",
    )
    shared.add_oracle(add)
    add("--seed", type=int, default=0, help="of all draws")
    add("--null-arm", action="store_true", help="let policies skip a round for free")
    shared.add_csv(parser)


def main(options: argparse.Namespace) -> None:
    if options.out and (options.out.exists() or not options.out.absolute().parent.is_dir()):
        raise ValueError(f"--out {options.out} must be a new file, in a folder that exists")
    usual = ["auto"] if options.method == "replay" else []
    names, k = usual if options.policies is None else options.policies, len(options.costs)
    chosen, budgets = shared.named_policies(options, names, k), shared.budgets(options, k)
    columns = {name: getattr(options, name) for name in _COLUMNS}
    log = read_log(options.file, per_arm=not options.shared_features, **columns)
    chosen |= {f"always {arm}": policies.fixed(arm) for arm in log.spec.arm_names or ()}
    table = evaluate(
        log, chosen, options.horizon, budgets, method=options.method, seed=options.seed
    )
    if table.reward.isna().all():
        raise ValueError("the log cannot answer for any policy")
    output.print_table(table.dropna().drop(columns="note"))
    if options.out:
        output.write_table(table, options.out)
