"""How `bayes` learns each arm's noise and scale, as `[M, A]`, with ranges mapped to [0, 1]."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.oracles._linear_models import SLOPE
from cbwk_jax.types import component, static

FIRST_NOISE = SLOPE  # before any data, noise is thought to matter as much as the features
BORROWED = 16.0  # the pooled noise counts as this many observations of each arm
LEAST_NOISE = 1e-4  # as a share of the scale; float32 cannot resolve less
_FAIR_COIN = 0.25  # the variance of a fair coin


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
    """Squared errors: each arm's `own`, and `pooled` `[M]` over arms, each divided by its scale.

    Attributes:
        largest: Each arm's largest absolute outcome.
        is_two_valued: `[M]`, whether each arm has given only 0 and one other value.
        has_ends: `[M]`, whether some outcome has been 0 or 1.
        is_bounded_cost: `[M]`, whether the target is a cost that has never been below its range.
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
        """Each arm's largest outcome, for all-or-nothing targets and bounded costs; otherwise 1.

        Such targets have no additive noise, so tiny outcomes vary by tiny amounts. For other
        rewards, one poor draw would rule an arm out. An underestimated cost gets played, and so
        corrected.
        """
        if not self.has_scales:
            return jnp.ones_like(self.largest)
        is_known = (self.largest > 0) & (self.is_coin | self.is_bounded_cost)[:, None]
        return jnp.where(is_known, jnp.clip(self.largest, 1e-8, 1.0), 1.0)

    @property
    def variance(self) -> Array:
        """s². All-or-nothing targets start from a fair coin's, as equal tosses look noiseless."""
        usual = jnp.where(self.is_coin, _FAIR_COIN, jnp.maximum(self.pooled.mean, LEAST_NOISE**2))
        borrowed = (BORROWED * usual)[:, None] * self.scale**2
        own = (borrowed + self.own.total) / (BORROWED + self.own.weight)
        return jnp.maximum(own, (LEAST_NOISE * self.scale) ** 2)

    @property
    def widening(self) -> Array:
        """max(s/s₀, 1), a factor on the slopes' deviation, where s₀ is the first guess of noise.

        It keeps outcomes from before the noise was known from weighing more than later ones. It is
        1 for all-or-nothing targets, whose noise is known from the first outcome.
        """
        ratio = jnp.maximum(self.pooled.mean / FIRST_NOISE**2, 1.0)
        factor = jnp.where(self.is_coin, 1.0, jnp.sqrt(ratio))
        return jnp.broadcast_to(factor[:, None], self.largest.shape)

    def after_values(self, values: Array, is_below: Array, played: Array) -> Noise:
        """Update the flags and `largest` with outcomes `[M]`. `played` `[A]` marks their arm."""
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
        """Add prediction errors `[M]`. `share` is the part of their variance that is noise."""
        square, weights, step = error**2, steps.repeated * share[:, None], steps.of_all
        own = self.own.plus((share * square)[:, None], weights, steps.of_each)
        pooled = self.pooled.plus(share * square / scale**2, steps.repeated.sum() * share, step)
        return replace(self, own=own, pooled=pooled)


@component
class Steps:
    """The weights of an error. An arm's first outcome says nothing of noise, so it gets none.

    `repeated` `[A]` marks the played arm if it was played before. `of_each` `[A]` and `of_all` are
    then the steps 1/n of its own sum and of the pooled sum. Otherwise all are 0.
    """

    repeated: Array
    of_each: Array
    of_all: Array

    @staticmethod
    def of(played: Array, counts_before: Array) -> Steps:
        repeated = played * (counts_before > 0)
        repeats = jnp.maximum(counts_before - 1, 0).sum()
        return Steps(repeated, repeated / (counts_before + 1), repeated.sum() / (repeats + 2))
