"""What `bayes` learns of each arm's noise and scale, as `[M, A]`. Ranges have length 1."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.types import Sample, Task, component

FIRST_NOISE = 0.2  # before any data, as a share of an arm's scale
BORROWED = 16.0  # the observations that the other arms' noise is worth to an arm
HEADROOM = 6.0  # an arm's scale, over its largest outcome
LEAST_NOISE = 1e-4  # as a share of the scale; float32 could not follow less


@component
class Squares:
    """A weighted sum of squared errors, in which the nth counts n times as much as the first."""

    total: Array
    weight: Array

    def plus(self, square: Array, weight: Array, step: Array) -> Squares:
        """`step` is 1/n."""
        kept = 1 - step
        return Squares(kept * self.total + weight * square, kept * self.weight + weight)

    def mean(self, prior: Array | float, worth: Array | float) -> Array:
        return (worth * prior + self.total) / (worth + self.weight)


@component
class Noise:
    """`pooled` `[M]` is over all arms, each in its own scale.

    `is_binary` `[M]` says that every outcome has been an end of the range, and `is_bounded` that
    none has been outside it.
    """

    own: Squares
    pooled: Squares
    largest: Array
    is_binary: Array
    is_bounded: Array

    @staticmethod
    def unknown(task: Task) -> Noise:
        each, yes = jnp.zeros((task.n_targets, task.n_arms)), jnp.ones(task.n_targets, bool)
        return Noise(Squares(each, each), Squares(each[:, 0], each[:, 0]), each, yes, yes)

    @property
    def scale(self) -> Array:
        """An arm whose outcomes are all tiny varies by tiny amounts, unless noise is added on."""
        is_known = (self.largest > 0) & self.is_bounded[:, None]
        return jnp.where(is_known, jnp.clip(HEADROOM * self.largest, 1e-8, 1.0), 1.0)

    def variance(self, counts: Array, heights: Array) -> Array:
        """s², for arms whose outcomes average `heights` above the low end of the range.

        A few equal outcomes of 0 or 1 look like no noise, so those borrow p(1 − p), with two
        successes and two failures added.
        """
        chance = (counts * heights + 2) / (counts + 4)
        pooled = self.pooled.mean(FIRST_NOISE**2, 2 / (1 + self.pooled.weight) ** 2)
        usual = pooled[:, None] * self.scale**2
        prior = jnp.where(self.is_binary[:, None], chance * (1 - chance), usual)
        return jnp.maximum(self.own.mean(prior, BORROWED), (LEAST_NOISE * self.scale) ** 2)

    def having_seen(self, task: Task, sample: Sample, played: Array) -> Noise:
        """What an outcome says by itself, before it is compared with a prediction."""
        (low, high), values, is_idle = task.ranges.T, sample.values, sample.weight == 0
        return replace(
            self,
            largest=jnp.maximum(self.largest, played * abs(values / task.scales)[:, None]),
            is_binary=self.is_binary & (is_idle | (values == low) | (values == high)),
            is_bounded=self.is_bounded & (is_idle | ((low <= values) & (values <= high))),
        )

    def after_error(self, error: Array, share: Array, played: Array, counts: Array) -> Noise:
        """Take in errors `[M]`, of whose expected square this `share` is noise and the rest doubt.

        `played` `[A]` marks the arm, if any, and `counts` includes this round.
        """
        square, weight = share * error**2, played.sum() * share
        scale = (played * self.scale).sum(axis=1) + (1 - played.sum())
        own_step, step = (
            played / jnp.maximum(counts, 1),
            played.sum() / jnp.maximum(counts.sum(), 1),
        )
        return replace(
            self,
            own=self.own.plus(square[:, None], played * share[:, None], own_step),
            pooled=self.pooled.plus(square / scale**2, weight, step),
        )
