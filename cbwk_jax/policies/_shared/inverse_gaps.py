"""Inverse gap weighting, by which SquareCBwK and LagrangeCBwLC turn scores into probabilities."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import first_largest
from cbwk_jax.core.component import derived
from cbwk_jax.core.draws import Draws
from cbwk_jax.policies._selection import ArmAndProbability, Selection, sample
from cbwk_jax.policies._shared.scales import units
from cbwk_jax.types import Estimate, Observation, Problem, Spec, component, static


def scaled_gaps(scores: Array, gamma: Array | float, available: Array | None) -> Array:
    """γ·gap, which is ∞ for an arm that is not available even if γ is 0."""
    gaps = gamma * (scores.max() - scores)
    return gaps if available is None else jnp.where(available, gaps, jnp.inf)


def inverse_gap_weights(
    scores: Array, gamma: Array | float, available: Array | None = None
) -> Array:
    """1/(A + γ·gap) for each arm but the best, which gets the rest (SquareCBwK)."""
    is_best = jnp.arange(len(scores)) == first_largest(scores)
    n = len(scores) if available is None else available.sum()
    others = jnp.where(is_best, 0.0, 1 / (n + scaled_gaps(scores, gamma, available)))
    return jnp.where(is_best, 1 - others.sum(), others)


def regression_error(spec: Spec, rounds: int) -> float:
    """U = d ln T, the order of a linear model's summed squared errors."""
    return max(spec.n_features, 1) * max(math.log(rounds), 1)


def default_gamma(problem: Problem) -> float:
    """γ = 2√(AT/U), as in the SquareCBwK authors' code."""
    spec, horizon = problem.spec, problem.horizon
    return 2 * math.sqrt(spec.n_actions * horizon / regression_error(spec, horizon))


def square_cbwk_gamma(spec: Spec, horizon: int, z: Array) -> Array:
    """γ = √(AT/(U + z²KU + 4 ln 2T)) (Han et al., Theorem A.1; Theorem 3.1 has z = T/B + 1)."""
    errors = regression_error(spec, horizon) * (1 + z**2 * spec.n_resources)
    return jnp.sqrt(spec.n_actions * horizon / (errors + 4 * math.log(2 * horizon)))


@component
class InverseGap(Selection):
    gamma: Array | None
    is_scaled: bool = static(default=False)
    as_published: bool = derived(False, is_static=True)

    def weights(self, scores: Array, gamma: Array | float, available: Array | None) -> Array:
        return inverse_gap_weights(scores, gamma, available)

    def published_gamma(self, problem: Problem, share: Array) -> Array:
        return square_cbwk_gamma(problem.spec, problem.horizon, 1 / share + 1)

    def _gamma(self, problem: Problem) -> Array:
        if self.gamma is not None:
            return self.gamma
        reward_unit, cost_units = units(problem, self.is_scaled)
        if not self.as_published:
            return default_gamma(problem) / reward_unit
        return self.published_gamma(problem, (problem.rate / cost_units).min()) / reward_unit

    def choose(
        self,
        problem: Problem,
        observation: Observation,
        scores: Array,
        estimate: Estimate,
        draws: Draws,
    ) -> ArmAndProbability:
        gamma, available = self._gamma(problem), observation.available
        return sample(self.weights(scores, gamma, available), draws, available)


def checked_gamma(gamma: Any) -> Any:
    return checks.optional_number("gamma", gamma, at_least=0)
