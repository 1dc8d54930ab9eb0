"""The states of `auto` and `bayes` in agent formats 1 to 5, and how they become today's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from cbwk_jax.oracles._bayes import Belief
from cbwk_jax.oracles._linear_models import SLOPE, Kalman
from cbwk_jax.oracles._noise import Squares
from cbwk_jax.oracles._root import Root
from cbwk_jax.policies._auto.rule import AutoState
from cbwk_jax.types import Spec

_CERTAIN = 1e9  # the odds given to the former single model against each of the newer ones


class FormerBelief(NamedTuple):
    """One linear model with an offset for each arm. Values counted from 0, not from the low end."""

    mean: Any
    blocks: Any
    counts: Any
    features: Any
    values: Any
    offset_variance: Any
    own: Any
    pooled: Any
    largest: Any
    is_binary: Any
    is_bounded: Any

    @property
    def scale(self) -> np.ndarray:
        is_known = (self.largest > 0) & self.is_bounded[:, None]
        return np.where(is_known, np.clip(6 * self.largest, 1e-8, 1), 1)

    def noise(self, low: np.ndarray) -> np.ndarray:
        chance = (self.counts * (self.values - low) + 2) / (self.counts + 4)
        worth = 2 / (1 + self.pooled.weight) ** 2
        pooled = (worth * 0.2**2 + self.pooled.total) / (worth + self.pooled.weight)
        usual = pooled[:, None] * self.scale**2
        prior = np.where(self.is_binary[:, None], chance * (1 - chance), usual)
        own = (16 * prior + self.own.total) / (16 + self.own.weight)
        return np.maximum(own, (1e-4 * self.scale) ** 2)


class FormerAuto(NamedTuple):
    learned: Any
    ranks: Any
    plays: Any
    prices: Any
    squares: Any
    pressure: Any
    usual: Any
    fallback: Any
    leader: Any
    awaited: Any


def _has_changed(part: Any) -> bool:
    return isinstance(part, Belief | AutoState)


def former_state(state: Any) -> Any:
    """A pytree with the shapes that this state had in format 5."""

    def former(part: Any) -> Any:
        if isinstance(part, AutoState):
            kept = part.ranks, part.plays, part.prices, part.squares, part.pressure, part.usual
            return FormerAuto(
                former_state(part.learned), *kept, part.usual, part.usual, part.awaited
            )
        if not isinstance(part, Belief):
            return part
        mean, noise = part.fits.means[0], part.noise
        *lead, d = mean.shape
        blocks = [np.zeros((*lead, *x.shape)) for x in Kalman.prior([1.0] * d).root.blocks]
        averages = part.counts, part.features[:, :d], part.values, part.values[:, :1]
        flags = noise.has_ends, noise.has_ends
        return FormerBelief(mean, blocks, *averages, noise.own, noise.pooled, noise.largest, *flags)

    return jax.tree.map(former, state, is_leaf=_has_changed)


def _fits(old: FormerBelief, new: Kalman, widening: np.ndarray) -> Kalman:
    """Give each new model the old fit. Slopes on products of features start from their prior."""
    d, whole = old.mean.shape[-1], np.zeros_like(new.root.whole())
    whole[...] = SLOPE * np.eye(whole.shape[-1])
    own = Root(old.blocks).whole()
    whole[..., :d, :d] = own * widening[..., None, None] if old.mean.ndim == 3 else own
    means: Any = [np.zeros_like(mean) for mean in new.means]
    for mean in means:
        mean[..., :d] = old.mean
    return Kalman(means, new.root.like(whole))


def _belief(old: FormerBelief, new: Belief, spec: Spec) -> Belief:
    """A belief that predicts the old means. Each arm's mean outcome is shifted to achieve that."""
    is_cost, lows = new.noise.is_bounded_cost, np.asarray(spec.usual_ranges[:, 0] / spec.scales)
    low, d = lows[int(is_cost[0]) :][: len(is_cost), None], old.mean.shape[-1]
    variance, has_ends = old.noise(low), old.is_binary & old.counts.any()
    largest = np.maximum(old.largest - abs(low), abs(old.values - low)) * (old.counts > 0)
    noise = replace(new.noise, own=old.own, largest=largest, has_ends=has_ends)
    noise = replace(noise, is_two_valued=old.is_binary, is_bounded_cost=is_cost & old.is_bounded)
    if (weight := old.pooled.weight).all():
        noise = replace(noise, pooled=Squares((variance / noise.scale**2).mean(1) * weight, weight))
    features: Any = np.pad(old.features, ((0, 0), (0, new.features.shape[1] - d)))
    fits = _fits(old, new.fits, old.scale / np.asarray(noise.scale))

    n = np.maximum(weight, 1.0)
    is_kept = np.arange(len(new.errors.total)) >= (1 if noise.has_scales else 2)
    errors = variance.mean(1) * n * np.where(is_kept[:, None], 1, _CERTAIN ** (2 / n))
    errors = Squares(errors, n) if old.counts.any() else new.errors
    belief = Belief(fits, old.counts, features, 0 * old.values, errors, noise)

    slopes = old.mean if old.mean.ndim == 3 else old.mean[:, None]
    usual, known = (slopes * old.features).sum(axis=-1), old.counts * old.offset_variance
    trust, levels = known / (known + variance), belief.levels
    level = trust * (old.values - low - usual) + (1 - trust) / 2
    values = (level - levels.mean) / np.maximum(levels.trust, 1e-20) + usual
    return replace(belief, values=(old.counts > 0) * values)


def upgraded_state(old: Any, first: Any, spec: Spec) -> Any:
    """`old` has the shapes of `former_state(first)`, and `first` is the state before round 0."""

    def upgraded(new: Any, old: Any) -> Any:
        if isinstance(new, Belief):
            return _belief(old, new, spec)
        if not isinstance(new, AutoState):
            return old
        kept = {name: x for name, x in old._asdict().items() if name != "leader"}
        return replace(new, **kept | {"learned": upgraded_state(old.learned, new.learned, spec)})

    made = jax.tree.map(upgraded, first, old, is_leaf=_has_changed)
    return jax.tree.map(lambda x, like: np.array(x, like.dtype), made, first)
