"""An oracle's first estimates. By default they are optimistic, so that every arm is tried."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.outliers import with_ranges
from cbwk_jax.core.protocols.specs import HEADROOM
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


def check_per_target(name: str, value: Array, task: Task) -> None:
    if value.shape not in ((), (task.n_targets,)):
        raise ValueError(
            f"{name} must be one number or one for each of the oracle's "
            f"{task.n_targets} target(s), got shape {list(value.shape)}"
        )


def of_targets(value: Array, rows: slice) -> Array:
    """These targets' part of a setting, which is one number or one for each target."""
    return value[rows] if value.ndim else value


def is_textbook(prior: Any) -> bool:
    return isinstance(prior, int | float) and prior == 0


def checked_prior(prior: Any) -> Array | None:
    return None if prior is None else checks.array("prior", prior, at_least=0, at_most=1)


def is_reward(task: Task) -> Array:
    return jnp.arange(task.n_targets) < int(task.has_reward)


def starting_point(task: Task, prior: Array | None) -> Array:
    """The point `prior` of the way up each range; by default the most reward and least costs."""
    low, high = task.usual_ranges.T
    # The usual range may end at the best mean, so extend it to avoid giving that mean away.
    room = HEADROOM * task.scales
    low = jnp.where(is_reward(task), low, jnp.maximum(low - room, task.ranges[:, 0]))
    high = jnp.where(is_reward(task), jnp.minimum(high + room, task.ranges[:, 1]), high)
    return jnp.where(is_reward(task), high, low) if prior is None else low + prior * (high - low)


def count_pull(counts: Array, sample: Sample) -> Array:
    """Each arm's number of observations, including this sample."""
    return counts + ((jnp.arange(len(counts)) == sample.arm) & (sample.weight > 0))


@component
class PriorWrapper(OracleWrapper):
    """An oracle with the `prior` that sets its `starting_point`."""

    prior: Array | None

    def for_targets(self, rows: slice, n_targets: int) -> Oracle:
        prior = None if self.prior is None else of_targets(self.prior, rows)
        return replace(self, oracle=self.oracle.for_targets(rows, n_targets), prior=prior)

    def check(self, task: Task) -> None:
        if self.prior is not None:
            check_per_target("prior", self.prior, task)
        self.oracle.check(task)


@component
class WithPrior(PriorWrapper):
    """Estimates an untried arm at the starting point. The state also counts each arm's plays.

    For the reward, the point then counts as one observation, so that one poor draw does not rule an
    arm out. An oracle with a posterior does not need that, and for a cost it would cause
    overspending.
    """

    def init(self, task: Task, draws: Draws) -> State:
        return self.oracle.init(task, draws), jnp.zeros(task.n_arms, jnp.int32)

    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        own, counts = self.oracle.predict(task, state[0], observation), state[1]
        lasts = is_reward(task)[:, None] & (own.deviation is None)
        weight = jnp.where(lasts, 1 / (counts + 1), counts == 0)

        def moved(values: Array) -> Array:
            return (1 - weight) * values + weight * starting_point(task, self.prior)[:, None]

        lower = jnp.minimum(own.lower, moved(own.lower))
        upper = jnp.maximum(own.upper, moved(own.upper))
        return replace(own, mean=moved(own.mean), lower=lower, upper=upper)

    def update(self, task: Task, state: State, sample: Sample) -> State:
        return self.oracle.update(task, state[0], sample), count_pull(state[1], sample)

    def forget_arms(self, task: Task, state: State, arms: Array) -> State:
        return self.oracle.forget_arms(task, state[0], arms), state[1]

    def refit(self, task: Task, state: State, rounds: Array) -> State:
        return self.oracle.refit(task, state[0], rounds), state[1]


@component
class AroundPrior(PriorWrapper):
    """Fits each target less a point of its range, so that predictions shrink towards that point."""

    def _shifted(self, task: Task) -> Task:
        origin = starting_point(task, self.prior)[:, None]
        return with_ranges(task, task.ranges - origin, task.usual_ranges - origin)

    def init(self, task: Task, draws: Draws) -> State:
        return self.oracle.init(self._shifted(task), draws)

    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        estimate = self.oracle.predict(self._shifted(task), state, observation)
        return jax.tree.map(lambda x: x + starting_point(task, self.prior)[:, None], estimate)

    def update(self, task: Task, state: State, sample: Sample) -> State:
        sample = replace(sample, values=sample.values - starting_point(task, self.prior))
        return self.oracle.update(self._shifted(task), state, sample)


def with_prior(oracle: Oracle, prior: Any) -> Oracle:
    return oracle if is_textbook(prior) else WithPrior(oracle, checked_prior(prior))


def without_default_prior(oracle: Any) -> Any:
    return oracle.oracle if isinstance(oracle, WithPrior) and oracle.prior is None else oracle
