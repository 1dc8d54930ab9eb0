"""A policy as oracles, a pacing rule that sets prices, and a selection rule that picks an arm."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax._stepwise import News, Note, Played, Stepwise, if_played
from cbwk_jax.core import checks
from cbwk_jax.core.arrays import select, take, total
from cbwk_jax.core.draws import Draws
from cbwk_jax.policies._learner import Example, Learner, checked_learner
from cbwk_jax.policies._selection import Argmax, Selection, Uniform, among
from cbwk_jax.types import (
    Decision,
    Estimate,
    Feedback,
    Observation,
    Oracle,
    Problem,
    QueueLaw,
    Sample,
    State,
    component,
)


def optimistic(estimate: Estimate) -> tuple[Array, Array]:
    """r̂ `[A]`, the upper bound on reward, and č `[K, A]`, the lower bound on cost."""
    return estimate.upper[0], estimate.lower[1:]


def plain(estimate: Estimate) -> tuple[Array, Array]:
    """The means of reward `[A]` and cost `[K, A]`."""
    return estimate.mean[0], estimate.mean[1:]


def posterior_draw(problem: Problem, estimate: Estimate, draws: Draws, scale: Array) -> Estimate:
    """One draw, as the mean and both bounds. No cost is drawn below its range."""
    drawn = estimate.sample(draws, scale)
    least = jnp.minimum(problem.spec.ranges[1:, :1], estimate.mean[1:])
    drawn = jnp.concatenate([drawn[:1], jnp.maximum(drawn[1:], least)])
    return Estimate(drawn, drawn, drawn)


def lagrangian(reward: Array, cost: Array, prices: Array) -> Array:
    """r̂ − Σ λ č for each arm. With λ = Q/V this is AUPD's eq. 6, divided by V."""
    return reward - total(price * row for price, row in zip(prices, cost, strict=True))


