"""Each arm's running mean, whatever the context."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.oracles._prior import count_pull, with_prior
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, Task, component

WIDTH = 0.1


def shrinking_width(width: Array, counts: Array) -> Array:
    """width/√n, taking n to be at least 1."""
    return width / jnp.sqrt(jnp.maximum(counts, 1))


@component
class ArmMean(Oracle):
    with_shared_context = "whole"
    learns_apart = True

    width: Array | None

    def init(self, task: Task, draws: Draws) -> tuple[Array, Array]:
        return jnp.zeros(task.n_arms, jnp.int32), jnp.zeros((task.n_targets, task.n_arms))

    def predict(self, task: Task, state: tuple[Array, Array], observation: Observation) -> Estimate:
        counts, means = state
        width = WIDTH * task.scales[:, None] if self.width is None else self.width
        width = jnp.where(counts > 0, shrinking_width(width, counts), jnp.inf)
        return Estimate.around(means, width, task.ranges)

    def update(self, task: Task, state: tuple[Array, Array], sample: Sample) -> tuple[Array, Array]:
        before, means = state
        counts = count_pull(before, sample)
        step = (counts - before) / jnp.maximum(counts, 1)
        return counts, means + step * (sample.values[:, None] - means)


@factory
def arm_mean(*, width: float | None = None, prior: Any = None, units: str = "ranges") -> Oracle:
    """Each arm's mean of n observations ± width/√n, clipped to the range.

    An arm not yet played gets the whole range.

    Args:
        width: In the target's own units; one near the noise works well. By default 0.1 in `units`.
        prior: Where an untried arm's mean lies in each range, from 0 (low) to 1 (high): one number,
            or one per target. By default it has the most reward and the least costs. For the
            reward, this point counts as one observation. The number 0 gives the textbook form, with
            no prior.
        units: `"ranges"` takes the default width as a share of each target's scale, and `"raw"`
            in the target's own units.
    """
    width = WIDTH if not checks.is_scaled(units) and width is None else width
    return with_prior(ArmMean(checks.optional_number("width", width, at_least=0)), prior)
