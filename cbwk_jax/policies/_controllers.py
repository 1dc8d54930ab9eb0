"""Pacing by feedback on prices themselves: dual descent, and a PID controller."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import any_of
from cbwk_jax.core.draws import Draws
from cbwk_jax.policies._compose import Composed
from cbwk_jax.policies._paced import unit_rate
from cbwk_jax.policies._pacing import Pacing, plain
from cbwk_jax.policies._queues import advance_queue, check_per_resource
from cbwk_jax.policies._scales import price_step
from cbwk_jax.types import (
    Decision,
    Estimate,
    Feedback,
    Observation,
    Problem,
    State,
    component,
    static,
)


@component
class DualDescent(Pacing):
    """λ ← [λ + step (c − b)]⁺ on the oracle's means, where c is estimated or `observed`."""

    step: Array | None
    start: Array | None
    observed: bool = static()
    is_scaled: bool = static(default=False)

    def check(self, problem: Problem) -> None:
        check_per_resource("start", self.start, problem)

    def init(self, problem: Problem) -> Array:
        return jnp.zeros_like(problem.budgets) + (0.0 if self.start is None else self.start)

    def prices(self, problem: Problem, state: Array) -> Array:
        return state

    def outlook(
        self, problem: Problem, state: Array, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        return plain(estimate)

    def update(
        self,
        problem: Problem,
        state: Array,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> Array:
        step = price_step(problem, self.step, self.is_scaled)
        cost = feedback.cost if self.observed else decision.cost_estimate
        return advance_queue(state, step * cost, step * problem.rate)


@component
class PassesWhenShort(Composed):
    """Plays the null arm for one that it cannot pay for. The estimates stay that arm's."""

    def decide(
        self, problem: Problem, state: State, observation: Observation, draws: Draws
    ) -> Decision:
        wish = super().decide(problem, state, observation, draws)
        if not problem.spec.null_arm:
            return wish
        is_short = any_of(wish.cost_estimate > observation.remaining)
        return replace(wish, arm=jnp.where(is_short, problem.spec.n_arms, wish.arm))


@component
class Errors:
    """What has been spent beyond the even pace, its sum over rounds, and its last change."""

    now: Array
    summed: Array
    change: Array


@component
class Controller(Pacing):
    kp: Array | None
    ki: Array | None
    kd: Array

    def init(self, problem: Problem) -> Errors:
        return Errors(*[jnp.zeros_like(problem.budgets)] * 3)

    def prices(self, problem: Problem, state: Errors) -> Array:
        rate, unit = unit_rate(problem), problem.spec.scales
        kp = (rate * problem.horizon) ** -0.5 if self.kp is None else self.kp
        ki = kp**2 * rate / 4 if self.ki is None else self.ki
        signal = kp * state.now + ki * state.summed + self.kd * state.change
        return jnp.maximum(signal, 0.0) * (unit[0] / unit[1:])

    def update(
        self,
        problem: Problem,
        state: Errors,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> Errors:
        change = (feedback.cost - problem.rate) / problem.spec.scales[1:]
        now = state.now + change
        # A price cannot fall below 0, so neither does the sum: that stops it from winding up.
        return Errors(now, jnp.maximum(state.summed + now, 0.0), change)
