"""What `bayes` learns of each arm's noise and scale, as `[M, A]`. Ranges run from 0 to 1."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.oracles._linear_models import SLOPE
from cbwk_jax.types import component, static

FIRST_NOISE = SLOPE  # before any data, noise is thought to matter as much as the features
BORROWED = 16.0  # the observations that the other arms' noise is worth to an arm
LEAST_NOISE = 1e-4  # as a share of the scale; float32 could not follow less
_FAIR_COIN = 0.25  # its variance


@component
class Squares:
    """A weighted sum of squared errors, in which the nth counts n times as much as the first."""

    total: Array
    weight: Array

    @staticmethod
    def guessed(*shape: int) -> Squares:
        return Squares(jnp.full(shape, FIRST_NOISE**2, float), jnp.ones(shape[-1:]))

    @property
    def mean(self) -> Array:
        return self.total / jnp.maximum(self.weight, 1e-30)

    def plus(self, square: Array, weight: Array, step: Array) -> Squares:
        """`step` is 1/n."""
        kept = 1 - step
        return Squares(kept * self.total + weight * square, kept * self.weight + weight)


@component
class Noise:
    """`pooled` `[M]` is over all arms, each in its own scale. The flags are `[M]` too.

    Attributes:
        is_two_valued: Every outcome has been 0, or the only other value that its arm has given.
        has_ends: Some outcome has been 0 or 1.
        is_bounded_cost: The target is a cost, and none has been below the range.
        has_scales: Whether arms may differ in scale, as they may if each has its own slopes.
    """

    own: Squares
    pooled: Squares
    largest: Array
    is_two_valued: Array
    has_ends: Array
    is_bounded_cost: Array
    has_scales: bool = static()

    @staticmethod
    def unknown(is_cost: Array, n_arms: int, has_scales: bool) -> Noise:
        each, yes = jnp.zeros((len(is_cost), n_arms)), jnp.ones_like(is_cost)
        own, pooled = Squares(each, each), Squares.guessed(len(is_cost))
        return Noise(own, pooled, each, yes, ~yes, is_cost, has_scales)

    @property
    def is_coin(self) -> Array:
        """Whether outcomes are all or nothing, as clicks and sales are."""
        return self.is_two_valued & self.has_ends

    @property
    def scale(self) -> Array:
        """An arm whose outcomes are all tiny varies by tiny amounts, unless noise is added on.

        That is not assumed of other rewards than coins, since one poor draw would then rule an arm
        out. A cost that is underrated gets played, and so corrected.
        """
        if not self.has_scales:
            return jnp.ones_like(self.largest)
        is_known = (self.largest > 0) & (self.is_coin | self.is_bounded_cost)[:, None]
        return jnp.where(is_known, jnp.clip(self.largest, 1e-8, 1.0), 1.0)

    @property
    def variance(self) -> Array:
        """s². A few equal tosses look like no noise, so coins borrow that of a fair one."""
        usual = jnp.where(self.is_coin, _FAIR_COIN, jnp.maximum(self.pooled.mean, LEAST_NOISE**2))
        borrowed = (BORROWED * usual)[:, None] * self.scale**2
        own = (borrowed + self.own.total) / (BORROWED + self.own.weight)
        return jnp.maximum(own, (LEAST_NOISE * self.scale) ** 2)

    @property
    def widening(self) -> Array:
        """s/s₀, if the noise is above its first guess s₀. A covariance that grows with it gives
        the outcomes from before the noise was known no more weight than later ones.

        A coin's noise is known from its first toss.
        """
        ratio = jnp.maximum(self.pooled.mean / FIRST_NOISE**2, 1.0)
        factor = jnp.where(self.is_coin, 1.0, jnp.sqrt(ratio))
        return jnp.broadcast_to(factor[:, None], self.largest.shape)

    def having_seen(self, values: Array, is_below: Array, played: Array) -> Noise:
        """What outcomes `[M]` say by themselves. `played` `[A]` marks their arm, if any."""
        largest, is_idle = (played * self.largest).sum(axis=1), played.sum() == 0
        is_usual = (values == 0) | (values == largest) | ((largest == 0) & ~is_below)
        return replace(
            self,
            largest=jnp.maximum(self.largest, played * abs(values)[:, None]),
            is_two_valued=self.is_two_valued & (is_idle | is_usual),
            has_ends=self.has_ends | (~is_idle & ((values == 0) | (values == 1))),
            is_bounded_cost=self.is_bounded_cost & (is_idle | ~is_below),
        )

    def without(self, arms: Array) -> Noise:
        own = Squares(~arms * self.own.total, ~arms * self.own.weight)
        return replace(self, own=own, largest=~arms * self.largest)

    def after_error(self, error: Array, share: Array, scale: Array, steps: Steps) -> Noise:
        """Take in errors `[M]`, of whose expected square this `share` is noise."""
        square, weights, step = error**2, steps.repeated * share[:, None], steps.of_all
        own = self.own.plus((share * square)[:, None], weights, steps.of_each)
        pooled = self.pooled.plus(share * square / scale**2, steps.repeated.sum() * share, step)
        return replace(self, own=own, pooled=pooled)


@component
class Steps:
    """An arm's first outcome says how arms differ, and nothing of noise, so only repeats count.

    `repeated` `[A]` marks the arm, if it was played before. The others are 1/n, or 0 if it was not.
    """

    repeated: Array
    of_each: Array
    of_all: Array

    @staticmethod
    def of(played: Array, counts_before: Array) -> Steps:
        repeated = played * (counts_before > 0)
        repeats = jnp.maximum(counts_before - 1, 0).sum()
        return Steps(repeated, repeated / (counts_before + 1), repeated.sum() / (repeats + 2))
