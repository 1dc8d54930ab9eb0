"""`evaluate`: what policies would have earned and spent, from another's log."""

from __future__ import annotations

import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.core.labels import resource_labels
from cbwk_jax.core.summaries import budget_labels
from cbwk_jax.data.logs import Log, read_log
from cbwk_jax.engine.edits import notice_policy_edits
from cbwk_jax.engine.job import check_policy, checked_problem
from cbwk_jax.offline.doubly_robust import DoublyRobust
from cbwk_jax.offline.estimates import Answer, UnanswerableError
from cbwk_jax.offline.replay import Replay
from cbwk_jax.policies._fixed import Fixed
from cbwk_jax.types import Environment, Policy, Problem, Spec

if TYPE_CHECKING:
    import pandas as pd

METHODS: dict[str, Any] = {"replay": Replay, "doubly_robust": DoublyRobust}


def _check(name: str, policy: Any, problem: Problem) -> None:
    arms = problem.spec.arm_names or ()
    try:
        check_policy("it", policy, problem, has_means=False)
        notice_policy_edits(policy, problem)
    except ValueError as error:
        raise ValueError(f"policy {name!r} cannot play the log's arms {arms}: {error}") from None
    if policy.sees_row:
        raise ValueError(f"policy {name!r} needs a forecast's rows, which a log does not have")
    is_indexed = isinstance(policy, Fixed) and policy.index is not None and policy.index < len(arms)
    if is_indexed and all(map(str.isdecimal, arms)) and arms[policy.index] != str(policy.index):
        raise ValueError(
            f"policy {name!r} has the index {policy.index}, which is not that label among the "
            f"log's arms {arms}; give the label as text"
        )
    for part in jax.tree.leaves(policy, lambda part: isinstance(part, Environment)):
        if isinstance(part, Environment) and (own := part.spec.arm_names) not in (None, arms):
            raise ValueError(f"policy {name!r} has the arms {own}, and the log {arms}; pass arms=")


def _row(answer: Answer, spec: Spec) -> dict[str, Any]:
    """By the rule of three, an outcome that so many rows never showed may still be that likely."""
    unseen = 3 * np.ptp(spec.ranges[0]) * answer.rounds / answer.rows
    half = np.maximum(answer.half_width, unseen)
    names = resource_labels(spec)
    spent = ["spent"] if len(names) == 1 else [f"spent {name}" for name in names]
    return {
        "reward": answer.reward,
        "reward_low": answer.reward - half,
        "reward_high": answer.reward + half,
        "rounds": answer.rounds,
        **dict(zip(spent, map(float, answer.spent), strict=True)),
        "rows": np.round(answer.rows),
    }


def evaluate(
    log: Any,
    policies: Mapping[str, Policy],
    horizon: int,
    budgets: Any,
    *,
    method: str = "replay",
    seed: int = 0,
    **columns: Any,
) -> pd.DataFrame:
    """What each policy would earn and spend in a run from the start, under the strict stop.

    The log's rows must be alike in distribution: their order is not used.

    Args:
        log: A data frame, a file of CSV, JSON Lines or Parquet, or a `read_log`.
        policies: By name.
        horizon: The rounds of one run.
        budgets: As in `run_trials`.
        method: `"replay"` suits any policy, and needs rows for three whole runs.
            `"doubly_robust"` uses all rows, for a policy that neither learns nor paces.
        seed: Of the shuffles, the folds and the policies' draws.
        **columns: For `read_log`, such as `arm`, `probability`, `reward`, `costs` and `features`.

    Returns:
        A row for each policy and budget, with `reward` and its 95% interval, `rounds`, `spent` and
        the `rows` that the estimate is worth. Where the log cannot answer, these are NaN, and both
        `note` and a warning say why.
    """
    import pandas as pd

    kind = METHODS[checks.choice("method", method, list(METHODS))]
    seed = int(checks.word("seed", seed))
    if not isinstance(policies, Mapping) or not policies:
        raise TypeError(
            f"policies must be a dict of names and policies, got {reprlib.repr(policies)}"
        )
    checks.count("horizon", horizon)  # before a long read
    if isinstance(log, Log) and columns:
        raise TypeError(f"log is read already, so it takes no {', '.join(columns)}")
    log = log if isinstance(log, Log) else read_log(log, **columns)
    stacked = checked_problem(log.spec, horizon, budgets)
    spec, amounts = log.spec, np.asarray(stacked.budgets)
    problems = [replace(stacked, budgets=row) for row in stacked.budgets]
    for name, policy in policies.items():
        _check(name, policy, problems[0])

    estimator, rows = kind(log, seed), []
    for name, policy in policies.items():
        for label, problem in zip(
            budget_labels(amounts.astype(str).astype(float)), problems, strict=True
        ):
            try:
                answer, note = estimator(policy, problem), ""
            except UnanswerableError as refusal:
                nothing = np.full(spec.n_resources, np.nan)
                answer, note = Answer(np.nan, np.nan, nothing, np.nan, np.nan), str(refusal)
                warnings.warn(f"the log cannot answer for {name!r}: {note}", stacklevel=2)
            rows.append({"policy": name, "budget": label, **_row(answer, spec), "note": note})
    return pd.DataFrame(rows)
