"""Compare policies on your own table of contexts and arms."""

from __future__ import annotations

import argparse
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import jax

from cbwk_jax import envs, policies
from cbwk_jax.benchmarks.kinds import REGRETS, NoBenchmarkError
from cbwk_jax.benchmarks.solving import check_benchmark
from cbwk_jax.cli import options as shared
from cbwk_jax.cli import output, report
from cbwk_jax.cli.options import POLICIES
from cbwk_jax.data.tables.long_and_wide import BLANKS, spelled_out, usual_outcomes
from cbwk_jax.data.tables.reading import read_columns
from cbwk_jax.engine.job import checked_job
from cbwk_jax.engine.ledger import STOPS
from cbwk_jax.envs._timetable import ORDERS, Timetable
from cbwk_jax.runners.choice import ENGINES
from cbwk_jax.sweeps import manifest
from cbwk_jax.sweeps.sweep import sweep
from cbwk_jax.types import Environment

DEFAULT_POLICIES = ["aupd", "paced", "greedy", "auto"]
WITH_CONSTRAINTS = ["aupd", "pgd", "auto"]
HORIZON = 5000


def noise(text: str) -> float | str:
    return text if text == "bernoulli" else float(text)


def price(text: str) -> tuple[str, float]:
    arm, _, amount = text.rpartition("=")
    return arm, float(amount)


def delay(text: str) -> int | range:
    low, dash, high = text.partition("-")
    return range(int(low), int(high) + 1) if dash else int(low)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="CSV, JSON Lines or Parquet")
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
    shared.add_features(add)
    add("--weights", metavar="COLUMN", help="in proportion to each context's probability")
    add("--blanks", choices=BLANKS, default="refused", help="what a blank outcome makes its arm")

    add = parser.add_argument_group("the experiment").add_argument
    shared.add_budgets(add)
    add(
        "--policies",
        nargs="+",
        choices=POLICIES,
        metavar="POLICY",
        help=f"{', '.join(POLICIES)}; None is a stored run's own, or {' '.join(DEFAULT_POLICIES)}, "
        f"or with constraints {' '.join(WITH_CONSTRAINTS)}",
    )
    shared.add_oracle(add)
    add("--horizon", type=int, help=f"rounds; None is {HORIZON}, or with --order, all the rows")
    add("--trials", type=int, default=100, help="per policy and budget")
    add("--seed", type=int, default=0, help="of all draws")
    add("--stop", choices=STOPS, default="strict", help="the stopping rule")
    add("--regret", choices=REGRETS, default="fluid", help="the benchmark to measure it against")
    add("--noise", type=noise, default=0.0, help="a standard deviation, or bernoulli")
    add("--null-arm", action="store_true", help="let policies skip a round for free")

    add = parser.add_argument_group("a world that changes").add_argument
    add("--order", choices=ORDERS, default="random", help="of the contexts")
    add(
        "--phase",
        nargs=2,
        action="append",
        default=[],
        metavar=("ROUND", "FILE"),
        help="from this round on, a file with the same contexts and arms; may be repeated",
    )
    add("--delay-reward", type=delay, default=0, help="rounds; 50-150 draws from that span")
    add("--delay-cost", type=delay, default=0, help="likewise")

    shared.add_csv(parser)


def _costs(options: argparse.Namespace) -> list[Any]:
    prices = dict(options.prices or ())
    if len(prices) < len(options.prices or ()):
        raise ValueError("--prices names an arm twice")
    given = [*(options.costs or ()), *([prices] if prices else ())]
    return given or [usual_outcomes(bool(options.arms))[1]]


def _table(options: argparse.Namespace, path: Path, may_share: bool) -> Environment:
    context, arms, costs = options.context, options.arms, _costs(options)
    reward = options.reward or usual_outcomes(bool(arms))[0]
    numeric = (name for name in options.features if name not in options.categories)
    frame = read_columns(
        path,
        spelled_out([*context, *([] if arms else [options.arm]), *options.categories], arms),
        spelled_out([reward, *costs, *numeric, *filter(None, [options.weights])], arms),
        separator=options.separator,
        decimal=options.decimal,
        encoding=options.encoding,
        optional=["context"] if arms else [],
    )
    names = ("arm", "arms", "features", "categories", "components", "noise", "null_arm")
    changes = ("order", "weights", "blanks")
    try:
        return envs.from_frame(
            frame,
            context=context,
            reward=reward,
            costs=costs,
            per_arm=not options.shared_features,
            shared_context="prefer" if may_share else False,
            **{name: getattr(options, name) for name in names + changes},
        )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def environment(options: argparse.Namespace, may_share: bool = False) -> Environment:
    for start, _ in (phase for phase in options.phase if not phase[0].isdecimal()):
        raise ValueError(f"--phase takes a round and then a file, got {start!r} first")
    paths = [options.file, *(Path(path) for _, path in options.phase)]
    env, *later = (_table(options, path, may_share) for path in paths)
    if later:
        env = envs.phases([env, *later], [0, *(int(start) for start, _ in options.phase)])
    return envs.delayed(env, reward=options.delay_reward, cost=options.delay_cost)


def _horizon(options: argparse.Namespace, env: Environment) -> int:
    if options.horizon is not None:
        return options.horizon
    tables = jax.tree.leaves(env, lambda part: isinstance(part, Timetable))
    is_ordered = options.order != "random"
    return next(len(x.pool) for x in tables if isinstance(x, Timetable)) if is_ordered else HORIZON


def _regret(env: Environment, options: argparse.Namespace, job: dict[str, Any]) -> bool | str:
    checked = checked_job(env, first_trial=0, **job)
    try:
        check_benchmark(checked, options.stop, options.regret)
    except NoBenchmarkError as refusal:
        warnings.warn(f"regret is left out: {refusal.cause}", stacklevel=1)
        return False
    return True if options.regret == "fluid" else options.regret


def _policy_names(options: argparse.Namespace, stored: manifest.Manifest) -> list[str]:
    own = stored["labels"]["families"] if stored else []
    usual = WITH_CONSTRAINTS if options.at_least or options.at_most else DEFAULT_POLICIES
    return options.policies or (own if own and {*own} <= {*POLICIES} else usual)


def main(options: argparse.Namespace) -> None:
    folder, k = options.out.expanduser(), len(_costs(options))
    chosen = shared.named_policies(options, _policy_names(options, manifest.earlier(folder)), k)
    budgets, env = shared.budgets(options, k), environment(options, may_share=True)
    job: dict[str, Any] = {
        "horizon": _horizon(options, env),
        "budgets": budgets,
        "n_trials": options.trials,
        "seed": options.seed,
        "periods": options.periods,
        "carry_over": options.carry_over,
        "constraints": shared.constraints(options),
        "minimize": options.minimize,
    }
    run: Any = partial(
        sweep,
        env,
        **job,
        stop=options.stop,
        regret=_regret(env, options, job),
        engine=options.engine,
        note=options.file.name,
    )
    results = run(chosen, out=folder)
    # The baselines are a separate sweep, so that a folder that lacks them can gain them.
    fixed = {"best_arm": policies.best_mix(env, one_arm=True), "best_mix": policies.best_mix(env)}
    baselines = run(fixed, out=folder / report.BASELINES, progress=False)
    report.write(results, folder, baselines, options)
