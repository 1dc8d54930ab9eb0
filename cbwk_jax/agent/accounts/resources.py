"""The accounts of all resources together: holding money for a choice, and booking its costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import trunc

from cbwk_jax.agent.accounts.account import UNITS, Account
from cbwk_jax.agent.choices import KeptChoice

Stated = list[list[float]] | None  # a request's own greatest costs, by resource and then arm


def _size(costs: Sequence[float], scales: Sequence[float]) -> float:
    return sum(abs(cost) / scale for cost, scale in zip(costs, scales, strict=True))


@dataclass(slots=True)
class Accounts:
    """An account for each resource. A cost counts against the period of its choice.

    `opening` numbers the periods: it counts the refills that did not carry over.
    """

    each: list[Account]
    opening: int = 0

    def payable(self, stated: Stated) -> list[bool]:
        each = (x.payable(stated and stated[k]) for k, x in enumerate(self.each))  # type: ignore[arg-type]
        return list(map(all, zip(*each, strict=True)))

    def outlook(self) -> tuple[list[float], bool]:
        """The remaining budgets to show the policy, and whether some arm may be unaffordable."""
        shown, is_tight = [], False
        for account in self.each:
            left, need = account.left, account.greatest_need
            shown.append((account.limit - account.pending.spent) / UNITS if left >= 0 else 0.0)
            if account.held:
                left -= account.held if account.stated else account.firm
            if account.n_open and not account.stated:
                need *= account.n_open + 1
            if left / UNITS <= need:
                is_tight = True
        return shown, is_tight

    def can_hold(self, arm: int, estimates: Sequence[float]) -> bool:
        return all(x.can_hold(arm, cost) for x, cost in zip(self.each, estimates, strict=True))

    def hold(
        self, choice: KeptChoice, estimates: Sequence[float], amounts: Sequence[float] | None
    ) -> None:
        """Reserve `amounts`, or else each account's default, for a new choice of a real arm."""
        arm, reservations = choice.arm, choice.reservations
        for k, account in enumerate(self.each):
            estimate = estimates[k]
            held = trunc((amounts[k] if amounts else account.amount(arm, estimate)) * UNITS)
            account.held += held
            if choice.is_stated:
                account.firm += held
            else:
                account.n_open += 1
                account.arms[arm].n_open += 1
            account.pending.add(estimated := trunc(estimate * UNITS))
            reservations.append((k, held, estimated))

    def restate(self, choice: KeptChoice) -> None:
        """Update the hold of an open choice of a real arm, after `greatest_cost` has changed."""
        for (k, held, estimated), account in zip(choice.reservations, self.each, strict=True):
            if choice.opening == self.opening and choice.round >= account.first_round:
                amount = int(account.amount(choice.arm, held / UNITS) * UNITS)
                account.held += amount - held
                choice.reservations[k] = k, amount, estimated

    def settle(self, choice: KeptChoice, costs: Sequence[float], taught: Sequence[float]) -> None:
        """Book the `costs` in place of the holds. The policy is charged the `taught` costs."""
        arm, is_current = choice.arm, choice.opening == self.opening
        is_real = arm < len(self.each[0].arms)
        for k, held, estimated in choice.reservations:
            account, cost = self.each[k], trunc(costs[k] * UNITS)
            error = cost - estimated
            told = error if taught is costs else int(taught[k] * UNITS) - estimated
            account.pending.correct(told, error if is_current else 0)
            if is_real:
                account.arms[arm].spent += cost
            else:
                account.spent_otherwise += cost
            if not is_current:
                continue
            if choice.round < account.first_round:
                account.limit += error
                continue
            account.left -= cost
            account.held -= held
            if choice.is_stated:
                account.firm -= held
            elif is_real:
                account.n_open -= 1
                account.arms[arm].n_open -= 1
            if account.left < 0:
                account.drop_rounding()

    def rebook(
        self,
        choice: KeptChoice,
        booked: Sequence[float],
        costs: Sequence[float],
        taught: Sequence[float],
    ) -> None:
        """Replace the amounts `booked` for a choice whose holds were already released."""
        for account, before, cost, told in zip(self.each, booked, costs, taught, strict=True):
            error = int(cost * UNITS) - int(before * UNITS)
            in_period = error * (choice.opening == self.opening)
            account.pending.correct(int(told * UNITS) - int(before * UNITS), in_period)
            if choice.arm < len(account.arms):
                account.arms[choice.arm].spent += error
            else:
                account.spent_otherwise += error
            if choice.round < account.first_round:
                account.limit += in_period
            else:
                account.left -= in_period
                account.drop_rounding()

    def charge(self, choice: KeptChoice) -> list[float]:
        """The round's cost for the policy: its estimate, plus the errors found in earlier ones."""
        charged = []
        for k, _, estimated in choice.reservations:
            charged.append(self.each[k].pending.charge(estimated) / UNITS)
        return charged

    def note_drawn(self, choice: KeptChoice, scales: Sequence[float]) -> None:
        """Add the costs of a request with its own `greatest_cost` to the arm's `drawn` sums."""
        assert choice.cost
        size = _size(choice.cost, scales)
        for k in (k for k, held, _ in choice.reservations if held):
            arm = self.each[k].arms[choice.arm]
            arm.drawn, arm.drawn_sizes = arm.drawn + choice.cost[k], arm.drawn_sizes + size

    def imputed(self, choice: KeptChoice, costs: list[float], scales: list[float]) -> list[float]:
        """Impute the costs in resources that a request could not use, such as another team's.

        A cost of 0 there would pull down the estimates for the requests that do use the resource.
        So it gets the share of the total cost that it has when the arm uses it.
        """
        size, found = _size(costs, scales), list(costs)
        for k in (k for k, held, _ in choice.reservations if not held and not costs[k]):
            if (arm := self.each[k].arms[choice.arm]).drawn_sizes:
                found[k] = size * arm.drawn / arm.drawn_sizes
        return found
