"""Hedge: exponential weights over the K resources and one slack entry, which costs nothing."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.policies._pacing import Pacing, optimistic, plain
from cbwk_jax.policies._shared.scales import checked_step, units
from cbwk_jax.types import Decision, Estimate, Feedback, Observation, Problem, component, static


def simplex_weights(log_weights: Array) -> Array:
    """w: the resources' shares of a simplex of K + 1 entries. The slack's log-weight stays 0."""
    return jax.nn.softmax(jnp.pad(log_weights, (0, 1)))[:-1]


def hedge_step(log_weights: Array, cost: Array, rate: Array, step: Array | float) -> Array:
    """w ← w·exp(η (observed cost − b)), in logarithms."""
    return log_weights + step * (cost - rate)


@component
class Hedge(Pacing):
    """λ = Z·w, with Z = T/B unless given. LinCBwK sets `use_bounds`, and SquareCBwK uses means."""

    step: Array | None
    z: Array | None
    use_bounds: bool = static()
    is_scaled: bool = static(default=False)

    takes_constraints = False  # Z bounds the prices only where doing nothing is allowed

    def radius(self, problem: Problem) -> Array:
        reward, costs = units(problem, self.is_scaled)
        return reward / (problem.rate / costs).min() / costs if self.z is None else self.z

    def step_size(self, problem: Problem) -> Array:
        default = 2 * math.log(problem.spec.n_resources + 1) / math.sqrt(problem.horizon)
        return default / units(problem, self.is_scaled)[1] if self.step is None else self.step

    def init(self, problem: Problem) -> Array:
        return jnp.zeros_like(problem.budgets)

    def prices(self, problem: Problem, state: Array) -> Array:
        return self.radius(problem) * simplex_weights(state)

    def outlook(
        self, problem: Problem, state: Array, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        return optimistic(estimate) if self.use_bounds else plain(estimate)

    def update(
        self,
        problem: Problem,
        state: Array,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> Array:
        return hedge_step(state, feedback.cost, problem.rate, self.step_size(problem))


def checked_hedge(step: float | None, z: float | None, use_bounds: bool, units: str) -> Hedge:
    radius = checks.optional_number("z", z, at_least=0)
    return Hedge(checked_step(step), radius, use_bounds, checks.is_scaled(units))
