"""Compare policies on your own table of contexts and arms."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from cbwk_jax import envs, oracles, policies
from cbwk_jax.cli import output, report
from cbwk_jax.data.tables import read_columns
from cbwk_jax.engine.choice import ENGINES
from cbwk_jax.engine.ledger import STOPS
from cbwk_jax.envs._layouts import spelled_out, usual_outcomes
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


def price(text: str) -> tuple[str, float]:
    arm, _, amount = text.rpartition("=")
    return arm, float(amount)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, nargs="?", metavar="FILE", help="CSV, JSON Lines or Parquet")
    add("--out", type=Path, required=True, help="a new folder, or this run's own to resume it")
    add("--engine", choices=ENGINES, default="auto", help="auto takes the kernel where it pays")
    output.add_format(parser)

    add = parser.add_argument_group("columns").add_argument
    add("--context", nargs="*", default=["context"], help="name a row's context; there may be none")
    add("--arm", default="arm", help="names the arm")
    add(
        "--arms",
        nargs="+",
        help="the arms, if each has its own columns; {arm} then stands for each",
    )
    add("--reward", help="holds the reward; None is reward, or with --arms, {arm}")
    add(
        "--costs", nargs="+", help="one for each resource; None is cost, or with --arms, {arm}|cost"
    )
    add("--prices", nargs="+", type=price, metavar="ARM=COST", help="a resource from a price list")
    add("--features", nargs="+", default=[], help="what policies may see")
    add("--categories", nargs="+", default=[], help="features that are categories, though numbers")
    add("--components", type=int, help="keep so many principal components of each vector")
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
    add("--encoding", help="of the text; None follows its byte-order mark, or else is UTF-8")


def _source(options: argparse.Namespace) -> tuple[Path, list[str]]:
    """The file and the context's columns. In `--context id FILE`, argparse gives that flag both."""
    if options.file is not None:
        return options.file, options.context
    if len(options.context) < 2:
        raise ValueError("FILE is required; put it before the flags")
    return Path(options.context[-1]), options.context[:-1]


def _costs(options: argparse.Namespace) -> list[Any]:
    prices = dict(options.prices or ())
    if len(prices) < len(options.prices or ()):
        raise ValueError("--prices names an arm twice")
    given = [*(options.costs or ()), *([prices] if prices else ())]
    return given or [usual_outcomes(bool(options.arms))[1]]


def environment(options: argparse.Namespace, may_share: bool = False) -> Environment:
    (path, context), arms, costs = _source(options), options.arms, _costs(options)
    reward = options.reward or usual_outcomes(bool(arms))[0]
    numeric = (name for name in options.features if name not in options.categories)
    frame = read_columns(
        path,
        spelled_out([*context, *([] if arms else [options.arm]), *options.categories], arms),
        spelled_out([reward, *costs, *numeric], arms),
        separator=options.separator,
        decimal=options.decimal,
        encoding=options.encoding,
        optional=["context"] if arms else [],
    )
    names = ("arm", "arms", "features", "categories", "components", "noise", "null_arm")
    try:
        return envs.from_frame(
            frame,
            context=context,
            reward=reward,
            costs=costs,
            per_arm=not options.shared_features,
            shared_context="prefer" if may_share else False,
            **{name: getattr(options, name) for name in names},
        )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _oracle(options: argparse.Namespace) -> Oracle:
    if options.beta is not None and options.oracle not in WITH_BETA:
        raise ValueError(f"--beta {options.beta} does not apply to --oracle {options.oracle}")
    if options.prior is not None and options.oracle != "ridge":
        raise ValueError(f"--prior {options.prior} does not apply to --oracle {options.oracle}")
    settings: dict[str, Any] = {} if options.beta is None else {"beta": options.beta}
    # From zero, a policy can stay on the file's first arm and never try a better one.
    if options.oracle == "ridge" and options.prior != "zero":
        settings["prior"] = [1] + [0] * len(_costs(options))
    return getattr(oracles, options.oracle)(**settings)


def _budgets(options: argparse.Namespace) -> Any:
    k = len(_costs(options))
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
        note=_source(options)[0].name,
    )
    results = run(chosen, out=folder)
    # They are a sweep of their own, so that a folder stored without them gains them too.
    fixed = {"best_arm": policies.best_mix(env, one_arm=True), "best_mix": policies.best_mix(env)}
    baselines = run(fixed, out=folder / report.BASELINES, progress=False)
    report.write(results, folder, baselines, options.format)
