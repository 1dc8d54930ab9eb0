"""What `Agent.status` reports."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from cbwk_jax.agent.accounts import UNITS, Account
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.core.labels import resource_labels
from cbwk_jax.core.periods import period_start

AMOUNTS: dict[str, Callable[[Account], float]] = {
    "spent": lambda account: account.spent / UNITS,
    "budget": lambda account: account.limit / UNITS,
    "spent_of_budget": lambda account: (account.limit - account.left) / UNITS,
    "held": lambda account: account.bound / UNITS,
    "remaining": lambda account: (account.left - account.bound) / UNITS,
}
_LIMITED = ("budget", "remaining")


def amounts(rounds: Rounds, name: str) -> list[float]:
    """One of the `AMOUNTS`, for each resource."""
    is_limited, config = name in _LIMITED, rounds.config
    return [
        math.inf if is_limited and config.is_unlimited(k, account.limit) else AMOUNTS[name](account)
        for k, account in enumerate(rounds.accounts.each)
    ]


def _constraints(rounds: Rounds) -> dict[str, Any]:
    """This period's mean or ratio so far, and its violation if the period ended now."""
    if not rounds.tally:
        return {}
    constraints, found = rounds.compiled.agent.problem.spec.constraints, {}
    assert constraints
    requests, *sums = rounds.tally.totals(rounds.accounts)
    violations = constraints.violation(np.array(sums), requests).tolist()
    each = zip(rounds.config.stated_constraints, constraints.rows, violations, strict=True)
    for stated, row, violation in each:
        base = requests if row.per is None else sums[row.per]
        found[str(stated)] = {
            "value": sums[row.outcome] / base if base else None,
            "violation": violation,
        }
    return {"constraints": found}


def status(rounds: Rounds) -> dict[str, Any]:
    config, clock, arrivals = rounds.config, rounds.clock, rounds.arrivals
    first = clock.start + period_start(clock.period, clock.horizon, clock.periods)
    so_far, to_come = max(clock.round - first, 0), max(clock.end - clock.round, 0)

    def by_resource(values: Iterable[float | None]) -> dict[str, float | None]:
        """JSON has no infinity."""
        each = zip(resource_labels(config.spec), values, strict=True)
        return {name: None if value == math.inf else value for name, value in each}

    def pace(account: Account) -> float | None:
        """With carry-over, the `limit` is that of all periods so far."""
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
        **asdict(rounds.counts),
        "plays": dict(zip(config.labels, rounds.counts.plays, strict=True)),
        "out_of_range": rounds.outliers.count,
    }
