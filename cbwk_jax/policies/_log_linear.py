"""A pacing rule with three weights for each resource, which `tune` can train on a simulator."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._selection import BestAffordable
from cbwk_jax.policies._shared.composed import composed
from cbwk_jax.policies._shared.queues import check_per_resource
from cbwk_jax.types import (
    Budget,
    Decision,
    Feedback,
    Observation,
    Oracle,
    Policy,
    Problem,
    component,
)

_MOST_EXPONENT = 30.0  # so that no weights make a price overflow


def surplus(budget_left: Array, time_left: Array) -> Array:
    """z = 2 (u − τ)/√(τ + 0.05), for the shares u of the budget and τ of the time that are left."""
    return 2 * (budget_left - time_left) / jnp.sqrt(time_left + 0.05)


@component
class LogLinear(Pacing):
    """The state is λ `[K]`."""

    level: Array
    slope: Array
    trend: Array

    takes_constraints = False

    def check(self, problem: Problem) -> None:
        for name in ("level", "slope", "trend"):
            check_per_resource(name, getattr(self, name), problem)

    def _prices(self, problem: Problem, remaining: Array, rounds_left: Array | int) -> Array:
        time_left, scales = jnp.maximum(rounds_left, 0) / problem.horizon, problem.spec.scales
        z = surplus(remaining / problem.budgets, time_left)
        exponent = self.level - self.slope * z + self.trend * (2 * time_left - 1)
        return 0.1 * scales[0] / scales[1:] * jnp.exp(jnp.minimum(exponent, _MOST_EXPONENT))

    def init(self, problem: Problem) -> Array:
        return self._prices(problem, problem.limits, problem.horizon)

    def prices(self, problem: Problem, state: Array) -> Array:
        return state

    def update(
        self,
        problem: Problem,
        state: Array,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> Array:
        remaining = observation.remaining - feedback.cost
        return self._prices(problem, remaining, problem.rounds_left(observation.round) - 1)

    def replan(self, problem: Problem, state: Array, budget: Budget) -> Array:
        return self._prices(problem, budget.remaining, problem.rounds_left(budget.round))


@factory
def log_linear(
    oracle: Oracle,
    level: Any = 0.0,
    slope: Any = 1.0,
    trend: Any = 0.0,
    *,
    cost_oracle: Oracle | None = None,
) -> Policy:
    """Play the best affordable r̂ − λ·č, with λ = 0.1 exp(level − slope · z + trend · (2τ − 1)).

    τ is the share of the time that is left, u is the share of a budget, and
    z = 2 (u − τ)/√(τ + 0.05). Rewards and costs are divided by their scales. The rule does not
    adapt its weights, so train them with `tune` and a `space`.

    Args:
        level: One number, or one for each resource, like the next two.
        slope: How fast the price falls with the budget that is to spare.
        trend: How much higher the price is early in the run than late.
    """
    weights = {"level": level, "slope": slope, "trend": trend}
    pacing = LogLinear(*(checks.array(name, value) for name, value in weights.items()))
    return composed(oracle, pacing, selection=BestAffordable(), cost_oracle=cost_oracle)
