"""What `Agent.status` reports."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from cbwk_jax.agent.accounts.account import UNITS, Account
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.core.labels import arm_labels, resource_labels
from cbwk_jax.core.periods import period_start
from cbwk_jax.core.protocols.constraints import Row
from cbwk_jax.core.protocols.messages import NINETY_PERCENT
from cbwk_jax.engine.grades import Grades

AMOUNTS: dict[str, Callable[[Account], float]] = {
    "spent": lambda account: account.spent / UNITS,
    "budget": lambda account: account.limit / UNITS,
    "spent_of_budget": lambda account: (account.limit - account.left) / UNITS,
    "held": lambda account: account.bound / UNITS,
    "remaining": lambda account: account.remaining / UNITS,
}
_LIMITED = ("budget", "remaining")


def amounts(rounds: Rounds, name: str) -> list[float]:
    """The amount that `AMOUNTS` lists under `name`, for each resource."""
    is_limited, config = name in _LIMITED, rounds.config
    return [
        math.inf if is_limited and config.is_unlimited(k, account.limit) else AMOUNTS[name](account)
        for k, account in enumerate(rounds.accounts.each)
    ]


def _value(row: Row, requests: float, sums: list[float]) -> float | None:
    base = requests if row.per is None else sums[row.per]
    return sums[row.outcome] / base if base else None


def _interval(row: Row, totals: list[float], grades: Grades) -> list[float] | None:
    """A constraint's 90% interval, or None if it is unbounded or no error can be estimated yet."""
    requests, reward, *costs, error = totals
    ends = reward - NINETY_PERCENT * error, reward + NINETY_PERCENT * error
    values: Any = [_value(row, requests, [end, *costs]) for end in ends]
    is_unknown = grades.asked > grades.graded and not error
    is_unbounded = None in values or (row.per == 0 and ends[0] * ends[1] < 0)
    return None if is_unknown or is_unbounded else sorted(values)


def _constraints(rounds: Rounds) -> dict[str, Any]:
    """Each constraint's mean or ratio in this period, and its violation if the period ended now."""
    if not (constraints := rounds.compiled.agent.problem.spec.constraints):
        return {}
    totals, grades, found = rounds.totals(), rounds.tally.grades, dict[str, Any]()
    requests, *sums, _ = totals
    violations = constraints.violation(np.array(sums), requests).tolist()
    each = zip(rounds.config.stated_constraints, constraints.rows, violations, strict=True)
    for stated, row, violation in each:
        own = found[str(stated)] = {"value": _value(row, requests, sums), "violation": violation}
        if 0 in (row.outcome, row.per):
            own["graded"] = min(grades.graded / grades.asked, 1.0) if grades.asked else None
            own["interval"] = _interval(row, totals, grades)
    return {"constraints": found}


def _by_arm(rounds: Rounds) -> dict[str, Any]:
    config, counts, arms = rounds.config, rounds.counts, arm_labels(rounds.config.spec)
    accounts = list(zip(resource_labels(config.spec), rounds.accounts.each, strict=True))
    means = (
        total / n if n else None
        for total, n in zip(counts.reward_sums, counts.rewards, strict=True)
    )
    return {
        "plays": dict(zip(config.labels, counts.plays, strict=True)),
        "spent_by_arm": {
            arm: {name: account.arms[i].spent / UNITS for name, account in accounts}
            for i, arm in enumerate(arms)
        },
        "rewards_by_arm": dict(zip(arms, counts.rewards, strict=False)),
        "mean_reward_by_arm": dict(zip(arms, means, strict=False)),
        "retired": list(config.retired),
    }


def status(rounds: Rounds) -> dict[str, Any]:
    config, clock, arrivals = rounds.config, rounds.clock, rounds.arrivals
    first = clock.start + period_start(clock.period, clock.horizon, clock.periods)
    so_far, to_come = max(clock.round - first, 0), max(clock.end - clock.round, 0)

    def by_resource(values: Iterable[float | None]) -> dict[str, float | None]:
        """Label the values by resource. Infinity becomes None, since JSON cannot hold it."""
        each = zip(resource_labels(config.spec), values, strict=True)
        return {name: None if value == math.inf else value for name, value in each}

    def pace(account: Account) -> float | None:
        """With carry-over, `limit` covers all periods so far, so all their requests count too."""
        used = account.limit - account.left + account.held
        seen = clock.round if config.carry_over else so_far
        return used / account.limit * (seen + to_come) / seen if seen and account.limit else None

    ends = arrivals and datetime.fromtimestamp(arrivals.end, ZoneInfo(config.timezone)).isoformat()
    return {
        **{key: by_resource(amounts(rounds, key)) for key in AMOUNTS},
        "pace": by_resource(
            pace(account) if budget < math.inf else None
            for account, budget in zip(rounds.accounts.each, amounts(rounds, "budget"), strict=True)
        ),
        **_constraints(rounds),
        "requests": clock.round,
        "period_requests": so_far,
        "expected_requests": so_far + to_come,
        "period_ends": ends,
        "open": len(rounds.open),
        **{name: n for name, n in asdict(rounds.counts).items() if isinstance(n, int)},
        "out_of_range": rounds.outliers.count,
        **_by_arm(rounds),
    }
