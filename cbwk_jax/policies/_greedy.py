"""`greedy` and `uniform`, the two references that ignore the budget."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.description import factory
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._selection import Uniform
from cbwk_jax.policies._shared.composed import composed
from cbwk_jax.types import Oracle, Policy, Problem, component


@component
class Unpaced(Pacing):
    def init(self, problem: Problem) -> None:
        return None

    def prices(self, problem: Problem, state: None) -> Array:
        return jnp.zeros_like(problem.budgets)

    def update(self, problem: Problem, state: None, *round: Any, **named: Any) -> None:
        return None


@factory
def greedy(oracle: Oracle, *, cost_oracle: Oracle | None = None) -> Policy:
    """Play the highest upper bound on reward, whatever it costs."""
    return composed(oracle, Unpaced(), cost_oracle=cost_oracle)


@factory
def uniform(oracle: Oracle, *, cost_oracle: Oracle | None = None) -> Policy:
    """Play every arm, the null arm too, with equal probability. The oracle does not affect play."""
    return composed(oracle, Unpaced(), selection=Uniform(), cost_oracle=cost_oracle)
