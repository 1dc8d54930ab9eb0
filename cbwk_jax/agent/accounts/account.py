"""The money of one resource. Amounts are whole numbers of a tiny unit, so that sums are exact."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from cbwk_jax.agent.accounts.open_costs import KNOWN, ArmCosts, OpenCosts
from cbwk_jax.engine.steps import PendingCosts

UNITS = 2.0**150  # in 1; every float32 is a whole number of them
_ROUNDING = 1 - 1e-6  # a spec's costs are float32
_BITS = 51  # to which a sum of decimal prices agrees with a decimal budget in float64


@dataclass(slots=True)
class Account:
    """What is spent, held and left.

    Attributes:
        limit: This period's budget; with carry-over, that of all periods so far.
        left: What the costs heard so far leave of the `limit`.
        stated: Each arm's greatest cost, if the agent has them.
        greatest_need: No arm needs more than this to be played.
        n_open: This period's choices whose costs have yet to come.
        held: The sum of what each of those holds.
        spent_otherwise: What has been spent since the start, beyond the arms' own sums.
        pending: Spending as the policy knows it.
        firm: The part of `held` that requests stated for themselves.
        granted: The part of the `limit` that is this period's own.
        first_round: Earlier choices were paid for by a budget that was written off.
        jump_gain: What each period of the calendar's latest jump added to the money in hand.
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
        self.state(self.stated)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Account:
        parts: Any = {"arms": [ArmCosts(**x) for x in stored["arms"]]}
        return Account(**(stored | parts | {"pending": PendingCosts(**stored["pending"])}))

    def state(self, greatest: list[float] | None) -> None:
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
        """What is kept back for the open choices together."""
        return self.held if self.stated else self.firm + int(self._open_costs.bound * UNITS)

    @property
    def rounding(self) -> int:
        """By so much may decimal prices seem to pass the limit, as 10 × 4.99 does 49.90."""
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
        # An arm that is not yet known may be tried, one choice at a time.
        spare = left - open.bound * _ROUNDING
        return arm.greatest <= max(spare, 0) / _ROUNDING if arm.count else spare > 0

    def payable(self, stated: list[float] | None) -> list[bool]:
        """For each arm, at the greatest costs that the request has `stated`, if it has."""
        if stated := stated or self.stated:
            room = max((self.left - self.bound + self.rounding) / UNITS, 0.0)
            return [amount <= room for amount in stated]
        open = self._open_costs
        return [self._admits(open, arm, arm.usual) for arm in self.arms]

    def amount(self, arm: int, estimate: float) -> float:
        """What a choice holds, unless its request says. An estimate may be a lower bound."""
        if self.stated:
            return self.stated[arm]
        own = self.arms[arm]
        if estimate <= own.usual:
            return own.usual
        return estimate if estimate < own.most else max(own.most, 0.0)

    def can_hold(self, arm: int, estimate: float) -> bool:
        """For an arm that is `payable`, where the policy expects more than its usual cost."""
        own, amount = self.arms[arm], self.amount(arm, estimate)
        if self.stated or amount <= own.usual:
            return True
        return self._admits(self._open_costs, own, amount)

    def drop_rounding(self) -> None:
        """Costs that pass the limit only by rounding add up to the limit."""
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
        """Under carry-over: give up what is left, and let it pay for the choices made so far."""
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
            arm.reconsider(amount / UNITS)
        self.state(self.stated)

    def revise(self, amount: int, carry_over: bool, is_unlimited: bool, round: int) -> None:
        """Replace this period's own budget. One of 0 also stops the spending of what was saved,
        and what was spent without a limit is no debt of later periods."""
        spare, added = self.left - self.held, amount - self.granted
        if carry_over and (amount == 0 or (is_unlimited and spare + added < 0)):
            self.granted = max(amount, self.granted - max(spare, 0))  # what was used stands
            self.write_off(round)
        else:
            self.granted = amount
            self.add(added)
