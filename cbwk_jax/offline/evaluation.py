"""`evaluate`: what policies would have earned and spent, estimated from another policy's log."""

from __future__ import annotations

import functools
import itertools
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cbwk_jax.agent.config import checked_greatest
from cbwk_jax.agent.starting import arm_costs
from cbwk_jax.core import checks
from cbwk_jax.core.intervals import budget_labels
from cbwk_jax.core.labels import resource_labels
from cbwk_jax.core.lazy import pd
from cbwk_jax.data.logs.log import COST_IF_ANY, Log, read_log
from cbwk_jax.data.tables import conversion
from cbwk_jax.data.tables.long_and_wide import listed
from cbwk_jax.engine.edits import notice_policy_edits
from cbwk_jax.engine.job import check_policy, checked_problem, with_constraints
from cbwk_jax.offline import given
from cbwk_jax.offline.estimates import Answer, Chances, Question, possible_rewards
from cbwk_jax.offline.methods import METHODS, Candidate, Estimator
from cbwk_jax.policies._fixed import Fixed
from cbwk_jax.types import Constraint, Environment, Policy, Problem, Spec

STOPS = ("fallback", "strict")
_AMPLE = 1000  # without budgets, a policy is shown this many times the most that it could spend


def _check(policy: Policy, problem: Problem) -> None:
    arms = problem.spec.arm_names or ()
    try:
        check_policy("it", policy, problem, has_means=False)
        notice_policy_edits(policy, problem)
    except ValueError as error:
        if problem.spec.constraints and not policy.takes_constraints:
            raise
        raise ValueError(f"it cannot play the log's arms {arms}: {error}") from None
    if policy.sees_row:
        raise ValueError("it needs a forecast's rows, which a log does not have")
    is_indexed = isinstance(policy, Fixed) and policy.index is not None and policy.index < len(arms)
    if is_indexed and all(map(str.isdecimal, arms)) and arms[policy.index] != str(policy.index):  # type: ignore[attr-defined]
        raise ValueError(
            f"it has the index {policy.index}, which is not that label among the "  # type: ignore[attr-defined]
            f"log's arms {arms}; give the label as text"
        )
    for part in jax.tree.leaves(policy, lambda part: isinstance(part, Environment)):
        if isinstance(part, Environment) and (own := part.spec.arm_names) not in (None, arms):
            raise ValueError(f"it has the arms {own}, and the log {arms}; pass arms=")


def _candidates(policies: Mapping[str, Any], log: Log, problem: Problem) -> dict[str, Candidate]:
    """Check each policy, or turn it into probabilities, so that errors show before long work."""
    rows, found = functools.cache(lambda: conversion.typed(log.others)), dict[str, Candidate]()
    for name, policy in policies.items():
        try:
            if isinstance(policy, Policy):
                _check(policy, problem)
                found[name] = policy
            else:
                table, index = given.probabilities(policy, log, rows)
                found[name] = Chances(table, index[log.sampling.first if log.sampling else 0 :])
        except ValueError as error:
            where = "".join(f". {note}" for note in getattr(error, "__notes__", ()))
            raise ValueError(f"policy {name!r}: {error}{where}") from error
    return found


def _greatest_costs(log: Log) -> np.ndarray:
    """Each arm's greatest cost `[A, K]`, as an `Agent` would know it from the spec and the log."""
    known, tops = arm_costs(log.spec), np.asarray(log.spec.ranges, float)[1:, 1]
    greatest = np.array([[x.greatest if x.count else -np.inf for x in own] for own in known]).T
    is_real = log.arms < log.spec.n_arms
    np.maximum.at(greatest, log.arms[is_real], log.outcomes[is_real, 1:])
    return np.where(np.isfinite(greatest), greatest, tops)


def _unlimited(spec: Spec, horizon: int, greatest: np.ndarray) -> Question:
    most = np.maximum(abs(greatest).max(axis=0), np.asarray(spec.scales, float)[1:])
    stacked = checked_problem(spec, horizon, [np.minimum(_AMPLE * horizon * most, 1e30)])
    return Question(replace(stacked, budgets=stacked.budgets[0], stop="never"), "never", greatest)


