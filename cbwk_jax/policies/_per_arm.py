"""A model for each arm, from any oracle, where all arms are shown the same features."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax import _checks
from cbwk_jax._arrays import select
from cbwk_jax.draws import Draws
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, State, Task, component


@component
class Copied(Oracle):
    """A copy for each arm. Each sees the whole task, and is believed about its own arm alone."""

    oracle: Oracle

    @property
    def sees_means(self) -> bool:  # type: ignore[override]
        return self.oracle.sees_means

    def own(self, task: Task) -> Task:
        return replace(task, shared_context=None)

    def predict_arm(
        self, task: Task, state: State, observation: Observation, arm: Array
    ) -> Estimate:
        estimate = self.oracle.predict(task, state, observation)
        culprit = f"the estimates of {type(self.oracle).__name__}.predict"
        _checks.shapes(culprit, estimate, (task.n_targets, task.n_arms))
        return jax.tree.map(lambda x: jnp.asarray(x)[:, arm], estimate)

    def update_arm(self, task: Task, state: State, sample: Sample, arm: Array) -> State:
        return select(arm == sample.arm, self.oracle.update(task, state, sample), state)

    def check(self, task: Task) -> None:
        self.oracle.check(self.own(task))

    def init(self, task: Task, draws: Draws) -> State:
        state = self.oracle.init(self.own(task), draws)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (task.n_arms, *jnp.shape(x))), state)

    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        return jax.vmap(
            lambda state, arm: self.predict_arm(self.own(task), state, observation, arm), out_axes=1
        )(state, jnp.arange(task.n_arms))

    def update(self, task: Task, state: State, sample: Sample) -> State:
        return jax.vmap(lambda state, arm: self.update_arm(self.own(task), state, sample, arm))(
            state, jnp.arange(task.n_arms)
        )

    def refit_rounds(self, horizon: int) -> tuple[int, ...]:
        return self.oracle.refit_rounds(horizon)

    def refit(self, task: Task, state: State, rounds: Array) -> State:
        return lax.map(lambda state: self.oracle.refit(self.own(task), state, rounds), state)


@component
class Split(Copied):
    """Each copy is told of one arm, so time grows linearly in arms."""

    def own(self, task: Task) -> Task:
        return replace(task, n_arms=1, shared_context=None)

    def predict_arm(
        self, task: Task, state: State, observation: Observation, arm: Array
    ) -> Estimate:
        means = None if observation.means is None else observation.means[:, arm, None]
        seen = replace(observation, features=observation.features[:1], means=means)
        return super().predict_arm(task, state, seen, 0)  # type: ignore[arg-type]

    def update_arm(self, task: Task, state: State, sample: Sample, arm: Array) -> State:
        weight = sample.weight * (arm == sample.arm)
        return self.oracle.update(task, state, replace(sample, arm=jnp.int32(0), weight=weight))


def per_arm(oracle: Oracle, task: Task) -> Oracle:
    """The oracle as it must be run for this task."""
    if not task.shared_context:
        return oracle
    ways = {"copied": Copied(oracle), "split": Split(oracle), "whole": oracle}
    return ways[_checks.choice("with_shared_context", oracle.with_shared_context, list(ways))]
