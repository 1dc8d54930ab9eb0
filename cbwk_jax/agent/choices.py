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
class OpenChoice:
    """A choice that awaits its `reward` or its `cost`.

    `sample` holds the bytes of its `PendingSample`, which the latest choice does not have yet.
    Only an agent with a log keeps the `request`.
    """

    arm: int
    probability: float
    reward_estimate: float
    opening: int
    reservations: Reservations
    reward: float | None = None
    cost: list[float] | None = None
    sample: bytes = b""
    request: bytes = b""

    def fields(self) -> list[Any]:
        """As JSON holds them."""
        plain = self.arm, self.probability, self.reward_estimate, self.opening, self.reservations
        return [*plain, self.reward, self.cost, self.sample.hex(), self.request.hex()]

    @staticmethod
    def of(*fields: Any) -> OpenChoice:
        given: list[Any] = [*fields[:-2], *map(bytes.fromhex, fields[-2:])]
        return OpenChoice(*given)
