"""The flags that `run` and `evaluate` share, and what is made from them."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from cbwk_jax import oracles, policies
from cbwk_jax.core.protocols.constraints import at_least, at_most
from cbwk_jax.types import Constraint, Oracle, Policy

POLICIES = (
    "aupd", "paced", "pgd", "pgd_adaptive", "square_cbwk",
    "lin_cbwk", "lagrange_cbwlc", "mirror_descent", "greedy", "uniform",
    "auto", "thompson", "resolving", "pid",
)  # fmt: skip
WITH_BETA = ("ridge", "logistic", "neural", "regression_bounds")
ORACLES = (*WITH_BETA, "boosted_trees", "arm_mean", "exact", "bayes")
WITHOUT_UNITS = ("paced", "greedy", "uniform", "resolving", "pid", "exact", "bayes")
Add = Callable[..., Any]


def budget(text: str) -> list[float]:
    return [float(amount) for amount in text.split("/")]


def add_features(add: Add) -> None:
    add("--features", nargs="+", default=[], help="what policies may see")
    add("--categories", nargs="+", default=[], help="features that are categories, though numbers")
    add("--components", type=int, help="keep so many principal components of each vector")
    add("--shared-features", action="store_true", help="one model for all arms, not one each")


def add_budgets(add: Add, required: bool = True) -> None:
    add(
        "--budgets",
        nargs="+",
        type=budget,
        required=required,
        help="totals, in the costs' units; 5/20 gives one per resource, and inf is no limit",
    )
    add("--periods", type=int, help="split the budgets evenly over so many")
    add("--carry-over", action="store_true", help="add what a period leaves to the next")
    for flag, kind in [("--at-least", "floor"), ("--at-most", "cap")]:
        add(
            flag,
            nargs="+",
            action="append",
            default=[],
            metavar=("OUTCOME BOUND", "PER"),
            help=f"a {kind} on the mean of reward or a cost, or on its ratio to PER; repeatable",
        )
    add("--minimize", metavar="COST", help="spend least of this, in place of earning most")


def add_oracle(add: Add) -> None:
    usual = "None is ridge, or bayes with --minimize and no --beta"
    oracles_help = f"{', '.join(ORACLES)}; {usual}; the policy auto has its own"
    add("--oracle", choices=ORACLES, metavar="ORACLE", help=oracles_help)
    add("--beta", type=float, help=f"the width, for {', '.join(WITH_BETA)}; None is their default")
    add(
        "--prior",
        choices=("optimistic", "zero"),
        help="where the oracle starts; None is optimistic: the highest reward and the lowest costs",
    )
    add("--memory", type=float, help="in rounds, for auto, ridge and bayes to forget")
    add_units(add, "ranges")


def add_units(add: Add, default: str) -> None:
    add(
        "--units",
        choices=("ranges", "raw"),
        default=default,
        help="of the defaults: each value over its scale, or raw values",
    )


def add_csv(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("CSV").add_argument
    add(
        "--separator",
        choices=(",", ";", "\t", "|", " "),
        metavar="CHAR",
        help="None takes the header's",
    )
    add("--decimal", choices=(".", ","), metavar="CHAR", help="needed where 1,234 is ambiguous")
    add("--encoding", help="of the text; None follows its byte-order mark, or else is UTF-8")


def _in_units(name: str, units: str) -> dict[str, Any]:
    return {} if name in WITHOUT_UNITS else {"units": units}


def _oracle(options: argparse.Namespace, k: int) -> Oracle:
    # Ridge's widths scale with the costliest arm, so it cannot tell cheap arms apart to minimize.
    name = options.oracle or ("bayes" if options.minimize and options.beta is None else "ridge")
    if options.beta is not None and name not in WITH_BETA:
        raise ValueError(f"--beta {options.beta} does not apply to --oracle {name}")
    if options.prior is not None and name == "exact":
        raise ValueError(f"--prior {options.prior} does not apply to --oracle {name}")
    settings: dict[str, Any] = {} if options.beta is None else {"beta": options.beta}
    if options.memory is not None:
        if name in ("ridge", "bayes"):
            settings["memory"] = options.memory
        elif options.policies != ["auto"]:
            raise ValueError(f"--memory does not apply to --oracle {name}")
    if options.prior == "zero":
        settings["prior"] = 0
    elif name == "ridge":  # a table's features always hold a constant
        settings["prior"] = [1] + [0] * k
    return getattr(oracles, name)(**settings, **_in_units(name, options.units))


def budgets(options: argparse.Namespace, k: int) -> Any:
    for amounts in options.budgets:
        if len(amounts) not in (1, k):
            raise ValueError(
                f"--budgets has {len(amounts)} amounts in {amounts}, for {k} cost column(s)"
            )
    return [amounts * (k // len(amounts)) for amounts in options.budgets]


def constraints(options: argparse.Namespace) -> list[Constraint]:
    """The flags' constraints. They may name the reward as `reward` or by its column."""

    def outcome(name: str) -> str:
        return "reward" if name == options.reward and name not in (options.costs or ()) else name

    found = []
    for make, given in [(at_least, options.at_least), (at_most, options.at_most)]:
        for words in given:
            try:
                name, bound, per = words if len(words) > 2 else [*words, ""]
                amount = float(bound)
            except ValueError:
                raise ValueError(
                    f"--{make.__name__.replace('_', '-')} takes an outcome, a number and perhaps "
                    f"another outcome, as in reward 0.9; got {' '.join(words)}"
                ) from None
            found.append(make(outcome(name), amount, per=outcome(per) if per else None))
    return found


def named_policies(options: argparse.Namespace, names: Sequence[str], k: int) -> dict[str, Policy]:
    oracle = _oracle(options, k)

    def make(name: str) -> Policy:
        if name == "auto":
            return policies.auto(memory=options.memory)
        return getattr(policies, name)(oracle, **_in_units(name, options.units))

    return {name: make(name) for name in names}
