"""Worlds whose contexts or arms change by round, and what any world's contexts will be."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.dependence import RANDOM, ROUND, sources
from cbwk_jax.core.draws import Draws
from cbwk_jax.types import Environment, Spec, State, component


@dataclass(frozen=True)
class Demand:
    """The stacked `contexts` of `env` in the rounds from `start` up to `end`.

    `weights` are their probabilities: `[X]` in every round, `[end − start, X]` by round, or None
    if each round has one context. `is_doubtful` marks probabilities that may not hold in each.
    """

    start: int
    end: int
    env: Environment
    instance: State
    contexts: State
    weights: Array | None
    is_doubtful: bool = False

    @property
    def size(self) -> int:
        """X."""
        return self.end - self.start if self.weights is None else self.weights.shape[-1]

    def means(self) -> Array:
        """`[X, 1 + K, n_arms]`."""
        return jax.vmap(self.env.means, (None, 0))(self.instance, self.contexts)

    def available(self) -> Array:
        """`[X, n_arms]`."""
        masks = jax.vmap(available_arms, (None, None, 0))(self.env, self.instance, self.contexts)
        return jnp.ones((self.size, self.env.spec.n_arms), bool) if masks is None else masks

    def visits(self, start: Array | int, end: Array | int) -> Array:
        """How often each context is expected in the rounds from `start` up to `end`, `[X]`."""
        if self.weights is not None and self.weights.ndim == 1:
            n = jnp.minimum(end, self.end) - jnp.maximum(start, self.start)
            return jnp.maximum(n, 0) * self.weights
        rounds = jnp.arange(self.start, self.end)
        is_inside = ((start <= rounds) & (rounds < end)).astype(float)
        return is_inside if self.weights is None else is_inside @ self.weights


class Changing(Environment):
    """It is a class of its own, so that no name in a user's subclass can be mistaken for these."""

    @abstractmethod
    def check(self, horizon: int) -> None:
        """Raise ValueError if it cannot last so long."""

    @abstractmethod
    def available(self, instance: State, context: State) -> Array | None:
        """`[n_arms]`, if the spec `restricts_arms`."""

    @abstractmethod
    def demand(self, instance: State, draws: Draws, start: int, end: int) -> list[Demand]:
        """For these rounds, in order."""


def check_world(env: Environment, horizon: int) -> None:
    if isinstance(env, Changing):
        env.check(horizon)
    elif env.spec.restricts_arms:
        raise ValueError(
            f"env {type(env).__name__} has the spec of a table with unavailable arms, and cannot "
            "say which they are; use that table itself"
        )


def available_arms(env: Environment, instance: State, context: State) -> Array | None:
    return env.available(instance, context) if isinstance(env, Changing) else None


def as_drawn(env: Environment, instance: State, draws: Draws, start: int, end: int) -> Demand:
    """The contexts that one trial meets."""
    rounds = jnp.arange(start, end, dtype=jnp.int32)
    contexts = jax.vmap(lambda t: env.context(instance, draws.at(t)))(rounds)
    return Demand(start, end, env, instance, contexts, None)


def demand(env: Environment, instance: State, draws: Draws, start: int, end: int) -> list[Demand]:
    """A user's world has its `support` in every round, unless its means follow the round."""
    if isinstance(env, Changing):
        return env.demand(instance, draws, start, end)

    def means(t: Array, env: Environment, instance: State, draws: Draws) -> Array:
        return env.means(instance, env.context(instance, draws.at(t)))

    found = sources(means, env, instance, draws)
    if found == {ROUND}:
        return [as_drawn(env, instance, draws, start, end)]
    contexts, weights = env.support(instance)
    is_doubtful = found == {ROUND, RANDOM}
    return [Demand(start, end, env, instance, contexts, jnp.asarray(weights, float), is_doubtful)]


@component
class WithSpec(Changing):
    """It differs from `env` only in its spec."""

    spec: Spec
    env: Environment

    def check(self, horizon: int) -> None:
        check_world(self.env, horizon)

    def instance(self, draws: Draws) -> State:
        return self.env.instance(draws)

    def context(self, instance: State, draws: Draws) -> State:
        return self.env.context(instance, draws)

    def features(self, instance: State, context: State) -> Array:
        return self.env.features(instance, context)

    def available(self, instance: State, context: State) -> Array | None:
        return available_arms(self.env, instance, context)

    def mean(self, instance: State, context: State, arm: Array) -> Array:
        return self.env.mean(instance, context, arm)

    def means(self, instance: State, context: State) -> Array:
        return self.env.means(instance, context)

    def noise(self, draws: Draws) -> State:
        return self.env.noise(draws)

    def observe(self, mean: Array, arm: Array, noise: State) -> Array:
        return self.env.observe(mean, arm, noise)

    def row(self, context: State) -> Array:
        return self.env.row(context)

    def support(self, instance: State) -> tuple[State, Array]:
        return self.env.support(instance)

    def demand(self, instance: State, draws: Draws, start: int, end: int) -> list[Demand]:
        return demand(self.env, instance, draws, start, end)
