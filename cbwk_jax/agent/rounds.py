"""An agent's state, and the steps that update its clock, its accounts and its policy in order.

Arguments are already checked, and the caller holds the lock.
"""

from __future__ import annotations

import math
import operator
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cbwk_jax.agent.accounts.account import UNITS
from cbwk_jax.agent.accounts.counts import Counts, PeriodTotals
from cbwk_jax.agent.accounts.resources import Accounts, Stated
from cbwk_jax.agent.choices import Choices, ClosedChoices, KeptChoice
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.learning.compiled import CompiledPolicy
from cbwk_jax.agent.learning.out_of_range import Outliers
from cbwk_jax.agent.timing.calendar import Traffic
from cbwk_jax.agent.timing.forecast import Clock
from cbwk_jax.agent.timing.shared_time import SharedTime
from cbwk_jax.storage.events import Id

_MOST_ROUNDS = 2**31 - 1  # a policy counts rounds in int32


@dataclass(slots=True)
class Rounds:
    """The whole state of a running agent. Each request is one round.

    The `latest` choice's round stays open until its whole outcome or another call arrives. So the
    policy gets a prompt outcome as in a plain simulation, and a late one as in a delayed one.
    """

    config: AgentConfig
    compiled: CompiledPolicy
    accounts: Accounts
    clock: Clock
    counts: Counts
    time: SharedTime
    arrivals: Traffic | None = None
    outliers: Outliers = field(default_factory=Outliers)
    open: Choices = field(default_factory=OrderedDict)
    closed: ClosedChoices = field(default_factory=ClosedChoices)
    latest: KeptChoice | None = None
    next_id: int = 0
    reward_correction: float = 0.0  # as in the engine's `DelayBuffer`
    tally: PeriodTotals = field(default_factory=PeriodTotals)

    @property
    def is_sampled(self) -> bool:
        """Whether the rewards received may be taken as a random sample of all rewards.

        They may not if silence has a meaning (`default_reward`), since successes may arrive sooner.
        """
        return self.config.default_reward is None

    def totals(self) -> list[float]:
        """This period's requests, reward and costs, and the standard error of that reward."""
        tally, reward, error = self.tally, self.tally.reward, 0.0
        if tally.grades.asked > tally.grades.graded and self.is_sampled:
            reward += tally.grades.unheard_error
            error = tally.grades.standard_error(self.config.scales[0])
        return [tally.requests, reward, *tally.costs(self.accounts), error]

    def begin(self, features: np.ndarray, row: int, time: float, stated: Stated) -> bool:
        """Begin a round, and return whether money is so tight that some arm may be unaffordable."""
        clock, compiled, config = self.clock, self.compiled, self.config
        if self.latest:
            self.end()
        if clock.round >= clock.end:
            self._turn_periods()
        if config.tolerance:
            self.time.note(time)
            if self.arrivals:
                self.arrivals.count(time)
        remaining, is_tight = self.accounts.outlook()
        if config.constraints:
            remaining += self.totals()
        compiled.moment.write(clock.round & _MOST_ROUNDS, clock.rounds_left(), row, *remaining)
        if stated or compiled.is_capped:
            compiled.cap(stated)
        if clock.round in compiled.pauses or clock.round >= clock.next_plan:
            self._between_rounds()
        if compiled.refit_gap and compiled.is_late_refit(clock.round):
            compiled.refit()
        compiled.features[...] = features
        return is_tight

    def choose(
        self, available: bytes, is_tight: bool, time: float, stated: Stated
    ) -> KeptChoice | None:
        """Let the policy choose among the affordable arms. None means the request is refused."""
        compiled, accounts, allowed = self.compiled, self.accounts, available
        n = self.config.spec.n_arms
        if is_tight or stated:
            allowed = bytes(map(min, available, accounts.payable(stated))) + available[n:]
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
            if stated and arm < n:
                held = list(map(operator.itemgetter(arm), stated))
                return self.play(arm, probability, reward, costs, held, time, True)
            if not is_tight or arm == n or accounts.can_hold(arm, costs):
                return self.play(arm, probability, reward, costs, None, time, False)
            allowed = allowed[:arm] + b"\0" + allowed[arm + 1 :]
        self.skip()
        return None

    def play(
        self,
        arm: int,
        probability: float,
        reward: float,
        costs: list[float],
        held: list[float] | None,
        time: float,
        is_stated: bool,
    ) -> KeptChoice:
        """Count a decision and hold money for it. The caller files the choice under an id."""
        accounts, clock, tally = self.accounts, self.clock, self.tally
        choice = KeptChoice(arm, probability, reward, accounts.opening, [], clock.round, time)
        self.latest, choice.is_stated = choice, is_stated
        if arm < len(accounts.each[0].arms):
            accounts.hold(choice, costs, held)
            tally.grades.asked += 1
        else:
            choice.reservations = [(k, 0, 0) for k in range(len(costs))]
        tally.requests += 1
        tally.reward += reward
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
        self.tally.requests += 1
        self.clock.round += 1

    def note_outcome(
        self, choice: KeptChoice, reward: float | None, cost: list[float] | None
    ) -> None:
        """Store an outcome on its choice, update the arm's cost statistics, and limit outliers."""
        spec, fences, arm = self.config.spec, self.config.fences, choice.arm
        is_real, is_odd = arm < spec.n_arms, bool(self.outliers.running)
        if reward is not None:
            choice.reward = reward
            if not fences[0][0] <= reward <= fences[0][1]:
                is_odd = True
        if cost is not None:
            choice.cost = cost
            for k, account in enumerate(self.accounts.each if is_real else ()):
                amount, (low, high) = cost[k], fences[k + 1]
                account.arms[arm].observe(amount)
                if choice.is_stated:
                    self.counts.above_greatest_cost += amount * UNITS > choice.reservations[k][1]
                elif account.stated:
                    self.counts.above_greatest_cost += amount > account.stated[arm]
                if amount > account.greatest_need and not account.stated:
                    account.set_stated(None)
                if not low <= amount <= high:
                    is_odd = True
        if is_odd and is_real:
            # In an auction, all bids train one model.
            plays = self.clock.round if spec.auction else self.counts.plays[arm]
            for part, value in [("reward", reward), ("cost", cost)]:
                if value is not None:
                    self.outliers.limit(spec, choice, part, plays)
        if choice.is_stated and cost is not None:
            self.accounts.note_drawn(choice, self.config.scales[1:])

    def count_reward(self, choice: KeptChoice, reward: float, sign: int = 1) -> None:
        """Count a reward in place of its estimate, or with a `sign` of −1 undo that."""
        counts, arm, error = self.counts, choice.arm, reward - choice.reward_estimate
        counts.rewards[arm] += sign
        counts.reward_sums[arm] += sign * reward
        if choice.opening == self.accounts.opening:
            self.tally.reward += sign * error
            if arm < self.config.spec.n_arms:
                self.tally.grades.add(error, sign)

    def take_outcome(self, id: Id, reward: float | None, cost: list[float] | None) -> None:
        """Book and learn the new parts of an open choice's outcome, and close it if it is whole."""
        choice = self.open[id]
        self.note_outcome(choice, reward, cost)
        if reward is not None:
            self.count_reward(choice, reward)
        if cost is not None and choice.cost is not None:
            self.accounts.settle(choice, cost, choice.cost)
        is_whole = choice.reward is not None and choice.cost is not None
        if choice is not self.latest:
            self.end()
            self.deliver(choice, reward is not None, cost is not None)
            if reward is not None and choice.reward is not None:
                self.reward_correction += choice.reward - choice.reward_estimate
        elif is_whole:
            self.end()
        if is_whole:
            del self.open[id]
            self.closed.add(id, choice)

    def end(self) -> None:
        """End the latest round, giving the policy its own estimates for any part still missing."""
        if (choice := self.latest) is None:
            return
        compiled, reward, cost, self.latest = self.compiled, choice.reward, choice.cost, None
        known = choice.reward_estimate if reward is None else reward
        if self.reward_correction:
            known, self.reward_correction = known + self.reward_correction, 0.0
        if self.config.constraints and self.is_sampled:
            known += self.tally.grades.tell()
        charged = self.accounts.charge(choice)
        compiled.feedback.write(known, *charged, True, cost is not None)
        compiled.end_round()
        if known == reward and charged == cost and not (choice.outliers or choice.is_stated):
            for learn in compiled.learners.values():
                learn()  # the feedback buffer already holds the outcome
        else:
            choice.sample = compiled.sample.memory.tobytes()
            self.deliver(choice, reward is not None, cost is not None)

    def deliver(
        self, choice: KeptChoice, of_reward: bool, of_costs: bool, is_first: bool = True
    ) -> None:
        """Train the policy on the reward, the costs or both.

        A policy that needs them together waits until both have arrived or the choice has closed. A
        part that is missing and has no default is marked as not observed.
        """
        compiled, costs = self.compiled, choice.cost or choice.default_cost
        reward = choice.default_reward if choice.reward is None else choice.reward
        parts = [("reward", reward is not None)] * of_reward + [("costs", bool(costs))] * of_costs
        if compiled.targets == ("all",):
            if costs is None and choice.default_reward is not None:
                costs = [account.arms[choice.arm].usual for account in self.accounts.each]
            is_whole = reward is not None and costs is not None
            parts = [("all", is_whole)] * (is_whole or choice.fate is not None)
        if parts and choice.sample:  # a choice from another policy's file has none
            if costs and choice.is_stated and compiled.policy.moves_at_once:
                costs = self.accounts.imputed(choice, costs, self.config.scales[1:])
            compiled.sample.memory[:] = choice.sample
            outcome = reward or 0.0, costs or [0.0] * len(self.accounts.each)
            untaught = choice.outliers.get("untaught", ()) if choice.outliers else ()
            for each, is_known in parts:
                compiled.learn([each], *outcome, is_known and each not in untaught, is_first)

    def refill(self, amounts: Sequence[int]) -> None:
        """Begin a period with these budgets. An infinite one leaves nothing to carry over."""
        accounts, config = self.accounts, self.config
        for k, (account, amount) in enumerate(zip(accounts.each, amounts, strict=True)):
            if config.carry_over and config.is_unlimited(k, account.limit):
                account.write_off(self.clock.round)
            account.refill(amount, config.carry_over)
        if not config.carry_over:
            accounts.opening, self.tally = accounts.opening + 1, PeriodTotals()

    def expect(self, start: int, horizon: int) -> None:
        """Forecast `horizon` requests from round `start`, and pace the remaining money to that."""
        clock, config = self.clock, self.config
        self.end()
        clock.expect(start, horizon)
        self._turn_periods()
        to_come = np.array(config.share, float) / UNITS * (clock.periods - 1 - clock.period)
        self.compiled.pace_to((self.accounts.outlook()[0] + to_come) / clock.rounds_left_in_all())

    def _turn_periods(self) -> None:
        while self.clock.turns():
            self.refill(self.config.share)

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
