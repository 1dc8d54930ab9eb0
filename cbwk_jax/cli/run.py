"""Compare policies on your own table, with one row per context and arm."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from cbwk_jax import envs, oracles, policies
from cbwk_jax.cli import report
from cbwk_jax.data.tables import read_columns
from cbwk_jax.engine.choice import ENGINES
from cbwk_jax.engine.ledger import STOPS
from cbwk_jax.sweeps import manifest
from cbwk_jax.sweeps.sweep import sweep
from cbwk_jax.types import Environment, Oracle, Policy

POLICIES = (
    "aupd", "paced", "pgd", "pgd_adaptive", "square_cbwk",
    "lin_cbwk", "lagrange_cbwlc", "mirror_descent", "greedy", "uniform",
    "auto", "thompson", "resolving", "pid",
)  # fmt: skip
WITH_BETA = ("ridge", "logistic", "neural", "regression_bounds")
ORACLES = (*WITH_BETA, "boosted_trees", "arm_mean", "exact", "bayes")
DEFAULT_POLICIES = ["aupd", "paced", "greedy", "auto"]


def budget(text: str) -> list[float]:
    return [float(amount) for amount in text.split("/")]


def noise(text: str) -> float | str:
    return text if text == "bernoulli" else float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="CSV or Parquet")
    add("--out", type=Path, required=True, help="a new folder, or this run's own to resume it")
    add("--engine", choices=ENGINES, default="auto", help="auto takes the kernel where it pays")

    add = parser.add_argument_group("columns").add_argument
    add("--context", default="context", help="says which context a row belongs to")
    add("--arm", default="arm", help="names the arm")
    add("--reward", default="reward", help="holds the reward")
    add("--costs", nargs="+", default=["cost"], help="one for each resource")
    add("--features", nargs="+", default=[], help="what policies may see")
    add("--categories", nargs="+", default=[], help="features that are categories, though numbers")
    add("--shared-features", action="store_true", help="one model for all arms, not one each")

    add = parser.add_argument_group("the experiment").add_argument
    add(
        "--budgets",
        nargs="+",
        type=budget,
        required=True,
        help="totals, in the costs' units; 5/20 gives one per resource",
    )
    add(
        "--policies",
        nargs="+",
        choices=POLICIES,
        metavar="POLICY",
        help=f"{', '.join(POLICIES)}; None is a stored run's own, or {' '.join(DEFAULT_POLICIES)}",
    )
    oracles_help = f"{', '.join(ORACLES)}; the policy auto has its own"
    add("--oracle", choices=ORACLES, default="ridge", metavar="ORACLE", help=oracles_help)
    add("--beta", type=float, help=f"the width, for {', '.join(WITH_BETA)}; None is 0.3")
    add(
        "--prior",
        choices=("optimistic", "zero"),
        help="where ridge starts; None is optimistic: the highest reward and the lowest costs",
    )
    add("--horizon", type=int, default=5000, help="rounds")
    add("--trials", type=int, default=100, help="per policy and budget")
    add("--seed", type=int, default=0, help="of all draws")
    add("--stop", choices=STOPS, default="strict", help="the stopping rule")
    add("--noise", type=noise, default=0.0, help="a standard deviation, or bernoulli")
    add("--null-arm", action="store_true", help="let policies skip a round for free")
    add(
        "--units",
        choices=("unit", "raw"),
        default="unit",
        help="what policies see: each value divided by its range, or raw values",
    )

    add = parser.add_argument_group("CSV").add_argument
    add(
        "--separator",
        choices=(",", ";", "\t", "|", " "),
        metavar="CHAR",
        help="None takes the header's",
    )
    add("--decimal", choices=(".", ","), metavar="CHAR", help="needed where 1,234 is ambiguous")
    add("--encoding", default="utf-8-sig", help="of the text")


def environment(options: argparse.Namespace, may_share: bool = False) -> Environment:
    frame = read_columns(
        options.file,
        [options.context, options.arm, *options.categories],
        [
            options.reward,
            *options.costs,
            *(f for f in options.features if f not in options.categories),
        ],
        separator=options.separator,
        decimal=options.decimal,
        encoding=options.encoding,
    )
    names = ("context", "arm", "reward", "costs", "features", "categories", "noise", "null_arm")
    settings, per_arm = {n: getattr(options, n) for n in names}, not options.shared_features
    kinds = frame[[*options.features, *options.categories]].groupby(frame[options.context])
    is_shared = may_share and per_arm and (kinds.nunique(dropna=False) <= 1).values.all()
    try:
        return envs.from_frame(frame, per_arm=per_arm, shared_context=bool(is_shared), **settings)
    except ValueError as error:
        raise ValueError(f"{options.file}: {error}") from None


def _oracle(options: argparse.Namespace) -> Oracle:
    if options.beta is not None and options.oracle not in WITH_BETA:
        raise ValueError(f"--beta {options.beta} does not apply to --oracle {options.oracle}")
    if options.prior is not None and options.oracle != "ridge":
        raise ValueError(f"--prior {options.prior} does not apply to --oracle {options.oracle}")
    settings: dict[str, Any] = {} if options.beta is None else {"beta": options.beta}
    # From zero, a policy can stay on the file's first arm and never try a better one.
    if options.oracle == "ridge" and options.prior != "zero":
        settings["prior"] = [1] + [0] * len(options.costs)
    return getattr(oracles, options.oracle)(**settings)


def _budgets(options: argparse.Namespace) -> Any:
    k = len(options.costs)
    for amounts in options.budgets:
        if len(amounts) not in (1, k):
            raise ValueError(
                f"--budgets has {len(amounts)} amounts in {amounts}, for {k} cost column(s)"
            )
    return [amounts * (k // len(amounts)) for amounts in options.budgets]


def _policies(options: argparse.Namespace, stored: manifest.Manifest) -> dict[str, Policy]:
    own = stored["labels"]["families"] if stored else []
    names = options.policies or (own if own and {*own} <= {*POLICIES} else DEFAULT_POLICIES)
    oracle = _oracle(options)

    def make(name: str) -> Policy:
        if name == "auto":
            return policies.auto()
        policy = getattr(policies, name)(oracle)
        return policies.in_unit_ranges(policy) if options.units == "unit" else policy

    return {name: make(name) for name in names}


def main(options: argparse.Namespace) -> None:
    folder = options.out.expanduser()
    stored = manifest.earlier(folder)
    chosen, budgets = _policies(options, stored), _budgets(options)
    env = environment(options, not stored or "env.spec.shared_context" in stored["experiment"])
    run = partial(
        sweep,
        env,
        horizon=options.horizon,
        budgets=budgets,
        n_trials=options.trials,
        seed=options.seed,
        stop=options.stop,
        engine=options.engine,
        note=options.file.name,
    )
    results = run(chosen, out=folder)
    # They are a sweep of their own, so that a folder stored without them gains them too.
    fixed = {"best_arm": policies.best_mix(env, one_arm=True), "best_mix": policies.best_mix(env)}
    report.write(results, folder, run(fixed, out=folder / report.BASELINES, progress=False))
