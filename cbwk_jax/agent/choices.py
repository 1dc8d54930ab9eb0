"""A choice, as the caller gets it and as the agent keeps it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from cbwk_jax.agent.accounts import Reservations


class Choice(NamedTuple):
    """`arm` is an index, or None if nothing can be paid for; then `id` is None too."""

    id: int | None
    arm: int | None
    probability: float


@dataclass(slots=True)
class Open:
    """It awaits its `reward` or its `cost`.

    The latest has no `letter` yet, and only an agent with a log keeps the `request`.
    """

    arm: int
    probability: float
    reward_estimate: float
    opening: int
    stakes: Reservations
    reward: float | None = None
    cost: list[float] | None = None
    letter: bytes = b""
    request: bytes = b""

    def fields(self) -> list[Any]:
        """As JSON holds them."""
        plain = self.arm, self.probability, self.reward_estimate, self.opening, self.stakes
        return [*plain, self.reward, self.cost, self.letter.hex(), self.request.hex()]

    @staticmethod
    def of(*fields: Any) -> Open:
        given: list[Any] = [*fields[:-2], *map(bytes.fromhex, fields[-2:])]
        return Open(*given)
