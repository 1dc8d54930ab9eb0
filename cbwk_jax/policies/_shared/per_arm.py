"""Wrappers that give each arm its own copy of an oracle, where all arms share their features."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import cast_like, n_bytes, take
from cbwk_jax.core.draws import Draws
from cbwk_jax.types import (
    Estimate,
    Observation,
    Oracle,
    OracleWrapper,
    Sample,
    State,
    Task,
    component,
)

_CACHED_BYTES = 2**19


@component
class Copied(OracleWrapper):
    """Each copy predicts for all arms, but only its prediction for its own arm is used."""

    def own(self, task: Task) -> Task:
        return replace(task, shared_context=False)

    def predict_arm(
        self, task: Task, state: State, observation: Observation, arm: Array
    ) -> Estimate:
        estimate = self.oracle.predict(task, state, observation)
        culprit = f"the estimates of {type(self.oracle).__name__}.predict"
        checks.shapes(culprit, estimate, (task.n_targets, task.n_arms))
        return jax.tree.map(lambda x: jnp.asarray(x)[:, arm], estimate)

    def update_arm(self, task: Task, state: State, sample: Sample) -> State:
        return self.oracle.update(self.own(task), state, sample)

    def check(self, task: Task) -> None:
        self.oracle.check(self.own(task))

    def init(self, task: Task, draws: Draws) -> State:
        state = self.oracle.init(self.own(task), draws)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (task.n_arms, *jnp.shape(x))), state)

    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        return jax.vmap(
            lambda state, arm: self.predict_arm(self.own(task), state, observation, arm), out_axes=1
        )(state, jnp.arange(task.n_arms))

    def updates_all(self, task: Task, state: State) -> bool:
        return self.forgets

    def update(self, task: Task, state: State, sample: Sample) -> State:
        if self.updates_all(task, state):
            weights = sample.weight * (jnp.arange(task.n_arms) == sample.arm)
            return jax.vmap(
                lambda state, weight: self.update_arm(task, state, replace(sample, weight=weight))
            )(state, weights)
        new = self.update_arm(task, jax.tree.map(lambda x: take(x, sample.arm), state), sample)
        write = partial(lax.dynamic_update_index_in_dim, index=sample.arm, axis=0)
        return jax.tree.map(write, state, cast_like(new, state))

    def forget_arms(self, task: Task, state: State, arms: Array) -> State:
        own = self.own(task)
        return jax.vmap(
            lambda state, arm: self.oracle.forget_arms(own, state, jnp.full(own.n_arms, arm))
        )(state, arms)

    def refit(self, task: Task, state: State, rounds: Array) -> State:
        return lax.map(lambda state: self.oracle.refit(self.own(task), state, rounds), state)


@component
class Split(Copied):
    """Each copy sees a task with one arm, so time grows linearly in the number of arms."""

    def own(self, task: Task) -> Task:
        return replace(task, n_arms=1, shared_context=False)

    def predict_arm(
        self, task: Task, state: State, observation: Observation, arm: Array
    ) -> Estimate:
        means = None if observation.means is None else observation.means[:, arm, None]
        seen = replace(observation, features=observation.features[:1], means=means)
        return super().predict_arm(task, state, seen, 0)  # type: ignore[arg-type]

    def update_arm(self, task: Task, state: State, sample: Sample) -> State:
        return super().update_arm(task, state, replace(sample, arm=jnp.int32(0)))

    def updates_all(self, task: Task, state: State) -> bool:
        """Updating all copies costs less than extracting one if they are small or keep history."""
        is_small = n_bytes(state) <= _CACHED_BYTES
        return self.forgets or is_small or bool(self.refit_rounds(task.horizon))


def per_arm(oracle: Oracle, task: Task) -> Oracle:
    """The oracle, wrapped as its `with_shared_context` asks if the task has a shared context."""
    if not task.shared_context:
        return oracle
    ways = {"copied": Copied(oracle), "split": Split(oracle), "whole": oracle}
    return ways[checks.choice("with_shared_context", oracle.with_shared_context, list(ways))]
