"""The accounts of all resources together: holding money for a choice, and booking its costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import trunc

from cbwk_jax.agent.account import UNITS, Account
from cbwk_jax.agent.choices import KeptChoice

Stated = list[list[float]] | None  # a request's own greatest costs, by resource and then arm


@dataclass(slots=True)
class Accounts:
    """`opening` counts the refills that did not carry over. A cost belongs to the
    period in which its choice was made.
    """

    each: list[Account]
    opening: int = 0

    def payable(self, stated: Stated) -> list[bool]:
        each = (x.payable(stated and stated[k]) for k, x in enumerate(self.each))  # type: ignore[arg-type]
        return list(map(all, zip(*each, strict=True)))

    def outlook(self) -> tuple[list[float], bool]:
        """What the policy is shown as remaining, and whether some arm may be too expensive."""
        shown, is_tight = [], False
        for account in self.each:
            left = account.left
            shown.append((account.limit - account.pending.spent) / UNITS if left >= 0 else 0.0)
            if account.stated:
                is_tight |= (left - account.held) / UNITS <= account.greatest_need
            else:
                need = (account.n_open + 1) * account.greatest_need
                is_tight |= account.firm > 0 or left / UNITS <= need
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

    def hold(self, choice: KeptChoice, amounts: Sequence[float], costs: Sequence[float]) -> None:
        """Make the reservations of a new choice, whose costs are estimated as these."""
        arm, reservations = choice.arm, choice.reservations
        if arm == len(self.each[0].arms):  # the null arm
            return reservations.extend((k, 0, 0) for k in range(len(self.each)))
        for k, account in enumerate(self.each):
            held, estimated = trunc(amounts[k] * UNITS), trunc(costs[k] * UNITS)
            account.held += held
            if choice.is_stated:
                account.firm += held
            else:
                account.n_open += 1
                account.arms[arm].n_open += 1
            account.pending.add(estimated)
            reservations.append((k, held, estimated))

    def restate(self, choice: KeptChoice) -> None:
        """Let an open choice of a real arm hold the greatest costs that its arm has now."""
        amounts = self.amounts(choice.arm, choice.held)
        for k, held, estimated in choice.reservations:
            if choice.opening == self.opening and choice.round >= self.each[k].first_round:
                self.each[k].held += int(amounts[k] * UNITS) - held
                choice.reservations[k] = k, int(amounts[k] * UNITS), estimated

    def settle(self, choice: KeptChoice, costs: Sequence[float], believed: Sequence[float]) -> None:
        """Book the `costs` in place of the holds. The policy is charged the `believed` ones."""
        is_current, arm = choice.opening == self.opening, choice.arm
        for k, held, estimated in choice.reservations:
            account, cost = self.each[k], trunc(costs[k] * UNITS)
            error = cost - estimated
            told = error if believed is costs else int(believed[k] * UNITS) - estimated
            account.pending.correct(told, error if is_current else 0)
            account.spent += cost
            own = account.arms[arm] if arm < len(account.arms) else None
            if own:
                own.spent += cost
            if not is_current:
                continue
            if choice.round < account.first_round:
                account.limit += error
                continue
            account.left -= cost
            account.held -= held
            if choice.is_stated:
                account.firm -= held
            elif own:
                account.n_open -= 1
                own.n_open -= 1
            if account.left < 0:
                account.drop_rounding()

    def rebook(
        self,
        choice: KeptChoice,
        booked: Sequence[float],
        costs: Sequence[float],
        believed: Sequence[float],
    ) -> None:
        """Replace what was `booked` for a choice that holds nothing any more."""
        for account, before, cost, told in zip(self.each, booked, costs, believed, strict=True):
            error = int(cost * UNITS) - int(before * UNITS)
            in_period = error * (choice.opening == self.opening)
            account.pending.correct(int(told * UNITS) - int(before * UNITS), in_period)
            account.spent += error
            if choice.arm < len(account.arms):
                account.arms[choice.arm].spent += error
            if choice.round < account.first_round:
                account.limit += in_period
            else:
                account.left -= in_period
                account.drop_rounding()

    def charge(self, choice: KeptChoice) -> list[float]:
        """What the policy is told that a round cost: its estimate, and the errors found since."""
        charged = []
        for k, _, estimated in choice.reservations:
            charged.append(self.each[k].pending.charge(estimated) / UNITS)
        return charged
