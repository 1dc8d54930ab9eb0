"""The protocol of environments."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.component import State, component, forwarded
from cbwk_jax.core.dependence import RANDOM, ROUND, sources
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.specs import Spec

_READ_FROM_A_DEMAND = "features", "mean", "means", "extreme_arms", "available_arms", "row"


@dataclass(frozen=True)
class Demand:
    """The distribution of contexts in the rounds from `start` up to, but not including, `end`.

    Attributes:
        env: The environment that gives the contexts' means, in this `instance`.
        contexts: X contexts, stacked along a first axis.
        weights: Their probabilities. Give `[X]` if they hold in every round, `[end − start, X]` if
            they change by round, or None if round `start + i` always has context i.
        is_doubtful: True if the `weights` may not hold in each round. The fluid value then refuses.
        outer_contexts: If `env` is a part of the world that gives this piece, the same contexts as
            that world's own `context` would draw them. A wrapper around the world reads these.
    """

    start: int
    end: int
    env: Environment
    instance: State
    contexts: State
    weights: Array | None
    is_doubtful: bool = False
    outer_contexts: State = None

    @property
    def size(self) -> int:
        """X."""
        return self.end - self.start if self.weights is None else self.weights.shape[-1]

    @property
    def drawn_contexts(self) -> State:
        """As the world that gives this piece draws them."""
        return self.contexts if self.outer_contexts is None else self.outer_contexts

    def means(self) -> Array:
        """`[X, 1 + K, n_arms]`."""
        return jax.vmap(self.env.means, (None, 0))(self.instance, self.contexts)

    def extreme_means(self) -> Array | None:
        """The `means` of the env's `extreme_arms`, if it names any."""

        def of(context: State) -> Array | None:
            arms = self.env.extreme_arms(self.instance, context)
            if arms is None or self.env.spec.restricts_arms:
                return None
            return jax.vmap(lambda a: self.env.mean(self.instance, context, a), out_axes=1)(arms)

        return jax.vmap(of)(self.contexts)

    def available(self) -> Array:
        """`[X, n_arms]`."""
        if not self.env.spec.restricts_arms:
            return jnp.ones((self.size, self.env.spec.n_arms), bool)
        return jax.vmap(self.env.available_arms, (None, 0))(self.instance, self.contexts)

    def visits(self, start: Array | int, end: Array | int) -> Array:
        """How often each context is expected in the rounds from `start` up to `end`, `[X]`."""
        if self.weights is not None and self.weights.ndim == 1:
            n = jnp.minimum(end, self.end) - jnp.maximum(start, self.start)
            return jnp.maximum(n, 0) * self.weights
        rounds = jnp.arange(self.start, self.end)
        is_inside = ((start <= rounds) & (rounds < end)).astype(float)
        return is_inside if self.weights is None else is_inside @ self.weights


def is_steady(pieces: list[Demand]) -> bool:
    return len(pieces) == 1 and pieces[0].weights is not None and pieces[0].weights.ndim == 1


def as_drawn(env: Environment, instance: State, draws: Draws, start: int, end: int) -> Demand:
    """The contexts that one trial meets."""
    rounds = jnp.arange(start, end, dtype=jnp.int32)
    contexts = jax.vmap(lambda t: env.context(instance, draws.at(t)))(rounds)
    return Demand(start, end, env, instance, contexts, None)


