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
        is_doubtful: True if the `weights` may be wrong in some rounds. The fluid value then raises.
        outer_contexts: Set it if `env` is only a part, such as one phase, of the environment that
            returns this demand. It holds the same contexts in the form that the outer environment's
            `context` draws, which is what a wrapper around that one needs.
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
        """X, the number of contexts."""
        return self.end - self.start if self.weights is None else self.weights.shape[-1]

    @property
    def drawn_contexts(self) -> State:
        """The contexts, in the form that the environment which returned this demand draws."""
        return self.contexts if self.outer_contexts is None else self.outer_contexts

    def means(self) -> Array:
        """Each context's mean reward and costs, `[X, 1 + K, n_arms]`."""
        return jax.vmap(self.env.means, (None, 0))(self.instance, self.contexts)

    def extreme_means(self) -> Array | None:
        """The `means` of only the `extreme_arms`. None without any, or if arms are restricted."""

        def of(context: State) -> Array | None:
            arms = self.env.extreme_arms(self.instance, context)
            if arms is None or self.env.spec.restricts_arms:
                return None
            return jax.vmap(lambda a: self.env.mean(self.instance, context, a), out_axes=1)(arms)

        return jax.vmap(of)(self.contexts)

    def available(self) -> Array:
        """Which arms may be played in each context, `[X, n_arms]`."""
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
    """Whether every round has the same distribution of contexts."""
    return len(pieces) == 1 and pieces[0].weights is not None and pieces[0].weights.ndim == 1


def as_drawn(env: Environment, instance: State, draws: Draws, start: int, end: int) -> Demand:
    """The demand that consists of exactly the contexts which one trial draws."""
    rounds = jnp.arange(start, end, dtype=jnp.int32)
    contexts = jax.vmap(lambda t: env.context(instance, draws.at(t)))(rounds)
    return Demand(start, end, env, instance, contexts, None)


