"""The units of the published rules' defaults, which assume that every range has length 1."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.types import Problem


def units(problem: Problem, is_scaled: bool) -> tuple[Array, Array]:
    """The unit of the objective and of each cost `[K]`: their scales, or 1 in raw units."""
    spec = problem.spec
    if not is_scaled:
        return jnp.ones(()), jnp.ones(spec.n_resources)
    return spec.objective_scale, spec.scales[1:]


def step_unit(problem: Problem, is_scaled: bool) -> Array:
    """The unit of a step size, which turns a cost into a price."""
    reward, costs = units(problem, is_scaled)
    return reward / costs / costs


def price_step(problem: Problem, step: Array | None, is_scaled: bool) -> Array:
    """The step size that was given, or else 1/√T."""
    return problem.horizon**-0.5 * step_unit(problem, is_scaled) if step is None else step


def checked_step(step: float | None) -> Array | None:
    return checks.optional_number("step", step, at_least=0)
