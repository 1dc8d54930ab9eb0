"""The account of one resource. Amounts are integers of a tiny unit, so that sums are exact."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from cbwk_jax.agent.accounts.open_costs import KNOWN, ArmCosts, OpenCosts
from cbwk_jax.engine.steps import PendingCosts

UNITS = 2.0**150  # units in an amount of 1; every float32 is a whole number of units
_ROUNDING = 1 - 1e-6  # a spec's costs are float32
_BITS = 51  # in float64, a sum of decimal prices matches a decimal budget to this many bits


@dataclass(slots=True)
class Account:
    """What is spent, held and left of one resource. Integer amounts are in `UNITS`.

    Attributes:
        limit: This period's budget; with carry-over, that of all periods so far.
        left: The `limit` minus the costs booked so far.
        stated: Each arm's `greatest_cost`, if the agent has that setting.
        greatest_need: The most money that any arm needs in order to be played.
        n_open: This period's choices that await a cost, except those counted in `firm`.
        held: The sum of the holds of this period's choices that await a cost.
        spent_otherwise: Spending since the start that is in no arm's own `spent`.
        pending: Spending as the policy sees it, with estimates for the costs still to come.
        firm: The part of `held` for requests that came with their own `greatest_cost`.
        granted: The part of the `limit` that this period added.
        first_round: Choices before this round were paid from a budget that was written off.
        jump_gain: The money gained for each period of the calendar's latest jump.
    """

    limit: int
    left: int
    arms: list[ArmCosts]
    stated: list[float] | None
    greatest_need: float = 0.0
    n_open: int = 0
    held: int = 0
    spent_otherwise: int = 0
    pending: PendingCosts = field(default_factory=PendingCosts)
    firm: int = 0
    granted: int = 0
    first_round: int = 0
    jump_gain: int = 0

    def __post_init__(self) -> None:
        self.set_stated(self.stated)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Account:
        parts: Any = {"arms": [ArmCosts(**x) for x in stored["arms"]]}
        return Account(**(stored | parts | {"pending": PendingCosts(**stored["pending"])}))

    def set_stated(self, greatest: list[float] | None) -> None:
        self.stated = greatest
        self.greatest_need = max(greatest or [max(arm.most, arm.top) for arm in self.arms])

    @property
    def spent(self) -> int:
        return self.spent_otherwise + sum(arm.spent for arm in self.arms)

    @property
    def _open_costs(self) -> OpenCosts:
        return OpenCosts.of(self.arms, (self.held - self.firm) / UNITS)

    @property
    def bound(self) -> int:
        """The amount reserved for all open choices together."""
        return self.held if self.stated else self.firm + int(self._open_costs.bound * UNITS)

    @property
    def rounding(self) -> int:
        """How far rounding may take decimal prices past the limit, as 10 × 4.99 passes 49.90."""
        return abs(self.limit) >> _BITS

    @property
    def remaining(self) -> int:
        remaining = self.left - self.bound
        return 0 if -self.rounding <= remaining < 0 else remaining

    def _admits(self, open: OpenCosts, arm: ArmCosts, held: float) -> bool:
        left = (self.left - self.firm) / UNITS
        if arm.most <= 0 or open.with_another(arm, held).bound * _ROUNDING <= left:
            return True
        if arm.count >= KNOWN or arm.n_open:
            return False
        # An arm with few observed costs may still be tried, one choice at a time.
        spare = left - open.bound * _ROUNDING
        return arm.greatest <= max(spare, 0) / _ROUNDING if arm.count else spare > 0

    def payable(self, stated: list[float] | None) -> list[bool]:
        """Whether each arm is affordable, at the request's `stated` greatest costs if given."""
        if stated := stated or self.stated:
            room = max((self.left - self.bound + self.rounding) / UNITS, 0.0)
            return [amount <= room for amount in stated]
        open = self._open_costs
        return [self._admits(open, arm, arm.usual) for arm in self.arms]

    def amount(self, arm: int, estimate: float) -> float:
        """The default hold for a choice. The policy's estimate may be low, so it only raises it."""
        if self.stated:
            return self.stated[arm]
        own = self.arms[arm]
        if estimate <= own.usual:
            return own.usual
        return estimate if estimate < own.most else max(own.most, 0.0)

    def can_hold(self, arm: int, estimate: float) -> bool:
        """Whether a `payable` arm is still affordable if the estimate is above its usual cost."""
        own, amount = self.arms[arm], self.amount(arm, estimate)
        if self.stated or amount <= own.usual:
            return True
        return self._admits(self._open_costs, own, amount)

    def drop_rounding(self) -> None:
        """If the costs exceed the limit only by rounding, book them as exactly the limit."""
        if -self.rounding <= self.left < 0:
            self.spent_otherwise += self.left
            self.pending.spent += self.left
            self.left = 0

    def add(self, amount: int) -> None:
        self.limit, self.left = self.limit + amount, self.left + amount

    def _forget_holds(self) -> None:
        self.held = self.firm = self.n_open = 0
        for arm in self.arms:
            arm.n_open = 0

    def write_off(self, round: int) -> None:
        """With carry-over: give up the money left, and let it cover the choices made so far."""
        self.left, self.first_round, self.jump_gain = min(self.left, 0), round, 0
        self.limit = self.pending.spent + self.left
        self._forget_holds()

    def refill(self, amount: int, carry_over: bool) -> None:
        if not carry_over:
            self.limit = self.left = self.pending.spent = 0
            self._forget_holds()
        self.add(amount)
        self.granted = amount
        for arm in self.arms:
            arm.forget_if_prohibitive(amount / UNITS)
        self.set_stated(self.stated)

    def revise(self, amount: int, carry_over: bool, is_unlimited: bool, round: int) -> None:
        """Replace the budget that this period added.

        With carry-over, a budget of 0 also gives up the savings, and spending under an infinite
        budget leaves no debt for later periods.
        """
        spare, added = self.left - self.held, amount - self.granted
        if carry_over and (amount == 0 or (is_unlimited and spare + added < 0)):
            self.granted = max(amount, self.granted - max(spare, 0))  # keep what was already used
            self.write_off(round)
        else:
            self.granted = amount
            self.add(added)