class Pacing(ABC):
    """Sets a price on each resource. Subclasses define `init`, `prices` and `update`.

    With periods, a rule's `problem` is one period and its `round` counts from that period's start.
    Its state runs on from each period into the next.
    """

    def check(self, problem: Problem) -> None:  # noqa: B027
        """Raise ValueError, from shapes alone, if this rule cannot pace the problem."""

    @abstractmethod
    def init(self, problem: Problem) -> State:
        """The state before round 0.

        Args:
            problem: Its `budgets` and `rate` are `[K]`. Every method gets the same one.

        Returns:
            Any pytree whose shapes and dtypes then stay fixed.
        """

    @abstractmethod
    def prices(self, problem: Problem, state: State) -> Array:
        """λ `[K]`: the reward that one unit of each resource is worth."""

    @abstractmethod
    def update(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> State:
        """Move the prices after a round.

        Args:
            problem: As in `init`.
            state: The one that set this round's prices.
            observation: From before the round; `remaining` is `[K]`.
            decision: Its `cost_estimate` `[K]` is the played arm's, from `outlook`.
            feedback: One observed `reward`, and a `cost` of `[K]`.

        Returns:
            The next state.
        """

    def outlook(
        self, problem: Problem, state: State, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        """The reward `[A]` and costs `[K, A]` to put prices on: by default r̂ and č.

        Args:
            problem: As in `init`.
            state: The latest.
            observation: This round's.
            estimate: Arrays of `[1 + K, A]`, where A is `n_actions`. The null arm's are 0.
        """
        return optimistic(estimate)

    def queue(self, problem: Problem, state: State) -> Array:
        """See `Policy.queue`."""
        return self.prices(problem, state)

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        """See `Policy.queue_law`."""
        return None


class Prompt(Pacing):
    """A rule that reads no reward, and so can move as it decides, on the costs that are known."""

    def replan(self, state: State, change: Array) -> State:
        """See `Stepwise.replan`."""
        return state


def one_period(problem: Problem) -> Problem:
    """⌈T/P⌉ rounds at the same rate."""
    if problem.periods is None:
        return problem
    length = -(-problem.horizon // problem.periods)
    budgets = problem.budgets * (length / problem.horizon)
    return Problem(problem.spec, budgets, length, standing=problem.standing)


def in_period(problem: Problem, observation: Observation) -> tuple[Problem, Observation]:
    """What a pacing rule sees. A period that is a round shorter than others starts at round 1."""
    period, seen = one_period(problem), hide_means(observation)
    if problem.periods or problem.standing:
        gone = period.horizon - problem.rounds_left(seen.round)
        seen = replace(seen, round=jnp.maximum(gone, 0))
    return period, seen


@component
class Composed(Stepwise):
    """In the first `warmup` rounds, if any, arms are uniform and the prices stand still."""

    learner: Learner
    pacing: Pacing
    selection: Selection
    warmup: Array | None = None
    sample: Array | None = None

    @property
    def sees_means(self) -> bool:
        return self.learner.sees_means

    def check(self, problem: Problem) -> None:
        self.learner.check(problem)
        self.pacing.check(one_period(problem))

    def init(self, problem: Problem, draws: Draws) -> State:
        return self.learner.init(problem, draws), self.pacing.init(one_period(problem))

    def decide(
        self, problem: Problem, state: State, observation: Observation, draws: Draws
    ) -> Decision:
        learned, pace = state
        estimate = self.learner.predict(problem, learned, observation)
        hidden, believed = hide_means(observation), estimate
        if self.sample is not None:
            believed = posterior_draw(problem, estimate, draws, self.sample)
        period, seen = in_period(problem, observation)
        reward, cost = self.pacing.outlook(period, pace, seen, believed)
        scores = among(seen.available, lagrangian(reward, cost, self.pacing.prices(period, pace)))
        choice = self.selection.choose(problem, hidden, scores, estimate, draws)
        if self.warmup is not None:
            at_random = Uniform().choose(problem, hidden, scores, estimate, draws)
            choice = select(observation.round < self.warmup, at_random, choice)
        arm, probability = choice
        index = jnp.clip(arm, 0, len(scores) - 1)
        return Decision(arm, take(reward, index), take(cost.T, index), probability)

    def _waits(self, problem: Problem) -> bool:
        """A user's rule was promised observed feedback."""
        return problem.spec.delays is not None and not isinstance(self.pacing, Prompt)

    def hears_apart(self, problem: Problem) -> bool:
        return self.learner.hears_apart(problem) and not self._waits(problem)

    def _moved(
        self,
        problem: Problem,
        pace: State,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
        played: Played,
    ) -> State:
        period, seen = in_period(problem, observation)
        moved = self.pacing.update(period, pace, seen, decision, feedback)
        if self.warmup is not None:
            moved = select(observation.round < self.warmup, pace, moved)
        return if_played(played, moved, pace)

    def advance(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        known: Feedback,
        played: Played,
    ) -> tuple[State, Note]:
        example = Example.of(problem, observation, decision.arm, played)
        if self._waits(problem):
            return state, (example, (hide_means(observation), decision))
        pace = self._moved(problem, state[1], observation, decision, known, played)
        return (state[0], pace), (example, None)

    def learn(self, problem: Problem, state: State, news: News) -> State:
        (learned, pace), (example, round) = state, news.note
        if round is not None:
            pace = self._moved(problem, pace, round[0], round[1], news.feedback, news.played)
        return self.learner.learn(problem, learned, example, news), pace

    def replan(self, problem: Problem, state: State, rounds: Array, change: Array) -> State:
        if isinstance(self.pacing, Prompt):
            return state[0], self.pacing.replan(state[1], change)
        return state

    def recall(self, problem: Problem, state: State, sample: Sample) -> State:
        return self.learner.recall(problem, state[0], sample), state[1]

    def prices(self, problem: Problem, state: State) -> Array:
        return self.pacing.prices(one_period(problem), state[1])

    def queue(self, problem: Problem, state: State) -> Array:
        return self.pacing.queue(one_period(problem), state[1])

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        law = None if self._waits(problem) else self.pacing.queue_law(one_period(problem))
        if law is None or self.warmup is None:
            return law
        return QueueLaw(law.gain, law.target, jnp.asarray(self.warmup))

    def refit_rounds(self, problem: Problem) -> tuple[int, ...]:
        return tuple(sorted(self.learner.refit_rounds(problem.horizon)))

    def refit(self, problem: Problem, state: State, rounds: Array) -> State:
        return self.learner.refit(problem, state[0], rounds, self.refit_rounds(problem)), state[1]


def hide_means(observation: Observation) -> Observation:
    """The observation without the true means, which are for the `exact` oracle alone."""
    return replace(observation, means=None)


def composed(
    oracle: Oracle,
    pacing: Pacing,
    *,
    selection: Selection | None = None,
    cost_oracle: Oracle | None = None,
    warmup: int | None = None,
    sample: float | None = None,
) -> Composed:
    return Composed(
        checked_learner(oracle, cost_oracle),
        checks.kind("pacing", pacing, Pacing, "a subclass of policies.Pacing"),
        checks.kind("selection", selection or Argmax(), Selection, "a subclass of Selection"),
        checks.optional_number("warmup", warmup, at_least=0),
        checks.optional_number("sample", sample, at_least=0),
    )
