"""No pacing: every resource is free."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.types import Problem, component


@component
class Unpaced(Pacing):
    def init(self, problem: Problem) -> None:
        return None

    def prices(self, problem: Problem, state: None) -> Array:
        return jnp.zeros_like(problem.budgets)

    def update(self, problem: Problem, state: None, *round: Any, **named: Any) -> None:
        return None
