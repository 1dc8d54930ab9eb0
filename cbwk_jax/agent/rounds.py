"""An agent's rounds: the order in which its clock, its accounts and its policy move.

Arguments are already checked, and the caller holds the lock.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from cbwk_jax.agent.accounts import UNITS, Accounts
from cbwk_jax.agent.calendar import Arrivals
from cbwk_jax.agent.choices import CANCELLED, EXPIRED, Choices, ClosedChoices, KeptChoice
from cbwk_jax.agent.clock import Clock
from cbwk_jax.agent.compiled import CompiledPolicy
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.outliers import Outliers
from cbwk_jax.agent.tally import Tally
from cbwk_jax.data.events import Id

_MOST_ROUNDS = 2**31 - 1  # that a policy can count


@dataclass(slots=True)
class Counts:
    """Since the start. `plays` has an entry for each action."""

    plays: list[int]
    refusals: int = 0
    expiries: int = 0
    missing_rewards: int = 0
    cancellations: int = 0
    above_greatest_cost: int = 0


@dataclass(slots=True)
class Rounds:
    """The round of the `latest` choice ends with the next call, or with its whole outcome.

    So a prompt outcome reaches the policy as in the simulator, and a late one as with a delay.
    """

    config: AgentConfig
    compiled: CompiledPolicy
    accounts: Accounts
    clock: Clock
    counts: Counts
    arrivals: Arrivals | None = None
    outliers: Outliers = field(default_factory=Outliers)
    open: Choices = field(default_factory=OrderedDict)
    closed: ClosedChoices = field(default_factory=ClosedChoices)
    latest: KeptChoice | None = None
    next_id: int = 0
    reward_correction: float = 0.0  # as in the engine's `DelayBuffer`
    tally: Tally | None = None

    def begin(self, features: np.ndarray, row: int, time: float) -> bool:
        """Begin a new round, and say whether some arm may be too expensive."""
        clock, compiled = self.clock, self.compiled
        if self.latest:
            self.end()
        if clock.round >= clock.end:
            self._turn_periods()
        if self.arrivals:
            self.arrivals.count(time)
        remaining, is_tight = self.accounts.outlook()
        if self.tally:
            remaining += self.tally.totals(self.accounts)
        compiled.moment.write(clock.round & _MOST_ROUNDS, clock.rounds_left(), row, *remaining)
        if clock.round in compiled.pauses or clock.round >= clock.next_plan:
            self._between_rounds()
        if compiled.refit_gap and compiled.is_late_refit(clock.round):
            compiled.refit()
        compiled.features[...] = features
        return is_tight

    def choose(self, available: bytes, is_tight: bool, time: float) -> KeptChoice | None:
        """The policy's choice among the arms that can be paid for."""
        compiled, accounts, allowed = self.compiled, self.accounts, available
        n = self.config.spec.n_arms
        if is_tight:
            allowed = bytes(map(min, available, accounts.payable())) + available[n:]
        if compiled.usual_costs:
            compiled.usual_costs.write(*[arm.usual for x in accounts.each for arm in x.arms])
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
            amounts = accounts.amounts(arm, costs) if arm < n else []
            if not is_tight or arm == n or accounts.can_hold(arm, amounts):
                return self.play(arm, probability, reward, costs, amounts, time)
            allowed = allowed[:arm] + b"\0" + allowed[arm + 1 :]
        self.skip()
        return None

    def play(
        self,
        arm: int,
        probability: float,
        reward: float,
        costs: list[float],
        held: list[float],
        time: float,
    ) -> KeptChoice:
        """Hold the money for a decision with these estimates. The caller gives it an id."""
        accounts, clock = self.accounts, self.clock
        money = accounts.hold(arm, held, costs)
        choice = KeptChoice(arm, probability, reward, accounts.opening, money, clock.round, time)
        self.latest = choice
        if self.tally:
            self.tally.add(accounts.opening, 1, reward)
        self.counts.plays[arm] += 1
        clock.round += 1
        return choice

    def skip(self) -> None:
        compiled, zeros = self.compiled, [0.0] * len(self.accounts.each)
        compiled.decision.write(0, 0.0, *zeros, 1.0)
        compiled.feedback.write(0.0, *zeros, False, True)
        compiled.end_round()
        compiled.learn(compiled.targets, 0.0, zeros, False)
        self.counts.refusals += 1
        if self.tally:
            self.tally.add(self.accounts.opening, 1, 0.0)
        self.clock.round += 1

    def take_in(self, choice: KeptChoice, reward: float | None, cost: list[float] | None) -> None:
        """Note an outcome on its choice, and learn what it says of the arm's costs."""
        fences, arm, is_odd = self.config.fences, choice.arm, self.outliers.running != []
        is_real = arm < self.config.spec.n_arms
        if reward is not None:
            choice.reward = reward
            is_odd |= not fences[0][0] <= reward <= fences[0][1]
        if cost is not None:
            choice.cost = cost
            for k, account in enumerate(self.accounts.each if is_real else ()):
                amount, (low, high) = cost[k], fences[k + 1]
                account.arms[arm].hear(amount)
                if account.stated:
                    self.counts.above_greatest_cost += amount > account.stated[arm]
                elif amount > account.greatest_need:
                    account.state(None)
                if not low <= amount <= high:
                    is_odd = True
        if is_odd and is_real:
            for part, value in [("reward", reward), ("cost", cost)]:
                if value is not None:
                    self.outliers.temper(self.config.spec, choice, part, self.counts.plays[arm])

    def hear(self, id: Id, reward: float | None, cost: list[float] | None) -> None:
        """Take in the parts of an open choice's outcome that are new."""
        choice = self.open[id]
        self.take_in(choice, reward, cost)
        if self.tally and reward is not None:
            self.tally.add(choice.opening, 0, reward - choice.reward_estimate)
        if cost is not None and choice.cost is not None:
            self.accounts.settle(choice.opening, choice.arm, choice.reservations, cost, choice.cost)
        is_whole = choice.reward is not None and choice.cost is not None
        if choice is not self.latest:
            self.end()
            self.deliver(choice, reward is not None, cost is not None, observed=True)
            if reward is not None and choice.reward is not None:
                self.reward_correction += choice.reward - choice.reward_estimate
        elif is_whole:
            self.end()
        if is_whole:
            del self.open[id]
            self.closed.add(id, choice)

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
        if reward is not None and cost is not None and not choice.outliers:
            compiled.learn(compiled.targets, reward, cost, True)
        else:
            choice.sample = compiled.sample.memory.tobytes()
            self.deliver(choice, reward is not None, cost is not None, observed=True)

    def deliver(self, choice: KeptChoice, reward: bool, cost: bool, observed: bool) -> None:
        """Teach the parts that are new, or the whole once it is in, as the policy wants."""
        compiled, targets = self.compiled, ("reward",) * reward + ("costs",) * cost
        if compiled.targets == ("all",):
            targets = ("all",) * (not observed or None not in (choice.reward, choice.cost))
        if targets and choice.sample:  # a choice from another policy's file has none
            compiled.sample.memory[:] = choice.sample
            costs = choice.cost or [0.0] * len(choice.reservations)
            untaught = choice.outliers.get("untaught", ()) if choice.outliers else ()
            for each in targets:
                compiled.learn(
                    [each], choice.reward or 0.0, costs, observed and each not in untaught
                )

    def close(self, id: Id, fate: str, default_reward: float | None = None) -> None:
        """End an open choice whose outcome is not whole."""
        self.end()
        choice, counts = self.open.pop(id), self.counts
        choice.fate, reward, cost = fate, choice.reward, choice.cost
        is_null = choice.arm == self.config.spec.n_arms
        counts.cancellations += fate == CANCELLED
        counts.expiries += fate == EXPIRED
        counts.missing_rewards += fate == EXPIRED and reward is None and not is_null
        if cost is None:
            booked = choice.booked
            self.accounts.settle(choice.opening, choice.arm, choice.reservations, booked, booked)
        if default_reward is None or is_null:
            self.deliver(choice, reward is None, cost is None, observed=False)
        else:
            self._teach_default(choice, default_reward)
        choice.reward, choice.cost = reward, cost
        if self.tally and fate == CANCELLED:
            self.tally.add(choice.opening, -1, -choice.counted)
        elif self.tally and reward is None and default_reward is not None and not is_null:
            self.tally.add(choice.opening, 0, default_reward - choice.reward_estimate)
            choice.reward_estimate = default_reward  # for a reward that comes after all
        self.closed.add(id, choice)

    def _teach_default(self, choice: KeptChoice, default_reward: float) -> None:
        """A policy that only learns from whole outcomes gets the usual cost for a missing one."""
        is_silent, is_unpaid = choice.reward is None, choice.cost is None
        is_whole = self.compiled.targets == ("all",)
        if is_silent:
            choice.reward = default_reward
            self.reward_correction += default_reward - choice.reward_estimate
        if is_unpaid and is_whole:
            choice.cost = [account.arms[choice.arm].usual for account in self.accounts.each]
        self.deliver(choice, is_silent, False, observed=True)
        if is_unpaid and not is_whole:
            self.deliver(choice, False, True, observed=False)

    def expect(self, start: int, horizon: int) -> None:
        """Spread what is left over a new forecast."""
        clock, config = self.clock, self.config
        self.end()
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
