"""What `Agent.status` reports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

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


def status(rounds: Rounds) -> dict[str, Any]:
    config, clock, arrivals = rounds.config, rounds.clock, rounds.arrivals
    accounts = dict(zip(resource_labels(config.spec), rounds.accounts.each, strict=True))
    first = clock.start + period_start(clock.period, clock.horizon, clock.periods)
    so_far, to_come = max(clock.round - first, 0), max(clock.end - clock.round, 0)

    def pace(account: Account) -> float | None:
        """With carry-over, the `limit` is that of all periods so far."""
        used = account.limit - account.left + account.held
        seen = clock.round if config.carry_over else so_far
        return used / account.limit * (seen + to_come) / seen if seen and account.limit else None

    ends = arrivals and datetime.fromtimestamp(arrivals.end, ZoneInfo(config.timezone)).isoformat()
    return {
        **{key: {name: of(x) for name, x in accounts.items()} for key, of in AMOUNTS.items()},
        "pace": {name: pace(account) for name, account in accounts.items()},
        "requests": clock.round,
        "period_requests": so_far,
        "expected_requests": so_far + to_come,
        "period_ends": ends,
        "open": len(rounds.open),
        **asdict(rounds.counts),
        "plays": dict(zip(config.labels, rounds.counts.plays, strict=True)),
        "out_of_range": rounds.outliers.count,
    }
