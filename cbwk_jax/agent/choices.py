"""A choice, as the caller gets it and as the agent keeps it."""

from __future__ import annotations

import operator
from collections import OrderedDict
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from cbwk_jax.agent.accounts.account import UNITS
from cbwk_jax.storage.events import Id

REMEMBERED = 10_000  # closed choices of each kind
EXPIRED, CANCELLED = "expired", "cancelled"
# For each account: its number, and what one choice has held and estimated in it.
Reservations = list[tuple[int, int, int]]


class Choice(NamedTuple):
    """`arm` is an index, or None if nothing can be paid for; then `id` is None too."""

    id: int | str | None
    arm: int | None
    probability: float


@dataclass(slots=True)
class KeptChoice:
    """A choice, with as much of its outcome as has come.

    Attributes:
        opening: Its period, as `Accounts` counts them.
        reward: As the policy is taught it, like the `cost`.
        outliers: The reward or the cost as it was reported, where that differs. Under `untaught`
            are the targets of the samples that must teach nothing.
        fingerprint: A hash of its features, if its id is the caller's.
        fate: `EXPIRED` or `CANCELLED`, if it closed without a whole outcome.
        is_stated: Whether its request stated the greatest costs.
        default_reward: What stands for a reward that is missing once it has expired, like the
            `default_cost`.
        sample: The bytes of its `PendingSample`, from the end of its round until nothing more can
            be learned from it.
    """

    arm: int
    probability: float
    reward_estimate: float
    opening: int
    reservations: Reservations
    round: int
    time: float
    reward: float | None = None
    cost: list[float] | None = None
    outliers: dict[str, Any] | None = None
    fingerprint: int | None = None
    fate: str | None = None
    is_stated: bool = False
    default_reward: float | None = None
    default_cost: list[float] | None = None
    sample: bytes = b""

    def reported(self, part: str) -> Any:
        return (self.outliers or {}).get(part, getattr(self, part))

    @property
    def held(self) -> list[float]:
        return [held / UNITS for _, held, _ in self.reservations]

    @property
    def booked(self) -> list[float]:
        """What stands in the accounts, once its cost has come or it has closed."""
        if self.cost is not None:
            return self.reported("cost")
        return self.default_cost or [0.0 if self.fate == CANCELLED else x for x in self.held]

    def as_json(self) -> list[Any]:
        return [*_plain_fields(self), self.sample.hex()]

    @staticmethod
    def from_json(*stored: Any) -> KeptChoice:
        return replace(KeptChoice(*stored[:-1]), sample=bytes.fromhex(stored[-1]))


_plain_fields = operator.attrgetter(*(x.name for x in fields(KeptChoice)[:-1]))
Choices = OrderedDict[Id, KeptChoice]


@dataclass(slots=True)
class ClosedChoices:
    """The latest, so that a repeated call is harmless and a late cost can be booked."""

    paid: Choices = field(default_factory=OrderedDict)
    unpaid: Choices = field(default_factory=OrderedDict)

    def add(self, id: Id, choice: KeptChoice) -> None:
        own = self.unpaid
        if choice.fate != EXPIRED:
            choice.sample = b""
        if choice.cost is not None:
            choice.reservations, own = [], self.paid
        own[id] = choice
        if len(own) > REMEMBERED:
            own.popitem(last=False)

    def before(self, round: int) -> ClosedChoices:
        groups = (
            {id: x for id, x in own.items() if x.round < round} for own in (self.paid, self.unpaid)
        )
        return ClosedChoices(*map(OrderedDict, groups))

    def get(self, id: Id) -> KeptChoice | None:
        return self.paid.get(id) or self.unpaid.get(id)

    def values(self) -> list[KeptChoice]:
        return [*self.paid.values(), *self.unpaid.values()]
