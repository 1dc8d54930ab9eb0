"""An agent's rounds: the order in which its clock, its accounts and its policy move.

Arguments are already checked, and the caller holds the lock.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from cbwk_jax.agent.accounts import UNITS, Accounts
from cbwk_jax.agent.choices import OpenChoice
from cbwk_jax.agent.clock import Clock
from cbwk_jax.agent.compiled import CompiledPolicy
from cbwk_jax.agent.config import AgentConfig

_MOST_ROUNDS = 2**31 - 1  # that a policy can count


@dataclass(slots=True)
class Rounds:
    """The round of the `latest` choice ends with the next call, or with its whole outcome.

    So a prompt outcome reaches the policy as in the simulator, and a late one as with a delay.
    """

    config: AgentConfig
    compiled: CompiledPolicy
    accounts: Accounts
    clock: Clock
    open: dict[int, OpenChoice] = field(default_factory=dict)
    latest: OpenChoice | None = None
    reward_correction: float = 0.0  # as in the engine's `DelayBuffer`

    def begin(self, row: int) -> bool:
        """Begin a new round, and say whether some arm may be too expensive."""
        clock, compiled = self.clock, self.compiled
        if self.latest:
            self.end()
        if self.open and (lost := self.open.pop(clock.round - self.config.expire_after, None)):
            self._expire(lost)
        if clock.round >= clock.end:
            self._turn_periods()
        remaining, is_tight = self.accounts.outlook()
        compiled.moment.write(clock.round & _MOST_ROUNDS, clock.rounds_left(), row, *remaining)
        if clock.round in compiled.pauses or clock.round >= clock.next_plan:
            self._between_rounds()
        return is_tight

    def choose(self, features: np.ndarray, available: bytes, row: int) -> OpenChoice | None:
        """The policy's choice among the arms that can be paid for."""
        compiled, accounts, n, allowed = (
            self.compiled,
            self.accounts,
            self.config.spec.n_arms,
            available,
        )
        if self.begin(row):
            allowed = bytes(available[a] and accounts.can_pay(a) for a in range(n)) + available[n:]
        compiled.features[...] = features
        while True:
            compiled.masks[:] = available + allowed
            if 1 not in (allowed if allowed == available else allowed[:n]):
                break
            compiled.choose()
            arm, reward, *costs, probability = decision = compiled.decision.read()
            if not (0 <= arm < len(allowed) and available[arm] and math.isfinite(sum(decision))):
                raise RuntimeError(f"the policy met a NaN, or chose an arm that it cannot: {arm}")
            if not allowed[arm]:
                break
            reservations = (
                accounts.hold(arm, costs) if arm < n else [(k, 0, 0) for k in range(len(costs))]
            )
            if reservations:
                self.latest = OpenChoice(arm, probability, reward, accounts.opening, reservations)
                self.open[self.clock.round] = self.latest
                self.clock.round += 1
                return self.latest
            allowed = allowed[:arm] + b"\0" + allowed[arm + 1 :]
        self._skip()
        return None

    def hear(self, id: int, reward: float | None, cost: list[float] | None) -> bool:
        """Take in an outcome, and return whether its cost was above the greatest stated."""
        choice, is_too_expensive = self.open[id], False
        if reward is not None:
            choice.reward = reward
        if cost is not None:
            choice.cost = cost
            is_too_expensive = self.accounts.settle(
                choice.opening, choice.arm, choice.reservations, cost
            )
        if is_whole := choice.reward is not None and choice.cost is not None:
            del self.open[id]
        if choice is not self.latest:
            self.end()
            self.deliver(choice, reward is not None, cost is not None, observed=True)
            if reward is not None:
                self.reward_correction += reward - choice.reward_estimate
        elif is_whole:
            self.end()
        return is_too_expensive

    def end(self) -> None:
        if (choice := self.latest) is None:
            return
        compiled, reward, cost, self.latest = self.compiled, choice.reward, choice.cost, None
        known = choice.reward_estimate if reward is None else reward
        if self.reward_correction:
            known, self.reward_correction = known + self.reward_correction, 0.0
        charged = self.accounts.charge(choice.reservations)
        compiled.feedback.write(known, *charged, True, cost is not None)
        compiled.end_round()
        if reward is not None and cost is not None:
            compiled.learn(compiled.targets, reward, cost, True)
        else:
            choice.sample = compiled.sample.memory.tobytes()
            self.deliver(choice, reward is not None, cost is not None, observed=True)

    def expect(self, start: int, horizon: int) -> None:
        """Spread what is left over a new forecast."""
        clock, config = self.clock, self.config
        clock.expect(start, horizon)
        self._turn_periods()
        to_come = np.array(config.share, float) / UNITS * (clock.periods - 1 - clock.period)
        self.compiled.pace_to((self.accounts.outlook()[0] + to_come) / clock.rounds_left_in_all())

    def _turn_periods(self) -> None:
        while self.clock.turns():
            self.accounts.refill(self.config.share, self.config.carry_over)

    def _between_rounds(self) -> None:
        clock, compiled = self.clock, self.compiled
        is_new, clock.refitted = clock.refitted < clock.round, clock.round
        if is_new and clock.round in compiled.refits:
            compiled.refit()
        if clock.round >= clock.next_plan:
            compiled.replan()
            clock.planned()
        elif is_new and clock.round in compiled.replans:
            compiled.replan()

    def _skip(self) -> None:
        compiled, zeros = self.compiled, [0.0] * len(self.accounts.each)
        compiled.decision.write(0, 0.0, *zeros, 1.0)
        compiled.feedback.write(0.0, *zeros, False, True)
        compiled.end_round()
        compiled.learn(compiled.targets, 0.0, zeros, False)
        self.clock.round += 1

    def deliver(self, choice: OpenChoice, reward: bool, cost: bool, observed: bool) -> None:
        """Teach the parts that are new, or the whole once it is in, as the policy wants."""
        compiled, targets = self.compiled, ("reward",) * reward + ("costs",) * cost
        if compiled.targets == ("all",):
            targets = ("all",) * (not observed or None not in (choice.reward, choice.cost))
        if targets:
            compiled.sample.memory[:] = choice.sample
            costs = choice.cost or [0.0] * len(choice.reservations)
            compiled.learn(targets, choice.reward or 0.0, costs, observed)

    def _expire(self, choice: OpenChoice) -> None:
        if choice.cost is None:
            self.accounts.settle(choice.opening, choice.arm, choice.reservations, None)
        self.deliver(choice, choice.reward is None, choice.cost is None, observed=False)