class Environment(ABC):
    """A simulated world. It draws an instance for each trial, and a context for each round.

    A subclass has a `spec` field or property, and defines `context`, `features` and `mean`. The
    arguments `instance`, `context`, `mean` and `noise` are what the methods of those names
    returned. An `arm` is one integer below `n_arms`, since the engine itself handles the null arm.
    """

    if TYPE_CHECKING:

        @property
        def spec(self) -> Spec: ...

    @property
    def contexts_ahead(self) -> int:
        """How many rounds' contexts the kernel draws at once. It changes no result.

        More than 1 is faster if rounds are cheap and `context` reads a table larger than the cache.
        """
        return 1

    def instance(self, draws: Draws) -> State:
        """Draw a trial's own world: any pytree, or None if all trials share one.

        It stays fixed through the trial, unless you define `react`.

        Args:
            draws: The trial's random numbers, which are the same for every policy and budget.
        """
        return None

    @abstractmethod
    def context(self, instance: State, draws: Draws) -> State:
        """Draw this round's context, as any pytree.

        Args:
            draws: This round's random numbers. Use a stream name of your own for each draw.
        """

    @abstractmethod
    def features(self, instance: State, context: State) -> Array:
        """The features that the policy is shown, `[n_arms, d]`."""

    @abstractmethod
    def mean(self, instance: State, context: State, arm: Array) -> Array:
        """The arm's mean reward and costs, `[1 + K]`."""

    def noise(self, draws: Draws) -> State:
        """Draw whatever `observe` needs in this round, as any pytree.

        It is drawn before the arm is chosen, so all policies meet the same noise.
        """
        return None

    def observe(self, mean: Array, arm: Array, noise: State) -> Array:
        """The observed reward and costs `[1 + K]`. Their expectation must be the arm's `mean`."""
        return mean

    def reveal(self, instance: State, context: State, arm: Array, noise: State) -> Array:
        """What a policy is shown besides the outcome, `[n_revealed]`. Set that in the spec too."""
        raise ValueError(f"env {type(self).__name__} sets n_revealed, so it needs reveal()")

    def react(self, instance: State, context: State, arm: Array, draws: Draws) -> State:
        """The next round's instance, with the same shapes. Define it to give the world a state.

        It is called after every round, even once the policy has stopped. A run puts its own
        `Problem` in any field of this environment that holds one.

        Args:
            arm: The arm that was played. It is `n_arms` for the null arm, and in an unpaid round.
            draws: This round's random numbers.
        """
        return instance

    def recorded(self, instance: State) -> dict[str, Array]:
        """For a world that reacts: values to record by name, beside those of the policy."""
        return {}

    def row(self, context: State) -> Array:
        """The context's row of the table, or -1 where there is no table."""
        return jnp.int32(-1)

    def support(self, instance: State) -> tuple[State, Array]:
        """All contexts and their probabilities. Only the fluid value needs them.

        Returns:
            X contexts, stacked along a first axis, and probabilities `[X]` that sum to 1.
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
        """A few arms whose mixes, with any null arm, give the means of all other arms.

        The benchmarks then consider only these, which saves time where there are very many arms.
        With None, they consider every arm.
        """
        return None

    def available_arms(self, instance: State, context: State) -> Array:
        """Which arms may be played, `[n_arms]` booleans. Set `restricts_arms` in the spec too."""
        raise ValueError(
            f"env {type(self).__name__} sets restricts_arms, so it needs available_arms()"
        )

    def demand_by_round(self, instance: State, draws: Draws, start: int, end: int) -> list[Demand]:
        """The distribution of contexts from round `start` up to `end`, in consecutive pieces.

        Define it if that distribution changes by round. By default every round has the `support`,
        but if the means depend on the round and on no random number, each has its own context.

        Args:
            draws: The trial's random numbers.
            start: A plain integer, like `end`.
        """

        def means(t: Array, env: Environment, instance: State, draws: Draws) -> Array:
            return env.means(instance, env.context(instance, draws.at(t)))

        refuse_reacting(self)
        found = sources(means, self, instance, draws)
        if found == {ROUND}:
            return [as_drawn(self, instance, draws, start, end)]
        contexts, weights = self.support(instance)
        weights, is_doubtful = jnp.asarray(weights, float), found == {ROUND, RANDOM}
        return [Demand(start, end, self, instance, contexts, weights, is_doubtful)]

    def check_horizon(self, horizon: int) -> None:
        """Raise ValueError if this environment cannot be played for `horizon` rounds."""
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

    Subclass it, and override what should differ. If you override `mean`, then `means` and the
    benchmarks use your version. If you override `context`, define `support` too.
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
    react = forwarded("env", Environment.react)
    recorded = forwarded("env", Environment.recorded)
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
        if self._overrides("context", "support", "react"):
            return super().demand_by_round(instance, draws, start, end)
        pieces = self.env.demand_by_round(instance, draws, start, end)
        own, inner = ((x.spec.n_arms, x.spec.restricts_arms) for x in (self, self.env))
        if own == inner and not self._overrides(*_READ_FROM_A_DEMAND):
            return pieces  # a piece's env, such as a single phase, may be faster than this one
        return [replace(x, env=self, instance=instance, contexts=x.drawn_contexts) for x in pieces]


def reacts(env: Environment) -> bool:
    """Whether the environment, or one that it wraps, defines `react`."""
    if isinstance(env, EnvironmentWrapper) and type(env).react is EnvironmentWrapper.react:
        return reacts(env.env)
    return type(env).react is not Environment.react


def refuse_reacting(env: Environment) -> None:
    """Raise for a world with state, whose rounds cannot be known apart from a policy."""
    if reacts(env):
        raise ValueError(
            "the env reacts to the policy, so no benchmark or forecast holds for all policies. "
            'Sweep with regret="hindsight" for the optimum on the rounds that each run really '
            "met, or with regret=False"
        )
