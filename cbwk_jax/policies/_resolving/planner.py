"""What both forms of `resolving` share: the schedule, the program's inputs and the scores."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.lp.solver import with_stand_ins
from cbwk_jax.policies._pacing import optimistic
from cbwk_jax.policies._selection import affordable, spendable, ties_to_null_arm
from cbwk_jax.policies._shared.learner import Learning
from cbwk_jax.types import (
    Budget,
    Decision,
    EarlyFeedback,
    Estimate,
    Observation,
    Problem,
    State,
    component,
    static,
)


def even_rate(problem: Problem, budget: Budget) -> Array:
    """The remaining budget, divided by the rounds that it has to last."""
    return jnp.maximum(budget.remaining / problem.rounds_left(budget.round), 1e-6 * problem.rate)


def playable(
    problem: Problem, state: State, observation: Observation, scores: Array, estimate: Estimate
) -> Array:
    """The scores, with −∞ for arms that are unavailable, too expensive or likely to be refused."""
    cost, available = optimistic(estimate)[1], observation.available
    scores = ties_to_null_arm(problem.spec, scores, estimate.mean[1:])
    if state.refusals is not None:
        available = state.refusals.worth_asking(problem.spec, observation, scores, cost)
    return affordable(scores, cost, spendable(problem, observation), available)


@component
class Planner(Learning):
    """A subclass solves its program in `replan`. Its state holds the `rules` and `refusals`."""

    every: int | None = static()
    bid_prices: bool = static()

    fewest_solves = 1

    def outlooks(self, problem: Problem, learned: State, budget: Budget, *contexts: Any) -> Array:
        """r̂ and č as the solver's means, for stacked features, means and available actions."""

        def outlook(context: Any) -> Array:
            features, means, available = context
            seen = Observation(features, budget.round, budget.remaining, means, available=available)
            reward, cost = optimistic(self.learner.predict(problem, learned, seen))
            return with_stand_ins(jnp.vstack([reward, cost]), available)

        return lax.map(outlook, contexts).transpose(2, 1, 0)

    def advance(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
    ) -> tuple[State, None]:
        refusals = state.refusals and state.refusals.after(problem, observation, decision, feedback)
        return replace(state, refusals=refusals), None

    def replan_rounds(self, problem: Problem) -> tuple[int, ...]:
        """By default, each gap is a quarter of the rounds played, or of those left in a period."""
        if (every := self.every) is not None:
            return tuple(sorted({*range(every, problem.horizon, every), *problem.period_starts}))
        rounds, longest_gap = [1], problem.horizon // self.fewest_solves
        for end in (*problem.period_starts, problem.horizon):
            while (t := rounds[-1]) < end:
                rounds.append(t + max(min(min(t, end - t) // 4, longest_gap), 1))
        return tuple(rounds[:-1])
