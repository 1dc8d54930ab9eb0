"""Running a policy, or one of its rules, in units where every range has length 1."""

from __future__ import annotations

from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeVar

import jax
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.component import forwarded
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.policies._best_mix import BestMix
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._resolving.on_forecast import Forecasting
from cbwk_jax.policies._selection import ArmAndProbability, Selection
from cbwk_jax.types import (
    Budget,
    Decision,
    EarlyFeedback,
    Estimate,
    Feedback,
    Observation,
    Policy,
    PolicyWrapper,
    Problem,
    QueueLaw,
    Sample,
    State,
    component,
)

_F = TypeVar("_F", bound=Feedback)


def scaled_problem(problem: Problem) -> Problem:
    unit = problem.spec.scales
    spec = replace(problem.spec, ranges=problem.spec.ranges / unit[:, None], auction=None)
    greatest = None if problem.greatest_cost is None else problem.greatest_cost / unit[1:, None]
    return replace(problem, spec=spec, budgets=problem.budgets / unit[1:], greatest_cost=greatest)


def scaled_budget(budget: Budget, problem: Problem) -> Budget:
    return replace(budget, remaining=budget.remaining / problem.spec.scales[1:])


def scaled_observation(observation: Observation, unit: Array) -> Observation:
    means = None if observation.means is None else observation.means / unit[:, None]
    return replace(observation, remaining=observation.remaining / unit[1:], means=means)


def decision_times(decision: Decision, unit: Array) -> Decision:
    reward, cost = decision.reward_estimate * unit[0], decision.cost_estimate * unit[1:]
    return replace(decision, reward_estimate=reward, cost_estimate=cost)


def scaled_feedback(feedback: _F, unit: Array) -> _F:
    return replace(feedback, reward=feedback.reward / unit[0], cost=feedback.cost / unit[1:])


def scaled_estimate(estimate: Estimate, unit: Array) -> Estimate:
    return jax.tree.map(lambda values: values / unit[:, None], estimate)


@component
class ScaledPacing(Pacing):
    """Runs `rule` on scaled values, and converts its results back. The oracles are unaffected."""

    rule: Pacing

    takes_constraints = property(attrgetter("rule.takes_constraints"))
    replans_each_period = property(attrgetter("rule.replans_each_period"))
    check = forwarded("rule", Pacing.check)

    def init(self, problem: Problem) -> State:
        return self.rule.init(scaled_problem(problem))

    def prices(self, problem: Problem, state: State) -> Array:
        unit = problem.spec.scales
        return self.rule.prices(scaled_problem(problem), state) * unit[0] / unit[1:]

    def update(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> State:
        unit = problem.spec.scales
        seen, chosen = scaled_observation(observation, unit), decision_times(decision, 1 / unit)
        known = scaled_feedback(feedback, unit)
        return self.rule.update(scaled_problem(problem), state, seen, chosen, known)

    def outlook(
        self, problem: Problem, state: State, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        unit = problem.spec.scales
        seen, believed = scaled_observation(observation, unit), scaled_estimate(estimate, unit)
        reward, costs = self.rule.outlook(scaled_problem(problem), state, seen, believed)
        return reward * unit[0], costs * unit[1:, None]

    def replan(self, problem: Problem, state: State, budget: Budget) -> State:
        return self.rule.replan(scaled_problem(problem), state, scaled_budget(budget, problem))

    def recorded(self, problem: Problem, state: State) -> dict[str, Array]:
        return self.rule.recorded(scaled_problem(problem), state)

    def queue(self, problem: Problem, state: State) -> Array:
        if type(self.rule).queue is Pacing.queue:
            return self.prices(problem, state)
        return self.rule.queue(scaled_problem(problem), state) * problem.spec.scales[1:]

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        if (law := self.rule.queue_law(scaled_problem(problem))) is None:
            return None
        unit = problem.spec.scales
        is_prices = type(self.rule).queue is Pacing.queue
        gain = law.gain * unit[0] / unit[1:] ** 2 if is_prices else law.gain
        return QueueLaw(gain, law.target * unit[1:], law.start)


@component
class ScaledSelection(Selection):
    """Runs `rule` on scaled scores and estimates."""

    rule: Selection

    def choose(
        self,
        problem: Problem,
        observation: Observation,
        scores: Array,
        estimate: Estimate,
        draws: Draws,
    ) -> ArmAndProbability:
        unit = problem.spec.scales
        seen, believed = scaled_observation(observation, unit), scaled_estimate(estimate, unit)
        scores /= problem.spec.objective_scale
        return self.rule.choose(scaled_problem(problem), seen, scores, believed, draws)


@component
class InUnitRanges(PolicyWrapper):
    """Shows scaled values to the whole of `inner`, including its oracles."""

    takes_constraints = False

    def check(self, problem: Problem) -> None:
        """Hide any auction: its values are features, which are not scaled with the bids."""
        self.inner.check(replace(problem, spec=replace(problem.spec, auction=None)))

    def init(self, problem: Problem, draws: Draws) -> State:
        return self.inner.init(scaled_problem(problem), draws)

    def decide(
        self, problem: Problem, state: State, observation: Observation, draws: Draws
    ) -> Decision:
        unit = problem.spec.scales
        seen = scaled_observation(observation, unit)
        return decision_times(self.inner.decide(scaled_problem(problem), state, seen, draws), unit)

    def advance(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
    ) -> tuple[State, Any]:
        unit = problem.spec.scales
        seen, chosen = scaled_observation(observation, unit), decision_times(decision, 1 / unit)
        known = scaled_feedback(feedback, unit)
        if refusal := known.refusal:
            known = replace(known, refusal=replace(refusal, cost=refusal.cost / unit[1:]))
        return self.inner.advance(scaled_problem(problem), state, seen, chosen, known)

    def learn(self, problem: Problem, state: State, sample: Sample) -> State:
        sample = replace(sample, values=sample.values / problem.spec.scales)
        return self.inner.learn(scaled_problem(problem), state, sample)

    def replan(self, problem: Problem, state: State, budget: Budget) -> State:
        return self.inner.replan(scaled_problem(problem), state, scaled_budget(budget, problem))

    def recorded(self, problem: Problem, state: State) -> dict[str, Array]:
        return self.inner.recorded(scaled_problem(problem), state)

    def prices(self, problem: Problem, state: State) -> Array:
        unit = problem.spec.scales
        return self.inner.prices(scaled_problem(problem), state) * unit[0] / unit[1:]

    def queue(self, problem: Problem, state: State) -> Array:
        return self.inner.queue(scaled_problem(problem), state)

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        law, unit = self.inner.queue_law(scaled_problem(problem)), problem.spec.scales[1:]
        return law and QueueLaw(law.gain / unit, law.target * unit, law.start)

    def refit(self, problem: Problem, state: State, rounds: Array) -> State:
        return self.inner.refit(scaled_problem(problem), state, rounds)


@factory
def in_unit_ranges(policy: Policy) -> Policy:
    """Wrap a policy of your own, so that it sees rewards, costs and budgets over their scales.

    A rule written for values in [0, 1] then applies to dollars or seconds. Results stay in your
    units, while the policy's parameters and queue are in the scaled ones. The built-in policies
    need no such wrapper.
    """
    if isinstance(policy, BestMix):  # its means are unscaled, and its rule needs no units
        return policy
    if isinstance(policy, Forecasting):
        policy = replace(policy, is_scaled=True)
    return InUnitRanges(checks.kind("policy", policy, Policy, "policies.aupd(oracles.ridge())"))
