"""A choice, in the form that `act` returns and in the fuller form that the agent keeps."""

from __future__ import annotations

import operator
from collections import OrderedDict
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from cbwk_jax.agent.accounts.account import UNITS
from cbwk_jax.storage.events import Id

REMEMBERED = 10_000  # closed choices with a cost, and as many without
EXPIRED, CANCELLED = "expired", "cancelled"
# For each resource: its index, a choice's hold, and the policy's cost estimate, both in `UNITS`.
Reservations = list[tuple[int, int, int]]


class Choice(NamedTuple):
    """What `act` returns. `arm` is an index. If no arm is affordable, `arm` and `id` are None."""

    id: int | str | None
    arm: int | None
    probability: float


@dataclass(slots=True)
class KeptChoice:
    """A choice, with as much of its outcome as has arrived.

    Attributes:
        opening: The number of the period in which it was made; see `Accounts.opening`.
        reward: The value for the policy, which an outlier may have altered. `cost` is the same.
        outliers: The reported `"reward"` or `"cost"`, where it differs from the value above.
            `"untaught"` lists the targets whose samples the policy must not learn from.
        fingerprint: A hash of its features, if the caller supplied its id.
        fate: `EXPIRED` or `CANCELLED`, if it closed without a whole outcome.
        is_stated: Whether its request came with its own `greatest_cost`.
        default_reward: Replaces a missing reward after expiry, as `default_cost` does a cost.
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
        """The amounts that the accounts record, once the cost has come or the choice has closed."""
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
    """The latest closed choices, so that repeated calls are harmless and late costs are booked."""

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
