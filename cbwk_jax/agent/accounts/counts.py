"""An agent's counts of requests, rewards and incidents. Its costs are in the accounts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from cbwk_jax.agent.accounts.account import UNITS
from cbwk_jax.agent.accounts.resources import Accounts
from cbwk_jax.engine.grades import Grades


@dataclass(slots=True)
class Counts:
    """Counts since the agent began. The lists have an entry for each action."""

    plays: list[int]
    rewards: list[int]
    reward_sums: list[float]
    refusals: int = 0
    expiries: int = 0
    missing_rewards: int = 0
    late_rewards: int = 0
    cancellations: int = 0
    corrections: int = 0
    above_greatest_cost: int = 0
    clock_jumps: int = 0

    @staticmethod
    def of(n_actions: int) -> Counts:
        return Counts([0] * n_actions, [0] * n_actions, [0.0] * n_actions)

    def add_arm(self, place: int) -> None:
        for each in (self.plays, self.rewards, self.reward_sums):
            each.insert(place, 0)


@dataclass(slots=True)
class PeriodTotals:
    """This period's `requests` and their total `reward`, for current or later constraints.

    A reward that has not arrived counts as its estimate. `costs_before` is what this period had
    spent before these totals began, and is left out of `costs`.
    """

    requests: int = 0
    reward: float = 0.0
    grades: Grades = field(default_factory=Grades)
    costs_before: list[int] | None = None

    @staticmethod
    def from_json(stored: dict[str, Any]) -> PeriodTotals:
        parts: Any = {"grades": Grades(**stored["grades"])}
        return PeriodTotals(**(stored | parts))

    def costs(self, accounts: Accounts) -> list[float]:
        before = self.costs_before or [0] * len(accounts.each)
        return [(x.pending.spent - y) / UNITS for x, y in zip(accounts.each, before, strict=True)]
