"""Selection rules: from the arms' scores to one arm."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import any_of, first_largest, take
from cbwk_jax.core.component import derived
from cbwk_jax.core.draws import Draws
from cbwk_jax.policies._scales import units
from cbwk_jax.types import Estimate, Observation, Problem, Spec, component, static

Choice = tuple[Array, Array]


class Selection(ABC):
    """Turns scores into an arm."""

    @abstractmethod
    def choose(
        self,
        problem: Problem,
        observation: Observation,
        scores: Array,
        estimate: Estimate,
        draws: Draws,
    ) -> tuple[Array, Array]:
        """The arm, and the probability with which it was chosen. Arm -1 flags the trial.

        Args:
            problem: Its `spec.n_actions` counts the null arm, which is the last.
            observation: This round's.
            scores: `[n_actions]`, reward less the priced costs; −∞ for an arm that is not in
                `observation.available`.
            estimate: The oracle's, with arrays of `[1 + K, n_actions]`.
            draws: This round's.

        Returns:
            One integer and one number.
        """


def among(available: Array | None, scores: Array) -> Array:
    """The scores, with −∞ for arms that are not available."""
    return scores if available is None else jnp.where(available, scores, -jnp.inf)


def ties_to_null_arm(spec: Spec, scores: Array, costs: Array) -> Array:
    """The scores, in which an arm that would spend for no gain falls just behind the null arm."""
    if not spec.null_arm:
        return scores
    return jnp.where((scores == 0) & any_of(costs > 0), -1e-30, scores)


def sample(probabilities: Array, draws: Draws, allowed: Array | None = None) -> Choice:
    """Draw an arm, or -1 if a probability is NaN. Even with rounding, it is `allowed`."""
    running = probabilities.cumsum()
    arm = (running[:-1] < draws.uniform("action") * running[-1]).sum(dtype=jnp.int32)
    if allowed is not None:
        arm = jnp.where(take(allowed, arm), arm, first_largest(probabilities))
    return jnp.where(jnp.isnan(running[-1]), -1, arm), take(probabilities, arm)


def any_allowed(allowed: Array, draws: Draws, stream: str) -> Choice:
    """Uniformly. If all arms are allowed, it is the one that `draws.integers` gives."""
    n = jnp.maximum(allowed.sum(), 1)
    return (allowed.cumsum()[:-1] <= draws.integers(stream, n)).sum(dtype=jnp.int32), 1 / n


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


def log_barrier_weights(
    scores: Array, gamma: Array | float, available: Array | None = None
) -> Array:
    """1/(ν + γ·gap), with ν in [1, A] such that they sum to 1 (LagrangeCBwLC)."""
    gaps, nu = scaled_gaps(scores, gamma, available), jnp.ones(())
    for _ in range(6):  # Newton's method on 1/Σp, which is concave and nearly linear in ν
        weights = 1 / (nu + gaps)
        nu += (weights.sum() - 1) * weights.sum() / (weights * weights).sum()
    weights = 1 / (nu + gaps)
    return weights / weights.sum()


def affordable(
    scores: Array, costs: Array, remaining: Array, available: Array | None = None
) -> Array:
    """The scores, with −∞ for arms that cost more than remains, unless all available ones do."""
    too_expensive = any_of(costs > remaining[:, None])
    if available is not None:
        scores, too_expensive = among(available, scores), too_expensive | ~available
    return scores + jnp.where(too_expensive & ~too_expensive.all(), -jnp.inf, 0.0)


def spendable(problem: Problem, observation: Observation) -> Array:
    """What remains. Estimates that are held may take it below 0, yet a free arm is still free."""
    return jnp.maximum(observation.remaining, 0.0) if problem.spec.delays else observation.remaining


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


def lagrange_cbwlc_gamma(spec: Spec, horizon: int, share: Array) -> Array:
    """γ = (B/T) √(AT/((K + 2)U)) (Slivkins et al., Theorem 14, where time is a resource too)."""
    errors = (spec.n_prices + 2) * regression_error(spec, horizon)
    return share * math.sqrt(spec.n_actions * horizon / errors)


@component
class Argmax(Selection):
    def choose(
        self,
        problem: Problem,
        observation: Observation,
        scores: Array,
        estimate: Estimate,
        draws: Draws,
    ) -> Choice:
        return first_largest(scores), jnp.ones(())


@component
class Uniform(Selection):
    def choose(
        self,
        problem: Problem,
        observation: Observation,
        scores: Array,
        estimate: Estimate,
        draws: Draws,
    ) -> Choice:
        if (available := observation.available) is None:
            return draws.integers("action", len(scores)), jnp.full((), 1 / len(scores))
        return any_allowed(available, draws, "action")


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
    ) -> Choice:
        gamma, available = self._gamma(problem), observation.available
        return sample(self.weights(scores, gamma, available), draws, available)


@component
class LogBarrier(InverseGap):
    def weights(self, scores: Array, gamma: Array | float, available: Array | None) -> Array:
        return log_barrier_weights(scores, gamma, available)

    def published_gamma(self, problem: Problem, share: Array) -> Array:
        return lagrange_cbwlc_gamma(problem.spec, problem.horizon, jnp.minimum(share, 1.0))


@component
class BestAffordable(Selection):
    def choose(
        self,
        problem: Problem,
        observation: Observation,
        scores: Array,
        estimate: Estimate,
        draws: Draws,
    ) -> Choice:
        left, available = spendable(problem, observation), observation.available
        return first_largest(affordable(scores, estimate.mean[1:], left, available)), jnp.ones(())
