"""What a choice teaches of a resource that its request ruled out, such as another team's budget.

Its cost of 0 there says nothing of the requests that do draw on that resource, and would pull
their estimates down. So the policy learns what it would likely have cost, had it drawn on it.
"""

from __future__ import annotations

from collections.abc import Sequence

from cbwk_jax.agent.accounts.resources import Accounts
from cbwk_jax.agent.choices import KeptChoice


def _size(costs: Sequence[float], scales: Sequence[float]) -> float:
    return sum(abs(cost) / scale for cost, scale in zip(costs, scales, strict=True))


def note_costs(accounts: Accounts, choice: KeptChoice, scales: Sequence[float]) -> None:
    """For a choice whose request stated its greatest costs, once its own have come."""
    assert choice.cost
    size = _size(choice.cost, scales)
    for k in (k for k, held, _ in choice.reservations if held):
        arm = accounts.each[k].arms[choice.arm]
        arm.drawn, arm.drawn_sizes = arm.drawn + choice.cost[k], arm.drawn_sizes + size


def imputed_costs(
    accounts: Accounts, choice: KeptChoice, costs: Sequence[float], scales: Sequence[float]
) -> list[float]:
    """Each is the same share of the whole outcome as when this arm has drawn on that resource."""
    size, found = _size(costs, scales), list(costs)
    for k in (k for k, held, _ in choice.reservations if not held and not costs[k]):
        if (arm := accounts.each[k].arms[choice.arm]).drawn_sizes:
            found[k] = size * arm.drawn / arm.drawn_sizes
    return found
