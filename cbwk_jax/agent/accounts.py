"""An agent's money. Amounts are whole numbers of a tiny unit, so that sums are exact."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from cbwk_jax.engine.steps import PendingCosts

UNITS = 2.0**150  # in 1; every float32 is a whole number of them


@dataclass(slots=True)
class Account:
    """The money of one resource.

    Attributes:
        limit: This period's budget.
        left: What the costs heard so far leave of the `limit`.
        needs: What each arm needs to be played: its greatest cost if that `is_stated`, and
            otherwise the mean of its costs so far, of which there are `counts`.
        greatest_need: No arm has needed more.
        guess: What an arm holds before its first cost is known.
        held: What this period's open choices hold of what is `left`.
        spent: Since the start.
        pending: Spending as the policy knows it.
    """

    limit: int
    left: int
    needs: list[float]
    counts: list[int]
    is_stated: bool
    greatest_need: float
    guess: float
    held: int = 0
    spent: int = 0
    pending: PendingCosts = field(default_factory=PendingCosts)

    @staticmethod
    def of(limit: int, greatest: list[float] | None, guess: float, n_arms: int) -> Account:
        """An arm without a cost so far needs only that something is left, and holds the `guess`."""
        needs = greatest or [1e-12 * limit / UNITS] * n_arms
        return Account(limit, limit, needs, [0] * n_arms, bool(greatest), max(needs), guess)

    def can_pay(self, amount: float) -> bool:
        """The sum is rounded once, so ten times 0.1 fits into 1. What is free always fits."""
        total = self.limit - self.left + self.held + int(amount * UNITS)
        return amount <= 0 or float(total) <= float(self.limit)

    def hear(self, arm: int, mean: float, n: int = 1) -> None:
        """Take in the mean of n costs."""
        self.counts[arm] += n
        self.needs[arm] += (mean - self.needs[arm]) * (n / self.counts[arm])
        if mean > self.greatest_need:
            self.greatest_need = mean

    def refill(self, amount: int, carry_over: bool) -> None:
        if carry_over:
            self.limit, self.left = self.limit + amount, self.left + amount
        else:
            self.limit = self.left = amount
            self.held = self.pending.spent = 0


# For each account: its number, and what one choice has held and estimated in it.
Reservations = list[tuple[int, int, int]]


@dataclass(slots=True)
class Accounts:
    """`opening` counts the refills that did not carry over. A cost belongs to the
    period in which its choice was made.
    """

    each: list[Account]
    opening: int = 0

    def can_pay(self, arm: int) -> bool:
        return all(account.can_pay(account.needs[arm]) for account in self.each)

    def outlook(self) -> tuple[list[float], bool]:
        """What the policy is shown as remaining, and whether some arm may be too expensive."""
        shown, is_tight = [], False
        for account in self.each:
            shown.append((account.limit - account.pending.spent) / UNITS)
            is_tight |= (account.left - account.held) / UNITS <= account.greatest_need
        return shown, is_tight

    def hold(self, arm: int, estimates: Sequence[float]) -> Reservations | None:
        """Reserve money for the arm, or return None if it cannot be paid for.

        An estimate may be a lower bound, so more than that may be held.
        """
        reservations = []
        for k, account in enumerate(self.each):
            amount, estimate = account.needs[arm], estimates[k]
            if account.is_stated:
                pass
            elif not account.counts[arm]:
                amount = max(estimate, account.guess)
            elif estimate > amount and not account.can_pay(amount := estimate):
                return None
            reservations.append(
                (k, int(amount * UNITS) if amount > 0 else 0, int(estimate * UNITS))
            )
        for k, held, estimated in reservations:
            account = self.each[k]
            account.held += held
            account.pending.add(estimated)
        return reservations

    def settle(
        self, opening: int, arm: int, reservations: Reservations, costs: list[float] | None
    ) -> bool:
        """Book the `costs`, or what was held if None. Return whether one was above its limit."""
        is_too_expensive = False
        for k, held, estimated in reservations:
            account = self.each[k]
            cost = held if costs is None else int(costs[k] * UNITS)
            account.spent += cost
            error, is_current = cost - estimated, opening == self.opening
            account.pending.correct(error, error if is_current else 0)
            if is_current:
                account.left -= cost
                account.held -= held
            if account.is_stated:
                is_too_expensive |= cost > held
            elif costs is not None and arm < len(account.needs):
                account.hear(arm, costs[k])
        return is_too_expensive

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
