"""Each arm's running mean, whatever the context."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax import _checks
from cbwk_jax._stepwise import Separable
from cbwk_jax.draws import Draws
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, Task, component


def count_pull(counts: Array, sample: Sample) -> Array:
    """Each arm's number of observations, with this one."""
    return counts + ((jnp.arange(len(counts)) == sample.arm) & (sample.weight > 0))


def shrinking_width(width: Array, counts: Array) -> Array:
    """width/√n, taking n to be at least 1."""
    return width / jnp.sqrt(jnp.maximum(counts, 1))


@component
class ArmMean(Separable):
    with_shared_context = "whole"

    width: Array

    def init(self, task: Task, draws: Draws) -> tuple[Array, Array]:
        return jnp.zeros(task.n_arms, jnp.int32), jnp.zeros((task.n_targets, task.n_arms))

    def predict(self, task: Task, state: tuple[Array, Array], observation: Observation) -> Estimate:
        counts, means = state
        width = jnp.where(counts > 0, shrinking_width(self.width, counts), jnp.inf)
        return Estimate.around(means, width, task.ranges)

    def update(self, task: Task, state: tuple[Array, Array], sample: Sample) -> tuple[Array, Array]:
        before, means = state
        counts = count_pull(before, sample)
        step = (counts - before) / jnp.maximum(counts, 1)
        return counts, means + step * (sample.values[:, None] - means)


def arm_mean(*, width: float = 0.1) -> Oracle:
    """Each arm's mean of n observations ± width/√n, clipped to the range.

    An arm not yet played gets the whole range, and a mean of 0.

    Args:
        width: In the target's own units. One near the noise works well.
    """
    return ArmMean(_checks.number("width", width, at_least=0))
