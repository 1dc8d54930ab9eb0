"""An agent's money. Amounts are whole numbers of a tiny unit, so that sums are exact."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import trunc
from typing import Any

from cbwk_jax.agent.costs import KNOWN, ArmCosts, OpenCosts
from cbwk_jax.engine.steps import PendingCosts

UNITS = 2.0**150  # in 1; every float32 is a whole number of them
_ROUNDING = 1 - 1e-6  # a spec's costs are float32


@dataclass(slots=True)
class Account:
    """The money of one resource.

    Attributes:
        limit: This period's budget.
        left: What the costs heard so far leave of the `limit`.
        stated: Each arm's greatest cost, if the caller gave them.
        greatest_need: No arm needs more than this to be played.
        n_open: This period's choices whose costs have yet to come.
        held: The sum of what each of those holds.
        spent: Since the start.
        pending: Spending as the policy knows it.
    """

    limit: int
    left: int
    arms: list[ArmCosts]
    stated: list[float] | None
    greatest_need: float = 0.0
    n_open: int = 0
    held: int = 0
    spent: int = 0
    pending: PendingCosts = field(default_factory=PendingCosts)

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
    def bound(self) -> int:
        """What is kept back for the open choices together."""
        if self.stated:
            return self.held
        return int(OpenCosts.of(self.arms, self.held / UNITS).bound * UNITS)

    def _fits(self, amount: float) -> bool:
        """The sum is rounded once, so ten times 0.1 fits into 1. What is free always fits."""
        total = self.limit - self.left + self.held + int(amount * UNITS)
        return amount <= 0 or float(total) <= float(self.limit)

    def _admits(self, open: OpenCosts, arm: ArmCosts, held: float) -> bool:
        left = self.left / UNITS
        if arm.most <= 0 or open.with_another(arm, held).bound * _ROUNDING <= left:
            return True
        if arm.count >= KNOWN or arm.n_open:
            return False
        # An arm that is not yet known may be tried, one choice at a time.
        spare = left - open.bound * _ROUNDING
        return arm.greatest <= max(spare, 0) / _ROUNDING if arm.count else spare > 0

    def payable(self) -> list[bool]:
        if self.stated:
            return list(map(self._fits, self.stated))
        open = OpenCosts.of(self.arms, self.held / UNITS)
        return [self._admits(open, arm, arm.usual) for arm in self.arms]

    def can_hold(self, arm: int, amount: float) -> bool:
        """For an arm that is `payable`, where the policy expects more than its usual cost."""
        own = self.arms[arm]
        if self.stated or amount <= own.usual:
            return True
        return self._admits(OpenCosts.of(self.arms, self.held / UNITS), own, amount)

    def refill(self, amount: int, carry_over: bool) -> None:
        if carry_over:
            self.limit, self.left = self.limit + amount, self.left + amount
        else:
            self.limit = self.left = amount
            self.held = self.n_open = self.pending.spent = 0
        for arm in self.arms:
            arm.n_open *= carry_over
            arm.reconsider(amount / UNITS)
        self.state(self.stated)


# For each account: its number, and what one choice has held and estimated in it.
Reservations = list[tuple[int, int, int]]


@dataclass(slots=True)
class Accounts:
    """`opening` counts the refills that did not carry over. A cost belongs to the
    period in which its choice was made.
    """

    each: list[Account]
    opening: int = 0

    def payable(self) -> list[bool]:
        return list(map(all, zip(*(account.payable() for account in self.each), strict=True)))

    def outlook(self) -> tuple[list[float], bool]:
        """What the policy is shown as remaining, and whether some arm may be too expensive."""
        shown, is_tight = [], False
        for account in self.each:
            left = account.left
            shown.append((account.limit - account.pending.spent) / UNITS if left >= 0 else 0.0)
            if account.stated:
                is_tight |= (left - account.held) / UNITS <= account.greatest_need
            else:
                is_tight |= left / UNITS <= (account.n_open + 1) * account.greatest_need
        return shown, is_tight

    def amounts(self, arm: int, estimates: Sequence[float]) -> list[float]:
        """What a choice of a real arm holds. An estimate may be a lower bound on that."""
        amounts: list[float] = []
        for account in self.each:
            own, estimate = account.arms[arm], estimates[len(amounts)]
            if account.stated:
                amounts.append(account.stated[arm])
            elif estimate <= own.usual:
                amounts.append(own.usual)
            else:
                amounts.append(estimate if estimate < own.most else max(own.most, 0.0))
        return amounts

    def can_hold(self, arm: int, amounts: Sequence[float]) -> bool:
        return all(x.can_hold(arm, held) for x, held in zip(self.each, amounts, strict=True))

    def hold(self, arm: int, amounts: Sequence[float], estimates: Sequence[float]) -> Reservations:
        if arm == len(self.each[0].arms):  # the null arm
            return [(k, 0, 0) for k in range(len(self.each))]
        reservations = []
        for k, account in enumerate(self.each):
            held, estimated = trunc(amounts[k] * UNITS), trunc(estimates[k] * UNITS)
            account.held += held
            account.n_open += 1
            account.arms[arm].n_open += 1
            account.pending.add(estimated)
            reservations.append((k, held, estimated))
        return reservations

    def settle(
        self,
        opening: int,
        arm: int,
        reservations: Reservations,
        costs: Sequence[float],
        believed: Sequence[float],
    ) -> None:
        """Book the `costs` in place of the holds. The policy is charged the `believed` ones."""
        is_current, is_real = opening == self.opening, arm < len(self.each[0].arms)
        for k, held, estimated in reservations:
            account, cost = self.each[k], trunc(costs[k] * UNITS)
            account.spent += cost
            error = cost - estimated
            told = error if believed is costs else int(believed[k] * UNITS) - estimated
            account.pending.correct(told, error if is_current else 0)
            if is_current:
                account.left -= cost
                if is_real:
                    account.held -= held
                    account.n_open -= 1
                    account.arms[arm].n_open -= 1

    def rebook(
        self,
        opening: int,
        booked: Sequence[float],
        costs: Sequence[float],
        believed: Sequence[float],
    ) -> None:
        """Replace the costs that were `booked` when a choice closed without its own."""
        for account, before, cost, told in zip(self.each, booked, costs, believed, strict=True):
            error = int(cost * UNITS) - int(before * UNITS)
            in_period = error * (opening == self.opening)
            account.spent += error
            account.left -= in_period
            account.pending.correct(int(told * UNITS) - int(before * UNITS), in_period)

    def charge(self, reservations: Reservations) -> list[float]:
        """What the policy is told that a round cost: its estimate, and the errors found since."""
        charged = []
        for k, _, estimated in reservations:
            charged.append(self.each[k].pending.charge(estimated) / UNITS)
        return charged

    def refill(self, amounts: Sequence[int], carry_over: bool) -> None:
        self.opening += not carry_over
        for account, amount in zip(self.each, amounts, strict=True):
            account.refill(amount, carry_over)
