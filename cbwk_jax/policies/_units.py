"""Running a policy in units where every range has length 1, as the papers assume."""

from __future__ import annotations

from dataclasses import replace

from jax import Array

from cbwk_jax._stepwise import News, Note, Played, Stepwise, stepwise
from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.policies._fixed import BestMix
from cbwk_jax.policies._forecast import Forecasting
from cbwk_jax.types import (
    Decision,
    Feedback,
    Observation,
    Policy,
    Problem,
    QueueLaw,
    Sample,
    State,
    component,
)


def scaled_problem(problem: Problem) -> Problem:
    unit, standing = problem.spec.scales, problem.standing
    spec = replace(problem.spec, ranges=problem.spec.ranges / unit[:, None])
    standing = standing and replace(standing, remaining=standing.remaining / unit[1:])
    return replace(problem, spec=spec, budgets=problem.budgets / unit[1:], standing=standing)


def scaled_observation(observation: Observation, unit: Array) -> Observation:
    means = None if observation.means is None else observation.means / unit[:, None]
    return replace(observation, remaining=observation.remaining / unit[1:], means=means)


def decision_times(decision: Decision, unit: Array) -> Decision:
    reward, cost = decision.reward_estimate * unit[0], decision.cost_estimate * unit[1:]
    return replace(decision, reward_estimate=reward, cost_estimate=cost)


def scaled_feedback(feedback: Feedback, unit: Array) -> Feedback:
    return Feedback(feedback.reward / unit[0], feedback.cost / unit[1:])


@component
class InUnitRanges(Stepwise):
    inner: Policy

    @property
    def sees_row(self) -> bool:  # type: ignore[override]
        return stepwise(self.inner).sees_row

    @property
    def sees_means(self) -> bool:
        return self.inner.sees_means

    def check(self, problem: Problem) -> None:
        self.inner.check(problem)

    def init(self, problem: Problem, draws: Draws) -> State:
        return self.inner.init(scaled_problem(problem), draws)

    def decide(
        self, problem: Problem, state: State, observation: Observation, draws: Draws
    ) -> Decision:
        unit = problem.spec.scales
        return decision_times(
            self.inner.decide(
                scaled_problem(problem), state, scaled_observation(observation, unit), draws
            ),
            unit,
        )

    def hears_apart(self, problem: Problem) -> bool:
        return stepwise(self.inner).hears_apart(problem)

    def advance(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        known: Feedback,
        played: Played,
    ) -> tuple[State, Note]:
        unit = problem.spec.scales
        round = (
            scaled_observation(observation, unit),
            decision_times(decision, 1 / unit),
            scaled_feedback(known, unit),
        )
        return stepwise(self.inner).advance(scaled_problem(problem), state, *round, played)

    def learn(self, problem: Problem, state: State, news: News) -> State:
        news = replace(news, feedback=scaled_feedback(news.feedback, problem.spec.scales))
        return stepwise(self.inner).learn(scaled_problem(problem), state, news)

    def recall(self, problem: Problem, state: State, sample: Sample) -> State:
        sample = replace(sample, values=sample.values / problem.spec.scales)
        return stepwise(self.inner).recall(scaled_problem(problem), state, sample)

    def replan(self, problem: Problem, state: State, rounds: Array, change: Array) -> State:
        return stepwise(self.inner).replan(scaled_problem(problem), state, rounds, change)

    def prices(self, problem: Problem, state: State) -> Array:
        unit = problem.spec.scales
        return self.inner.prices(scaled_problem(problem), state) * unit[0] / unit[1:]

    def queue(self, problem: Problem, state: State) -> Array:
        return self.inner.queue(scaled_problem(problem), state)

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        law, unit = stepwise(self.inner).queue_law(scaled_problem(problem)), problem.spec.scales[1:]
        return law and QueueLaw(law.gain / unit, law.target * unit, law.start)

    def refit_rounds(self, problem: Problem) -> tuple[int, ...]:
        return self.inner.refit_rounds(problem)

    def refit(self, problem: Problem, state: State, rounds: Array) -> State:
        return self.inner.refit(scaled_problem(problem), state, rounds)


@factory
def in_unit_ranges(policy: Policy) -> Policy:
    """Show a policy of your own rewards, costs and budgets divided by their scales.

    A rule written for values in [0, 1] then applies to dollars or seconds. Results stay in your
    units, while the policy's parameters and queue are in the scaled ones. The built-in policies
    need no such wrapper.
    """
    if isinstance(policy, BestMix):  # it holds means in your units, and depends on none
        return policy
    if isinstance(policy, Forecasting):
        policy = replace(policy, is_scaled=True)
    return InUnitRanges(checks.kind("policy", policy, Policy, "policies.aupd(oracles.ridge())"))
