"""Running a policy in units where every range has length 1, as the papers assume."""

from __future__ import annotations

from dataclasses import replace

from jax import Array

from cbwk_jax import _checks
from cbwk_jax._stepwise import News, Note, Played, Stepwise, stepwise
from cbwk_jax.draws import Draws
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
    span,
)


def _scaled(problem: Problem) -> Problem:
    unit, standing = span(problem.spec.ranges), problem.standing
    spec = replace(problem.spec, ranges=problem.spec.ranges / unit[:, None])
    standing = standing and replace(standing, remaining=standing.remaining / unit[1:])
    return replace(problem, spec=spec, budgets=problem.budgets / unit[1:], standing=standing)


def _seen(observation: Observation, unit: Array) -> Observation:
    means = None if observation.means is None else observation.means / unit[:, None]
    return replace(observation, remaining=observation.remaining / unit[1:], means=means)


def _times(decision: Decision, unit: Array) -> Decision:
    reward, cost = decision.reward_estimate * unit[0], decision.cost_estimate * unit[1:]
    return replace(decision, reward_estimate=reward, cost_estimate=cost)


def _heard(feedback: Feedback, unit: Array) -> Feedback:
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
        return self.inner.init(_scaled(problem), draws)

    def decide(
        self, problem: Problem, state: State, observation: Observation, draws: Draws
    ) -> Decision:
        unit = span(problem.spec.ranges)
        return _times(
            self.inner.decide(_scaled(problem), state, _seen(observation, unit), draws), unit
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
        unit = span(problem.spec.ranges)
        round = _seen(observation, unit), _times(decision, 1 / unit), _heard(known, unit)
        return stepwise(self.inner).advance(_scaled(problem), state, *round, played)

    def learn(self, problem: Problem, state: State, news: News) -> State:
        news = replace(news, feedback=_heard(news.feedback, span(problem.spec.ranges)))
        return stepwise(self.inner).learn(_scaled(problem), state, news)

    def recall(self, problem: Problem, state: State, sample: Sample) -> State:
        sample = replace(sample, values=sample.values / span(problem.spec.ranges))
        return stepwise(self.inner).recall(_scaled(problem), state, sample)

    def replan(self, problem: Problem, state: State, rounds: Array, change: Array) -> State:
        return stepwise(self.inner).replan(_scaled(problem), state, rounds, change)

    def prices(self, problem: Problem, state: State) -> Array:
        unit = span(problem.spec.ranges)
        return self.inner.prices(_scaled(problem), state) * unit[0] / unit[1:]

    def queue(self, problem: Problem, state: State) -> Array:
        return self.inner.queue(_scaled(problem), state)

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        law, unit = stepwise(self.inner).queue_law(_scaled(problem)), span(problem.spec.ranges)[1:]
        return law and QueueLaw(law.gain / unit, law.target * unit, law.start)

    def refit_rounds(self, problem: Problem) -> tuple[int, ...]:
        return self.inner.refit_rounds(problem)

    def refit(self, problem: Problem, state: State, rounds: Array) -> State:
        return self.inner.refit(_scaled(problem), state, rounds)


def in_unit_ranges(policy: Policy) -> Policy:
    """Show a policy rewards, costs and budgets divided by the lengths of their ranges.

    Published defaults assume values in [0, 1]; this lets them apply to dollars or seconds.
    Results stay in your units, while the policy's parameters and queue are in the scaled ones.
    """
    if isinstance(policy, BestMix):  # it holds means in your units, and depends on none
        return policy
    if isinstance(policy, Forecasting):
        policy = replace(policy, is_scaled=True)
    return InUnitRanges(_checks.kind("policy", policy, Policy, "policies.aupd(oracles.ridge())"))
