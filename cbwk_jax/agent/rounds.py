"""An agent's rounds: the order in which its clock, its books and its policy move.

Arguments are already checked, and the caller holds the lock.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from cbwk_jax.agent.accounts import UNITS, Accounts
from cbwk_jax.agent.choices import Open
from cbwk_jax.agent.clock import Clock
from cbwk_jax.agent.compiled import CompiledPolicy
from cbwk_jax.agent.config import AgentConfig

_MOST_ROUNDS = 2**31 - 1  # that a policy can count


@dataclass(slots=True)
class Rounds:
    """The round of the `latest` choice ends with the next call, or with its whole outcome.

    So a prompt outcome reaches the policy as in the simulator, and a late one as with a delay.
    """

    terms: AgentConfig
    seat: CompiledPolicy
    books: Accounts
    clock: Clock
    open: dict[int, Open] = field(default_factory=dict)
    latest: Open | None = None

    def begin(self, row: int) -> bool:
        """Set the desk for a new round, and say whether some arm may be too expensive."""
        clock, seat = self.clock, self.seat
        if self.latest:
            self.end()
        if self.open and (lost := self.open.pop(clock.round - self.terms.expire_after, None)):
            self._expire(lost)
        if clock.round >= clock.end:
            self._turn_periods()
        remaining, is_tight = self.books.outlook()
        seat.moment.write(clock.round & _MOST_ROUNDS, clock.rounds_left(), row, *remaining)
        if clock.round in seat.refits or clock.round >= clock.next_plan:
            self._refit()
        return is_tight

    def choose(self, features: np.ndarray, available: bytes, row: int) -> Open | None:
        """The policy's choice among the arms that can be paid for."""
        seat, books, n, allowed = self.seat, self.books, self.terms.spec.n_arms, available
        if self.begin(row):
            allowed = bytes(available[a] and books.can_pay(a) for a in range(n)) + available[n:]
        seat.features[...] = features
        while True:
            seat.masks[:] = available + allowed
            if 1 not in (allowed if allowed == available else allowed[:n]):
                break
            seat.decide()
            arm, reward, *costs, probability = decision = seat.decision.read()
            if not (0 <= arm < len(allowed) and available[arm] and math.isfinite(sum(decision))):
                raise RuntimeError(f"the policy met a NaN, or chose an arm that it cannot: {arm}")
            if not allowed[arm]:
                break
            stakes = books.hold(arm, costs) if arm < n else [(k, 0, 0) for k in range(len(costs))]
            if stakes:
                self.latest = Open(arm, probability, reward, books.opening, stakes)
                self.open[self.clock.round] = self.latest
                self.clock.round += 1
                return self.latest
            allowed = allowed[:arm] + b"\0" + allowed[arm + 1 :]
        self._skip()
        return None

    def hear(self, id: int, reward: float | None, cost: list[float] | None) -> bool:
        """It says whether the cost passed the greatest that was stated."""
        choice, is_too_expensive = self.open[id], False
        if reward is not None:
            choice.reward = reward
        if cost is not None:
            choice.cost = cost
            is_too_expensive = self.books.settle(choice.opening, choice.arm, choice.stakes, cost)
        if is_whole := choice.reward is not None and choice.cost is not None:
            del self.open[id]
        if choice is not self.latest:
            self.end()
            self._deliver(choice, reward is not None, cost is not None, played=True)
        elif is_whole:
            self.end()
        return is_too_expensive

    def end(self) -> None:
        if (choice := self.latest) is None:
            return
        seat, reward, cost, self.latest = self.seat, choice.reward, choice.cost, None
        known = choice.reward_estimate if reward is None else reward
        seat.report.write(known, *self.books.charge(choice.stakes), True, cost is not None)
        seat.advance()
        if reward is not None and cost is not None:
            seat.hear(seat.parts, reward, cost, True)
        else:
            choice.letter = seat.letter.memory.tobytes()
            self._deliver(choice, reward is not None, cost is not None, played=True)

    def expect(self, start: int, horizon: int) -> None:
        """Spread what is left over a new forecast."""
        clock, terms = self.clock, self.terms
        clock.expect(start, horizon)
        self._turn_periods()
        to_come = np.array(terms.share, float) / UNITS * (clock.periods - 1 - clock.period)
        self.seat.pace_to((self.books.outlook()[0] + to_come) / clock.rounds_left_in_all())

    def _turn_periods(self) -> None:
        while self.clock.turns():
            self.books.refill(self.terms.share, self.terms.carry_over)

    def _refit(self) -> None:
        clock, seat = self.clock, self.seat
        if clock.round in seat.refits and clock.refitted < clock.round:
            seat.refit()
            clock.refitted = clock.round
        if clock.round >= clock.next_plan:
            seat.replan()
            clock.planned()

    def _skip(self) -> None:
        seat, zeros = self.seat, [0.0] * len(self.books.accounts)
        seat.decision.write(0, 0.0, *zeros, 1.0)
        seat.report.write(0.0, *zeros, False, True)
        seat.advance()
        seat.hear(seat.parts, 0.0, zeros, False)
        self.clock.round += 1

    def _deliver(self, choice: Open, reward: bool, cost: bool, played: bool) -> None:
        """The parts that are new, to a policy that takes them apart; else once both are in."""
        seat, parts = self.seat, ("reward",) * reward + ("cost",) * cost
        if not seat.hears_apart:
            parts = ("both",) * (not played or None not in (choice.reward, choice.cost))
        if parts:
            seat.letter.memory[:] = choice.letter
            costs = choice.cost or [0.0] * len(choice.stakes)
            seat.hear(parts, choice.reward or 0.0, costs, played)

    def _expire(self, choice: Open) -> None:
        if choice.cost is None:
            self.books.settle(choice.opening, choice.arm, choice.stakes, None)
        self._deliver(choice, choice.reward is None, choice.cost is None, played=False)
