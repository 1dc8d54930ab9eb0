"""Imputed costs for resources that a request could not use, such as another team's budget.

A cost of 0 there says nothing about the requests that do use the resource, and would pull their
estimates down. So the policy learns what the request would probably have cost in that resource.
"""

from __future__ import annotations

from collections.abc import Sequence

from cbwk_jax.agent.accounts.resources import Accounts
from cbwk_jax.agent.choices import KeptChoice


def _size(costs: Sequence[float], scales: Sequence[float]) -> float:
    return sum(abs(cost) / scale for cost, scale in zip(costs, scales, strict=True))


def note_costs(accounts: Accounts, choice: KeptChoice, scales: Sequence[float]) -> None:
    """Add the costs of a request with its own `greatest_cost` to the arm's `drawn` sums."""
    assert choice.cost
    size = _size(choice.cost, scales)
    for k in (k for k, held, _ in choice.reservations if held):
        arm = accounts.each[k].arms[choice.arm]
        arm.drawn, arm.drawn_sizes = arm.drawn + choice.cost[k], arm.drawn_sizes + size


def imputed_costs(
    accounts: Accounts, choice: KeptChoice, costs: Sequence[float], scales: Sequence[float]
) -> list[float]:
    """Give each unusable resource the share of the total cost that it has when the arm uses it."""
    size, found = _size(costs, scales), list(costs)
    for k in (k for k, held, _ in choice.reservations if not held and not costs[k]):
        if (arm := accounts.each[k].arms[choice.arm]).drawn_sizes:
            found[k] = size * arm.drawn / arm.drawn_sizes
    return found
