"""An agent's money. Amounts are whole numbers of a tiny unit, so that the books balance exactly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

UNITS = 2.0**150  # in 1; every float32 is a whole number of them


@dataclass(slots=True)
class Account:
    """One resource's. `spent` counts from the start, and `left` is this period's.

    Open choices have `held` some of that, and the policy has its own `estimated` for them.
    `untold` is by how much costs have passed its estimates since it was last charged.
    Each arm `needs` its greatest cost if that `is_stated`, and else its mean cost so far.
    """

    limit: int
    left: int
    needs: list[float]
    counts: list[int]
    is_stated: bool
    dearest: float
    guess: float
    held: int = 0
    estimated: int = 0
    untold: int = 0
    spent: int = 0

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
        """Of n costs."""
        self.counts[arm] += n
        self.needs[arm] += (mean - self.needs[arm]) * (n / self.counts[arm])
        if mean > self.dearest:
            self.dearest = mean

    def refill(self, amount: int, carry_over: bool) -> None:
        if carry_over:
            self.limit, self.left = self.limit + amount, self.left + amount
        else:
            self.limit = self.left = amount
            self.held = self.estimated = 0


# For each account: its number, and what one choice has held and estimated in it.
Reservations = list[tuple[int, int, int]]


@dataclass(slots=True)
class Accounts:
    """`opening` counts the refills that did not carry over. A cost belongs to its choice's."""

    accounts: list[Account]
    opening: int = 0

    def can_pay(self, arm: int) -> bool:
        return all(account.can_pay(account.needs[arm]) for account in self.accounts)

    def outlook(self) -> tuple[list[float], bool]:
        """What the policy is shown as remaining, and whether some arm may be too expensive."""
        shown, is_tight = [], False
        for account in self.accounts:
            shown.append((account.left - account.estimated) / UNITS)
            is_tight |= (account.left - account.held) / UNITS <= account.dearest
        return shown, is_tight

    def hold(self, arm: int, estimates: Sequence[float]) -> Reservations | None:
        """None if it cannot be paid for. An estimate may be a lower bound, so more may be held."""
        stakes = []
        for k, account in enumerate(self.accounts):
            amount, estimate = account.needs[arm], estimates[k]
            if account.is_stated:
                pass
            elif not account.counts[arm]:
                amount = max(estimate, account.guess)
            elif estimate > amount and not account.can_pay(amount := estimate):
                return None
            stakes.append((k, int(amount * UNITS) if amount > 0 else 0, int(estimate * UNITS)))
        for k, held, estimated in stakes:
            account = self.accounts[k]
            account.held += held
            account.estimated += estimated
        return stakes

    def settle(
        self, opening: int, arm: int, stakes: Reservations, costs: list[float] | None
    ) -> bool:
        """Without `costs`, what was held is spent. It says if a stated greatest one was passed."""
        is_too_expensive = False
        for k, held, estimated in stakes:
            account = self.accounts[k]
            cost = held if costs is None else int(costs[k] * UNITS)
            account.spent += cost
            account.untold += cost - estimated
            if opening == self.opening:
                account.left -= cost
                account.held -= held
                account.estimated -= estimated
            if account.is_stated:
                is_too_expensive |= cost > held
            elif costs is not None and arm < len(account.needs):
                account.hear(arm, costs[k])
        return is_too_expensive

    def charge(self, stakes: Reservations) -> list[float]:
        """What the policy is told that a round cost: its estimate, and the errors found since."""
        charged = []
        for k, _, estimated in stakes:
            account = self.accounts[k]
            charged.append((account.untold + estimated) / UNITS)
            account.untold = 0
        return charged

    def refill(self, amounts: Sequence[int], carry_over: bool) -> None:
        self.opening += not carry_over
        for account, amount in zip(self.accounts, amounts, strict=True):
            account.refill(amount, carry_over)
