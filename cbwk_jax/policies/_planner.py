"""What both kinds of `resolving` share: when they solve, with what is left, and on what beliefs."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax._stepwise import News, Note, Played, Stepwise, if_played
from cbwk_jax.core.periods import period_of, period_starts, released
from cbwk_jax.lp.solver import with_stand_ins
from cbwk_jax.policies._compose import optimistic
from cbwk_jax.policies._learner import Example, Learner, refit_if_due
from cbwk_jax.types import (
    Decision,
    Feedback,
    Observation,
    Problem,
    Sample,
    State,
    component,
    static,
)


def solving_rounds(problem: Problem, every: int | None, longest_gap: int) -> set[int]:
    """Evenly, or else whenever the rounds played or the period's rest change by a quarter."""
    starts = period_starts(problem.horizon, problem.periods).tolist()
    if every is not None:
        return {*range(every, problem.horizon, every), *starts[1:-1]}
    rounds = [1]
    for end in starts[1:]:
        while (t := rounds[-1]) < end:
            rounds.append(t + max(min(min(t, end - t) // 4, longest_gap), 1))
    return set(rounds[:-1])


def at_solve(problem: Problem, left: Array, rounds: Array) -> tuple[Array, Array]:
    """What remains as this round starts, given what the last one `left`; and that per round."""
    if problem.standing is not None:
        left = problem.standing.remaining
    elif problem.periods is not None:
        refill = released(problem.budgets, 1, problem.periods) + (left if problem.carry_over else 0)
        begins = rounds == period_of(rounds, problem.horizon, problem.periods)[1]
        left = jnp.where(begins, refill, left)
    return left, jnp.maximum(left / problem.rounds_left(rounds), 1e-6 * problem.rate)


@component
class Planner(Stepwise):
    """Its state has the oracles' (`learned`), what is `remaining`, and the last solve's `rules`."""

    learner: Learner
    every: int | None = static()
    bid_prices: bool = static()

    @property
    def sees_means(self) -> bool:
        return self.learner.sees_means

    def check(self, problem: Problem) -> None:
        self.learner.check(problem)

    def hears_apart(self, problem: Problem) -> bool:
        return self.learner.hears_apart(problem)

    def advance(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        known: Feedback,
        played: Played,
    ) -> tuple[State, Note]:
        remaining = if_played(played, observation.remaining - known.cost, observation.remaining)
        example = Example.of(problem, observation, decision.arm, played)
        return replace(state, remaining=remaining), example

    def learn(self, problem: Problem, state: State, news: News) -> State:
        return replace(state, learned=self.learner.learn(problem, state.learned, news.note, news))

    def recall(self, problem: Problem, state: State, sample: Sample) -> State:
        return replace(state, learned=self.learner.recall(problem, state.learned, sample))

    def replan(self, problem: Problem, state: State, rounds: Array, change: Array) -> State:
        return replace(state, rules=self.solved(problem, state, rounds))

    def outlooks(
        self, problem: Problem, learned: State, rounds: Array, remaining: Array, *contexts: Any
    ) -> Array:
        """r̂ and č as the solver's means, for stacked features, means and available actions."""

        def outlook(context: Any) -> Array:
            features, means, available = context
            seen = Observation(features, rounds, remaining, means, available=available)
            reward, cost = optimistic(self.learner.predict(problem, learned, seen))
            return with_stand_ins(jnp.vstack([reward, cost]), available)

        return lax.map(outlook, contexts).transpose(2, 1, 0)

    def solves(self, problem: Problem) -> set[int]:
        return solving_rounds(problem, self.every, problem.horizon)

    @abstractmethod
    def solved(self, problem: Problem, state: State, rounds: Array) -> Any:
        """The new `rules`."""

    def refit_rounds(self, problem: Problem) -> tuple[int, ...]:
        return tuple(sorted(self.solves(problem) | self.learner.refit_rounds(problem.horizon)))

    def refit(self, problem: Problem, state: State, rounds: Array) -> State:
        schedule, own = self.refit_rounds(problem), sorted(self.solves(problem))
        state = replace(state, learned=self.learner.refit(problem, state.learned, rounds, schedule))
        rules = refit_if_due(
            lambda _: self.solved(problem, state, rounds), state.rules, rounds, own, schedule
        )
        return replace(state, rules=rules)