def _at_each_budget(stacked: Question) -> list[tuple[dict[str, Any], Question]]:
    amounts = stacked.problem.budgets
    labels = budget_labels(np.asarray(amounts).astype(str).astype(float))
    each = (stacked._replace(problem=stacked.problem.given(row)) for row in amounts)
    return [({"budget": label}, own) for label, own in zip(labels, each, strict=True)]


def _violations(answer: Answer, problem: Problem, is_per_round: bool) -> dict[str, float]:
    """Each constraint's mean violation over runs; without a horizon, that of the mean round."""
    if not (constraints := problem.spec.constraints):
        return {}
    stated = constraints.spelled(resource_labels(problem.spec))
    found: Any = answer.violation
    if is_per_round or found is None:
        found = constraints.violation(np.append(answer.reward, answer.spent), problem.horizon)
    names = ["violation"] if len(stated) == 1 else [f"violation of {x}" for x in stated]
    return dict(zip(names, found, strict=True))


def _rewards(answer: Answer, log: Log, horizon: int, method: str) -> dict[str, float]:
    """The reward and its interval, clipped to what a run could earn."""
    low, high = answer.reward - answer.half_width, answer.reward + answer.half_width + answer.above
    reward, low, high = np.clip(
        [answer.reward, low, high], *np.multiply(horizon, possible_rewards(log))
    )
    reward = answer.reward if method == "ipw" else reward  # clipping would bias it
    return {"reward": reward, "reward_low": low, "reward_high": high}


def _row(
    answer: Answer, log: Log, problem: Problem, method: str, is_per_round: bool
) -> dict[str, Any]:
    names = resource_labels(log.spec)
    spent = ["spent"] if len(names) == 1 else [f"spent {name}" for name in names]
    totals = {
        **_rewards(answer, log, problem.horizon, method),
        "rounds": answer.rounds,
        **(dict(zip(spent, answer.spent, strict=True)) if log.has_costs else {}),
        **_violations(answer, problem, is_per_round),
    }
    row = {name: float(x) / (problem.horizon if is_per_round else 1) for name, x in totals.items()}
    met = {"met": answer.met} if problem.spec.constraints and not is_per_round else {}
    return row | met | {"rows": np.round(answer.rows), "method": method}


def _warn_of_refusals(rows: list[dict[str, Any]]) -> None:
    """Warn once for each reason, naming the policies that it applies to."""
    refused: dict[str, dict[str, None]] = {}
    for row in (row for row in rows if np.isnan(row["reward"])):
        refused.setdefault(row["note"], {})[repr(row["policy"])] = None
    for note, names in refused.items():
        who = ", ".join(names) if len(names) <= 5 else f"{len(names)} policies"
        warnings.warn(f"the log cannot answer for {who}: {note}", stacklevel=3)


