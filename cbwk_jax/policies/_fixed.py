"""The baselines that learn nothing: one arm, or one mix of arms."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax import _checks
from cbwk_jax._arrays import first_largest, take
from cbwk_jax.benchmarks import allocations
from cbwk_jax.draws import Draws
from cbwk_jax.policies._selection import sample
from cbwk_jax.types import (
    Decision,
    Environment,
    Observation,
    Policy,
    Problem,
    State,
    component,
    static,
)


class Unchanging(Policy):
    def update(self, problem: Problem, state: State, *round: Any, **named: Any) -> State:
        return state


@component
class Fixed(Unchanging):
    index: Array | None
    name: str | None = static()

    def _arm(self, problem: Problem) -> Any:
        spec = problem.spec
        if self.name is None:
            return self.index
        names = [*(spec.arm_names or map(str, range(spec.n_arms))), *["(null)"] * spec.null_arm]
        return names.index(_checks.choice("arm", self.name, names))

    def check(self, problem: Problem) -> None:
        if not _checks.traced(arm := self._arm(problem)):
            _checks.count("arm", arm, at_least=0, at_most=problem.spec.n_actions - 1)

    def init(self, problem: Problem, draws: Draws) -> None:
        return None

    def decide(
        self, problem: Problem, state: None, observation: Observation, draws: Draws
    ) -> Decision:
        arm = jnp.asarray(self._arm(problem), jnp.int32)
        return Decision(arm, jnp.zeros(()), jnp.zeros_like(problem.budgets), jnp.ones(()))


def arm_means(env: Environment, draws: Draws) -> Array:
    """Each action's reward and costs in this trial, averaged over contexts: `[A, 1 + K]`."""
    instance = env.instance(draws)
    contexts, weights = env.support(instance)
    means = jax.vmap(env.means, (None, 0))(instance, contexts)
    return jnp.pad(jnp.tensordot(weights, means, 1).T, ((0, int(env.spec.null_arm)), (0, 0)))


def lone_arm_values(means: Array, rate: Array) -> Array:
    """r · min(1, b/c): what each arm earns a round if it is played until a budget is gone."""
    return means[:, 0] / jnp.maximum((means[:, 1:] / rate).max(axis=1), 1.0)


@component
class BestMix(Unchanging):
    env: Environment
    one_arm: bool = static()

    def check(self, problem: Problem) -> None:
        own, run = ((s.n_arms, s.null_arm, s.n_resources) for s in (self.env.spec, problem.spec))
        if own != run:
            raise ValueError(
                f"best_mix's env has (arms, null arm, resources) = {own}, and the run's has {run}"
            )

    def init(self, problem: Problem, draws: Draws) -> tuple[Array, Array]:
        means = arm_means(self.env, draws)
        best = jnp.arange(len(means)) == first_largest(lone_arm_values(means, problem.rate))
        if self.one_arm:
            return best.astype(float), means
        shares = allocations.best_mix(means, problem.rate)
        if problem.spec.null_arm:
            shares = shares.at[-1].add(jnp.maximum(1 - shares.sum(), 0.0))
        # With no null arm, the rounds that go unplayed are the last ones.
        return jnp.where(shares.sum() > 0, shares / shares.sum(), best), means

    def decide(
        self, problem: Problem, state: tuple[Array, Array], observation: Observation, draws: Draws
    ) -> Decision:
        arm, probability = sample(state[0], draws)
        mean = take(state[1], jnp.maximum(arm, 0))
        return Decision(arm, mean[0], mean[1:], probability)


def fixed(arm: int | str) -> Policy:
    """Always play one arm, given by its index or its name. Its estimates are 0."""
    if isinstance(arm, str):
        return Fixed(None, arm)
    index: Any = arm if _checks.traced(arm) else np.int32(_checks.count("arm", arm, at_least=0))
    return Fixed(index, None)


def best_mix(env: Environment, *, one_arm: bool = False) -> Policy:
    """Draw arms with the best fixed probabilities, knowing the means but ignoring the context.

    It is solved for each trial's instance and budget. A policy that does not beat it gains nothing
    from the context. It never looks at what is left, so it may run out a little early.

    Args:
        env: The environment of the run. It needs a `support`.
        one_arm: Keep to the single arm that earns most before a budget or the horizon ends.
    """
    return BestMix(_checks.kind("env", env, Environment, "envs.linear()"), bool(one_arm))
