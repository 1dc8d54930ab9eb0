"""A policy as oracles, a pacing rule that sets prices, and a selection rule that picks an arm."""

from __future__ import annotations

from dataclasses import field, replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import if_played, select, take, total
from cbwk_jax.core.component import derived
from cbwk_jax.core.draws import Draws
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._selection import Argmax, Selection, Uniform, among, ties_to_null_arm
from cbwk_jax.policies._shared.learner import Learning, checked_learner
from cbwk_jax.policies._shared.refusals import Refusals
from cbwk_jax.policies._shared.soft_constraints import WithConstraints, gain_and_uses
from cbwk_jax.types import (
    Budget,
    Decision,
    EarlyFeedback,
    Estimate,
    Feedback,
    Observation,
    Oracle,
    Problem,
    QueueLaw,
    State,
    component,
)


def posterior_draw(problem: Problem, estimate: Estimate, draws: Draws, scale: Array) -> Estimate:
    """One posterior draw, used as the mean and both bounds. No cost is drawn below its range."""
    drawn = estimate.sample(draws, scale)
    least = jnp.minimum(problem.spec.ranges[1:, :1], estimate.mean[1:])
    drawn = jnp.concatenate([drawn[:1], jnp.maximum(drawn[1:], least)])
    return Estimate(drawn, drawn, drawn)


def lagrangian(reward: Array, cost: Array, prices: Array) -> Array:
    """r̂ − Σ λ č for each arm. With λ = Q/V this is AUPD's eq. 6, divided by V."""
    return reward - total(price * row for price, row in zip(prices, cost, strict=True))


def one_period(problem: Problem) -> Problem:
    """The problem of one period: ⌈T/P⌉ rounds, with the same budget per round."""
    if problem.periods is None:
        return problem
    length = -(-problem.horizon // problem.periods)
    budgets = problem.budgets * (length / problem.horizon)
    return Problem(problem.spec, budgets, length, stop=problem.stop)


def in_period(problem: Problem, round: Array) -> tuple[Problem, Array]:
    """The problem and the round that a pacing rule sees. A shorter period starts at round 1."""
    if problem.periods is None and problem.period_end is None:
        return problem, round
    period, left = one_period(problem), problem.rounds_left(round)
    round = jnp.maximum(period.horizon - left, 0)
    return replace(period, period_end=round + left), round


@component
class ComposedState:
    learned: list[State]
    pace: State
    refusals: Refusals | None = field(default=None, kw_only=True)


@component
class Composed(Learning):
    """In the first `warmup` rounds, if any, arms are drawn uniformly and the prices are frozen.

    With `is_textbook`, the policy ignores refusals and gives every tie to the first arm.
    """

    pacing: Pacing
    selection: Selection
    warmup: Array | None = None
    sample: Array | None = None
    is_textbook: bool = derived(False, is_static=True)

    @property
    def takes_constraints(self) -> bool:
        return self.pacing.takes_constraints

    def _rule(self, problem: Problem) -> Pacing:
        return WithConstraints(self.pacing) if problem.spec.constraints else self.pacing

    def check(self, problem: Problem) -> None:
        self.learner.check(problem)
        self._rule(problem).check(one_period(problem))

    def init(self, problem: Problem, draws: Draws) -> ComposedState:
        learned = self.learner.init(problem, draws)
        pace = self._rule(problem).init(one_period(problem))
        refusals = None if self.is_textbook else Refusals.start(problem)
        return ComposedState(learned, pace, refusals=refusals)

    def decide(
        self, problem: Problem, state: ComposedState, observation: Observation, draws: Draws
    ) -> Decision:
        estimate = self.learner.predict(problem, state.learned, observation)
        # The true means are for the `exact` oracle alone.
        hidden, believed = replace(observation, means=None), estimate
        if self.sample is not None:
            believed = posterior_draw(problem, estimate, draws, self.sample)
        period, round = in_period(problem, observation.round)
        rule = self._rule(problem)
        reward, cost = rule.outlook(period, state.pace, replace(hidden, round=round), believed)
        prices = rule.prices(period, state.pace)
        scores = lagrangian(*gain_and_uses(problem.spec, reward, cost), prices)
        if not self.is_textbook:
            scores = ties_to_null_arm(problem.spec, scores, estimate.mean[1:])
        if state.refusals is not None:
            available = state.refusals.worth_asking(problem.spec, observation, scores, cost)
            hidden = replace(hidden, available=available)
        scores = among(hidden.available, scores)
        choice = self.selection.choose(problem, hidden, scores, estimate, draws)
        if self.warmup is not None:
            at_random = Uniform().choose(problem, hidden, scores, estimate, draws)
            choice = select(observation.round < self.warmup, at_random, choice)
        arm, probability = choice
        index = jnp.clip(arm, 0, len(scores) - 1)
        return Decision(arm, take(reward, index), take(cost.T, index), probability)

    def advance(
        self,
        problem: Problem,
        state: ComposedState,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
    ) -> tuple[ComposedState, None]:
        period, round = in_period(problem, observation.round)
        seen = replace(observation, means=None, round=round)
        known = Feedback(feedback.reward, feedback.cost)
        pace = self._rule(problem).update(period, state.pace, seen, decision, known)
        if self.warmup is not None:
            pace = select(observation.round < self.warmup, state.pace, pace)
        pace, refusals = if_played(feedback.played, pace, state.pace), state.refusals
        refusals = refusals and refusals.after(problem, observation, decision, feedback)
        return replace(state, pace=pace, refusals=refusals), None

    def replan(self, problem: Problem, state: ComposedState, budget: Budget) -> ComposedState:
        period, round = in_period(problem, budget.round)
        pace = self._rule(problem).replan(period, state.pace, replace(budget, round=round))
        return replace(state, pace=pace)

    def replan_rounds(self, problem: Problem) -> tuple[int, ...]:
        return problem.period_starts if self.pacing.replans_each_period else ()

    def recorded(self, problem: Problem, state: ComposedState) -> dict[str, Array]:
        return self._rule(problem).recorded(one_period(problem), state.pace)

    def prices(self, problem: Problem, state: ComposedState) -> Array:
        return self._rule(problem).prices(one_period(problem), state.pace)

    def queue(self, problem: Problem, state: ComposedState) -> Array:
        return self._rule(problem).queue(one_period(problem), state.pace)

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        law = self._rule(problem).queue_law(one_period(problem))
        if law is None or self.warmup is None:
            return law
        return replace(law, start=jnp.asarray(self.warmup))


def composed(
    oracle: Oracle,
    pacing: Pacing,
    *,
    selection: Selection | None = None,
    cost_oracle: Oracle | None = None,
    warmup: int | None = None,
    sample: float | None = None,
    units: str = "ranges",
) -> Composed:
    """Check the parts and build the policy. Raw `units` select a rule's textbook form."""
    return Composed(
        checked_learner(oracle, cost_oracle),
        checks.kind("pacing", pacing, Pacing, "a subclass of policies.Pacing"),
        checks.kind("selection", selection or Argmax(), Selection, "a subclass of Selection"),
        checks.optional_number("warmup", warmup, at_least=0),
        checks.optional_number("sample", sample, at_least=0),
        is_textbook=not checks.is_scaled(units),
    )