class Environment(ABC):
    """A world: an instance per trial, then a context and an outcome per round.

    Subclasses have a `spec` field or property. Their methods never meet the null arm.
    """

    if TYPE_CHECKING:

        @property
        def spec(self) -> Spec: ...

    @property
    def contexts_ahead(self) -> int:
        """How many rounds' contexts the kernel draws at once. It changes no result.

        More than 1 pays if rounds are light, and `context` reads a table that outgrows the cache.
        """
        return 1

    def instance(self, draws: Draws) -> State:
        """Draw what stays fixed through a trial. None means that all trials share one world.

        Args:
            draws: The trial's own, which all policies and budgets share.

        Returns:
            Any pytree. The methods below get it as `instance`.
        """
        return None

    @abstractmethod
    def context(self, instance: State, draws: Draws) -> State:
        """Draw this round's context, as any pytree.

        Args:
            instance: From `instance`.
            draws: This round's. Use a stream name of your own for each draw.
        """

    @abstractmethod
    def features(self, instance: State, context: State) -> Array:
        """What the policy is shown, `[n_arms, d]`.

        Args:
            instance: From `instance`.
            context: From `context`.
        """

    @abstractmethod
    def mean(self, instance: State, context: State, arm: Array) -> Array:
        """The arm's mean reward and costs, `[1 + K]`.

        Args:
            instance: From `instance`.
            context: From `context`.
            arm: One integer, below `n_arms`.
        """

    def noise(self, draws: Draws) -> State:
        """Draw whatever `observe` needs in this round, as any pytree.

        Args:
            draws: This round's. The arm is not yet known, so all policies meet the same noise.
        """
        return None

    def observe(self, mean: Array, arm: Array, noise: State) -> Array:
        """The observed reward and costs, `[1 + K]`, whose expectation is `mean`.

        Args:
            mean: `[1 + K]`, from `mean`.
            arm: One integer, below `n_arms`.
            noise: From `noise`.
        """
        return mean

    def reveal(self, instance: State, context: State, arm: Array, noise: State) -> Array:
        """What a policy learns besides the outcome, `[n_revealed]`. Set that in the spec too.

        Args:
            instance: From `instance`.
            context: From `context`.
            arm: One integer, below `n_arms`.
            noise: From `noise`.
        """
        raise ValueError(f"env {type(self).__name__} sets n_revealed, so it needs reveal()")

    def row(self, context: State) -> Array:
        """The context's row of the table, or -1 where there is no table."""
        return jnp.int32(-1)

    def support(self, instance: State) -> tuple[State, Array]:
        """All contexts, stacked, and their probabilities. Only the fluid value needs them.

        Args:
            instance: From `instance`.

        Returns:
            A context whose leaves have a first axis of length X, and `[X]` that sums to 1.
        """
        raise ValueError(
            f"env {type(self).__name__} has no support(), which the fluid value needs; "
            "define it, or sweep with regret=False"
        )

    def means(self, instance: State, context: State) -> Array:
        """`mean` for every arm, `[1 + K, n_arms]`."""
        arms = jnp.arange(self.spec.n_arms, dtype=jnp.int32)
        return jax.vmap(lambda arm: self.mean(instance, context, arm), out_axes=1)(arms)

    def extreme_arms(self, instance: State, context: State) -> Array | None:
        """A few arms whose mixes, with any null arm, give every other arm's means; None is all.

        The benchmarks look only at these, which saves time where there are very many arms.

        Args:
            instance: From `instance`.
            context: From `context`.
        """
        return None

    def available_arms(self, instance: State, context: State) -> Array:
        """Which arms may be played, as `[n_arms]` booleans. Set `restricts_arms` in the spec too.

        Args:
            instance: From `instance`.
            context: From `context`.
        """
        raise ValueError(
            f"env {type(self).__name__} sets restricts_arms, so it needs available_arms()"
        )

    def demand_by_round(self, instance: State, draws: Draws, start: int, end: int) -> list[Demand]:
        """The distribution of contexts from round `start` up to `end`, in consecutive pieces.

        Define it if that distribution changes by round. By default every round has the `support`.
        Means that follow the round and no random number are taken as they come.

        Args:
            instance: From `instance`.
            draws: The trial's own.
            start: A plain integer, like `end`.
        """

        def means(t: Array, env: Environment, instance: State, draws: Draws) -> Array:
            return env.means(instance, env.context(instance, draws.at(t)))

        found = sources(means, self, instance, draws)
        if found == {ROUND}:
            return [as_drawn(self, instance, draws, start, end)]
        contexts, weights = self.support(instance)
        weights, is_doubtful = jnp.asarray(weights, float), found == {ROUND, RANDOM}
        return [Demand(start, end, self, instance, contexts, weights, is_doubtful)]

    def check_horizon(self, horizon: int) -> None:
        """Raise ValueError if it cannot be played for so many rounds."""
        own = type(self).available_arms
        if inspect.isfunction(own) and own is not Environment.available_arms:
            if not self.spec.restricts_arms:
                raise ValueError(
                    f"env {type(self).__name__} defines available_arms(), which only counts if its "
                    "spec has restricts_arms=True. Set that, or give the method another name"
                )
        elif self.spec.restricts_arms:
            Environment.available_arms(self, None, None)


@component
class EnvironmentWrapper(Environment):
    """An environment with its own `spec`, which passes every call on to `env`.

    What follows from a method that a subclass overrides follows that override: `means` and the
    benchmarks follow `mean`, and a new `context` needs its own `support`.
    """

    spec: Spec
    env: Environment

    contexts_ahead = property(attrgetter("env.contexts_ahead"))
    instance = forwarded("env", Environment.instance)
    context = forwarded("env", Environment.context)
    features = forwarded("env", Environment.features)
    available_arms = forwarded("env", Environment.available_arms)
    mean = forwarded("env", Environment.mean)
    noise = forwarded("env", Environment.noise)
    observe = forwarded("env", Environment.observe)
    reveal = forwarded("env", Environment.reveal)
    row = forwarded("env", Environment.row)

    def _overrides(self, *names: str) -> bool:
        return any(getattr(type(self), x) is not getattr(EnvironmentWrapper, x) for x in names)

    def check_horizon(self, horizon: int) -> None:
        if self._overrides("available_arms"):
            super().check_horizon(horizon)
        self.env.check_horizon(horizon)

    def means(self, instance: State, context: State) -> Array:
        if self._overrides("mean"):
            return super().means(instance, context)
        return self.env.means(instance, context)

    def extreme_arms(self, instance: State, context: State) -> Array | None:
        is_changed = self._overrides("mean", "means")
        return None if is_changed else self.env.extreme_arms(instance, context)

    def support(self, instance: State) -> tuple[State, Array]:
        if self._overrides("context"):
            return super().support(instance)
        return self.env.support(instance)

    def demand_by_round(self, instance: State, draws: Draws, start: int, end: int) -> list[Demand]:
        if self._overrides("context", "support"):
            return super().demand_by_round(instance, draws, start, end)
        pieces = self.env.demand_by_round(instance, draws, start, end)
        own, inner = ((x.spec.n_arms, x.spec.restricts_arms) for x in (self, self.env))
        if own == inner and not self._overrides(*_READ_FROM_A_DEMAND):
            return pieces  # their own envs may be faster, as one phase is than all
        return [replace(x, env=self, instance=instance, contexts=x.drawn_contexts) for x in pieces]