def evaluate(
    log: Any,
    policies: Mapping[str, Any],
    horizon: int | None = None,
    budgets: Any = None,
    *,
    method: str | Sequence[str] | None = None,
    stop: str = "fallback",
    periods: int | None = None,
    carry_over: bool = False,
    constraints: Sequence[Constraint] | None = None,
    minimize: str | None = None,
    greatest_cost: Any = None,
    seed: int = 0,
    **columns: Any,
) -> pd.DataFrame:
    """Estimate what each policy would earn and spend as a new `Agent`, on requests like the log's.

    The order of the log's rows is not used, so they must all come from one distribution.

    Args:
        log: A data frame, a file of CSV, JSON Lines or Parquet, a store, or a `Log`.
        policies: A dict by name. Each is a policy; a function from a row to an arm or to arms'
            probabilities; a dict of probabilities; or a table of them, as `[rows, arms]`, a data
            frame or a file. A frame or a file is joined on any columns that it shares with the log.
        horizon: The rounds of one run. Without it, the result is a mean per round.
        budgets: As in `run_trials`. Without them, spending has no limit.
        method: `"ipw"`, `"snipw"`, `"direct"` or `"doubly_robust"` for a policy that neither
            learns nor paces; `"replay"` or `"bootstrap"` for any; or a list of these. By default
            each policy gets one that suits it and the log.
        stop: `"fallback"`: a policy continues with the arms that it can still afford.
            `"strict"`: the first round that would overdraw a budget ends the run, or its period.
        periods: As in `run_trials`. So are `carry_over`, `constraints` and `minimize`.
        greatest_cost: As for an `Agent`. By default it is each arm's greatest in the log.
        seed: The seed for the shuffles, the folds and the policies' draws.
        **columns: Options of `read_log`, such as `arm`, `probability`, `reward` and `costs`.

    Returns:
        A row for each policy, budget and method, with `reward` and its 95% interval, the `rounds`
        that are served, `spent`, the effective sample size in `rows`, and the `method`. Where
        the log cannot answer, the numbers are NaN, and both `note` and a warning say why.
        Constraints add the runs' mean `violation` and the share of runs that `met` them all.
        Without a horizon, they add only the `violation` of the mean round.

    Examples:
        >>> import pandas as pd
        >>> import cbwk_jax as cb
        >>> log = pd.DataFrame({"arm": list("abab"), "reward": [1, 0, 1, 1], "probability": 0.5})
        >>> cb.evaluate(log, {"mix": {"a": 0.8, "b": 0.2}}, method="ipw").reward.round(9).item()
        0.9
    """
    methods: list[Any] = [checks.choice("method", x, METHODS) for x in listed(method)] or [None]
    seed, stop = int(checks.word("seed", seed)), checks.choice("stop", stop, STOPS)
    if not isinstance(policies, Mapping) or not policies:
        raise TypeError(
            f"policies must be a dict of names and policies, got {reprlib.repr(policies)}"
        )
    horizon = None if horizon is None else checks.count("horizon", horizon)  # before a long read
    if budgets is not None and horizon is None:
        raise ValueError("budgets need a horizon, the number of rounds that they are for")
    if budgets is None and (periods is not None or greatest_cost is not None):
        raise ValueError("periods and greatest_cost need budgets")
    if isinstance(log, Log) and columns:
        raise TypeError(f"log is read already, so it takes no {', '.join(columns)}")
    if budgets is None:
        columns.setdefault("costs", COST_IF_ANY)
    whole = log if isinstance(log, Log) else read_log(log, **columns)
    if budgets is not None and not whole.has_costs:
        raise ValueError("budgets need costs, and the log has none; name their columns with costs=")

    log = whole.as_on_offer()
    spec = with_constraints(log.spec, constraints, minimize)
    stated_on = spec.constraints and [x for row in spec.constraints.rows for x in row[:2]]
    if not log.has_costs and (minimize or any(stated_on or ())):
        raise ValueError("the constraints need costs, and the log has none; name them with costs=")
    estimator, stated = Estimator(log, seed), checked_greatest(greatest_cost, log.spec)
    greatest = _greatest_costs(log) if stated is None else np.array(stated)
    length = estimator.usual_horizon("replay" in methods) if horizon is None else horizon
    if budgets is None:
        questions = [(dict[str, Any](), _unlimited(spec, length, greatest))]
    else:
        spec = replace(spec, restricts_arms=spec.restricts_arms or stop == "fallback")
        stacked = checked_problem(spec, length, budgets, periods, carry_over)
        stacked = replace(stacked, stop="skip" if stop == "fallback" else stop)
        questions = _at_each_budget(Question(stacked, stop, greatest))
    candidates = _candidates(policies, whole, questions[0][1].problem)

    rows = []
    for name, (budget, question), asked in itertools.product(candidates, questions, methods):
        policy = candidates[name]
        used = asked or estimator.usual_method(policy, question)
        answer = estimator(used, policy, question)
        note = answer.note
        if horizon is None and not note and not estimator.is_rule(policy, question):
            note = f"it is the mean over a first run of {length:,} rounds"
        totals = _row(answer, log, question.problem, used, horizon is None)
        rows.append({"policy": name, **budget, **totals, "note": note})
    _warn_of_refusals(rows)
    return pd.DataFrame(rows)
