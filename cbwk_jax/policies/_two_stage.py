"""SquareCBwK's first stage, which estimates Z before Hedge starts."""

from __future__ import annotations

import math
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax._stepwise import News, Note, Played, Stepwise
from cbwk_jax.core.arrays import first_largest, select
from cbwk_jax.core.draws import Draws
from cbwk_jax.lp.solver import fluid_rate, with_stand_ins
from cbwk_jax.policies._compose import Composed
from cbwk_jax.policies._learner import refit_if_due
from cbwk_jax.policies._scales import units
from cbwk_jax.policies._selection import among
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


def estimated_z(problem: Problem, means: Array, error: Array | float, unit: Array) -> Array:
    """Z = (T/B)(ν̂ + M), where ν̂ solves the estimated program with budget b + 2M.

    Each cost is counted in its `unit`.
    """
    errors, n = error * problem.spec.scales, len(means)
    value = fluid_rate(
        means.transpose(2, 1, 0), jnp.full(n, 1 / n), problem.rate + 2 * errors[1:], True
    )
    return (value + errors[0]) / (problem.rate / unit).min()


@component
class Staged:
    inner: State
    gathered: Array
    z: Array


@component
class TwoStage(Stepwise):
    """Pull each arm `pulls` times, then watch as many contexts while spending least."""

    inner: Composed
    error: Array | None
    pulls: int = static()

    @property
    def sees_means(self) -> bool:
        return self.inner.sees_means

    def _length(self, problem: Problem) -> int:
        return (problem.spec.n_arms + 1) * self.pulls

    def _cost_units(self, problem: Problem) -> Array:
        return units(problem, self.inner.pacing.is_scaled)[1]  # type: ignore[attr-defined]

    def _second_stage(self, problem: Problem, state: Staged) -> Composed:
        z = state.z / self._cost_units(problem)
        pacing = replace(self.inner.pacing, z=z)  # type: ignore[type-var]
        return replace(self.inner, pacing=pacing, warmup=jnp.asarray(self._length(problem)))

    def check(self, problem: Problem) -> None:
        self.inner.check(problem)
        if self._length(problem) >= problem.horizon:
            raise ValueError(
                f"two_stage={self.pulls} takes {self._length(problem)} rounds with "
                f"{problem.spec.n_arms} arms, which leaves none of horizon={problem.horizon}"
            )

    def init(self, problem: Problem, draws: Draws) -> Staged:
        # Rounds outside the gathering write to the first and last rows, which are not read.
        shape = (self.pulls + 2, 1 + problem.spec.n_resources, problem.spec.n_actions)
        return Staged(self.inner.init(problem, draws), jnp.zeros(shape), jnp.zeros(()))

    def decide(
        self, problem: Problem, state: Staged, observation: Observation, draws: Draws
    ) -> Decision:
        t, n_arms = observation.round, problem.spec.n_arms
        means = self.inner.learner.predict(problem, state.inner[0], observation).mean
        thrift = among(observation.available, -((1 / problem.rate) @ means[1:]))
        cheapest = n_arms if problem.spec.null_arm else thrift.argmax()
        arm = jnp.where(t < n_arms * self.pulls, t % n_arms, cheapest).astype(jnp.int32)
        if observation.available is not None:
            wait = (jnp.arange(len(thrift)) - arm) % len(thrift)
            arm = first_largest(among(observation.available, -wait.astype(float)))
        forced = Decision(arm, means[0, arm], means[1:, arm], jnp.ones(()))
        free = self._second_stage(problem, state).decide(problem, state.inner, observation, draws)
        return select(t < self._length(problem), forced, free)

    def hears_apart(self, problem: Problem) -> bool:
        return self.inner.hears_apart(problem)

    def advance(
        self,
        problem: Problem,
        state: Staged,
        observation: Observation,
        decision: Decision,
        known: Feedback,
        played: Played,
    ) -> tuple[Staged, Note]:
        means = self.inner.learner.predict(problem, state.inner[0], observation).mean
        means = with_stand_ins(means, observation.available)
        row = jnp.maximum(observation.round + 1 - problem.spec.n_arms * self.pulls, 0)
        inner, note = self._second_stage(problem, state).advance(
            problem, state.inner, observation, decision, known, played
        )
        gathered = lax.dynamic_update_index_in_dim(state.gathered, means, row, 0)
        return Staged(inner, gathered, state.z), note

    def learn(self, problem: Problem, state: Staged, news: News) -> Staged:
        return replace(state, inner=self.inner.learn(problem, state.inner, news))

    def recall(self, problem: Problem, state: Staged, sample: Sample) -> Staged:
        return replace(state, inner=self.inner.recall(problem, state.inner, sample))

    def prices(self, problem: Problem, state: Staged) -> Array:
        return self._second_stage(problem, state).prices(problem, state.inner)

    def refit_rounds(self, problem: Problem) -> tuple[int, ...]:
        return tuple(sorted({self._length(problem), *self.inner.refit_rounds(problem)}))

    def refit(self, problem: Problem, state: Staged, rounds: Array) -> Staged:
        schedule, (learned, pace) = self.refit_rounds(problem), state.inner
        error = (
            math.sqrt(math.log(problem.horizon) / self.pulls) if self.error is None else self.error
        )
        z = refit_if_due(
            lambda _: estimated_z(problem, state.gathered[1:-1], error, self._cost_units(problem)),
            state.z,
            rounds,
            [self._length(problem)],
            schedule,
        )
        return Staged(
            (self.inner.learner.refit(problem, learned, rounds, schedule), pace), state.gathered, z
        )
