"""Selection rules: from the arms' scores to one arm."""

from __future__ import annotations

from abc import ABC, abstractmethod

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import any_of, first_largest, take
from cbwk_jax.core.draws import Draws
from cbwk_jax.types import Estimate, Observation, Problem, Spec, component

ArmAndProbability = tuple[Array, Array]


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
        """


def among(available: Array | None, scores: Array) -> Array:
    """The scores, with −∞ for arms that are not available."""
    return scores if available is None else jnp.where(available, scores, -jnp.inf)


def ties_to_null_arm(spec: Spec, scores: Array, costs: Array) -> Array:
    """Lower a score of 0 slightly if the arm would spend, so that the null arm wins the tie."""
    if not spec.null_arm:
        return scores
    return jnp.where((scores == 0) & any_of(costs > 0), -1e-30, scores)


def sample(probabilities: Array, draws: Draws, allowed: Array | None = None) -> ArmAndProbability:
    """Draw an arm, or -1 if a probability is NaN. Rounding cannot pick one that isn't `allowed`."""
    running = probabilities.cumsum()
    arm = (running[:-1] < draws.uniform("action") * running[-1]).sum(dtype=jnp.int32)
    if allowed is not None:
        arm = jnp.where(take(allowed, arm), arm, first_largest(probabilities))
    return jnp.where(jnp.isnan(running[-1]), -1, arm), take(probabilities, arm)


def any_allowed(allowed: Array, draws: Draws, stream: str) -> ArmAndProbability:
    """Draw an allowed arm uniformly. If all are allowed, this equals `draws.integers`."""
    n = jnp.maximum(allowed.sum(), 1)
    return (allowed.cumsum()[:-1] <= draws.integers(stream, n)).sum(dtype=jnp.int32), 1 / n


def affordable(
    scores: Array, costs: Array, remaining: Array, available: Array | None = None
) -> Array:
    """The scores, with −∞ for arms that cost more than remains, unless all available ones do."""
    too_expensive = any_of(costs > remaining[:, None])
    if available is not None:
        scores, too_expensive = among(available, scores), too_expensive | ~available
    return scores + jnp.where(too_expensive & ~too_expensive.all(), -jnp.inf, 0.0)


def spendable(problem: Problem, observation: Observation) -> Array:
    """The remaining budgets. Holds for late costs can make them negative, so those count as 0."""
    return jnp.maximum(observation.remaining, 0.0) if problem.spec.delays else observation.remaining


@component
class Argmax(Selection):
    def choose(
        self,
        problem: Problem,
        observation: Observation,
        scores: Array,
        estimate: Estimate,
        draws: Draws,
    ) -> ArmAndProbability:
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
    ) -> ArmAndProbability:
        if (available := observation.available) is None:
            return draws.integers("action", len(scores)), jnp.full((), 1 / len(scores))
        return any_allowed(available, draws, "action")


@component
class BestAffordable(Selection):
    def choose(
        self,
        problem: Problem,
        observation: Observation,
        scores: Array,
        estimate: Estimate,
        draws: Draws,
    ) -> ArmAndProbability:
        left, available = spendable(problem, observation), observation.available
        return first_largest(affordable(scores, estimate.mean[1:], left, available)), jnp.ones(())
