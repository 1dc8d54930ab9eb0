"""The linear models that `bayes` averages, and the Kalman filter that fits their slopes θ.

Ranges are mapped to [0, 1], and arrays are `[M, A]`. Each arm has a level, which is its mean
outcome shrunk towards the middle of its scale.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import select, take, total
from cbwk_jax.oracles._root import Root
from cbwk_jax.types import Task, component

Forecast = tuple[Array, Array]  # a model's mean, and the variance of that belief

_MOST_BLOCKS, _LEAST_WIDTH = 4, 4
# Prior standard deviations. Slopes are for features whose variances sum to 1.
LEVEL, SLOPE = 0.3, 0.17
ODDS = 0.1  # of the richest model against the linear one, before any data
MANY_FEATURES = 20.0  # with this many features, the prior odds of no slopes are even
MOST_FOR_PRODUCTS = 8  # the most features d whose d(d + 1)/2 products are fitted


def _block_ends(start: int, end: int, most: int) -> list[int]:
    n = np.clip((end - start) // _LEAST_WIDTH, 1, most)
    return np.linspace(start, end, n + 1).astype(int)[1:].tolist()


@component
class Kalman:
    """A Kalman filter over one target's θ `[d]`, with covariance scale² · SSᵀ for a given scale.

    θ is the last of the `means`. If there are two, the first belongs to a smaller model with only
    the first block of features. S is triangular, so its first block is that model's root.
    """

    means: list[Array]
    root: Root

    @staticmethod
    def prior(deviations: list[float], leading: int | None = None) -> Kalman:
        """Independent priors. With `leading`, also fit a model on that many first features."""
        d, root = len(deviations), jnp.diag(jnp.array(deviations, float))
        if leading is None:
            return Kalman([jnp.zeros(d)], Root.of(root, _block_ends(0, d, _MOST_BLOCKS)))
        ends = [leading, *_block_ends(leading, d, _MOST_BLOCKS - 1)]
        return Kalman([jnp.zeros(leading), jnp.zeros(d)], Root.of(root, ends))

    def fitted(self, x: Array) -> list[Array]:
        """Each model's θ·x, for `x` `[..., d]`."""
        return [x[..., : len(mean)] @ mean for mean in self.means]

    def variances(self, x: Array) -> list[Array]:
        """The variance of each model's θ·x, at a scale of 1."""
        parts = [(w * w).sum(axis=-1) for w in self.root.whitened(x)]
        return [parts[0], total(parts)][-len(self.means) :]

    def absorb(self, x: Array, value: Array, variance: Array, scale: Array | float) -> Kalman:
        """Observe θ·x as `value`, with noise of this `variance`. A zero `scale` changes nothing."""
        whitened = [scale * part for part in self.root.whitened(x)]
        steps = [self.root.absorb(whitened, variance)]
        if len(self.means) > 1:
            steps.insert(0, Root(self.root.blocks[:1]).absorb(whitened[:1], variance))
        each = zip(self.means, self.fitted(x), steps, strict=True)
        means = [mean + gain * (scale * (value - fit) / v) for mean, fit, (_, gain, v) in each]
        return Kalman(means, steps[-1][0])


@component
class Levels:
    """Each arm's `mean` if θ were 0, that mean's `variance`, and its mean `features` `[A, d]`.

    `trust` is k = nτ²/(nτ² + s²), the weight of the arm's n outcomes against a prior of variance
    τ².
    """

    mean: Array
    variance: Array
    trust: Array
    noise: Array
    scale: Array
    widening: Array
    features: Array

    def only(self, arm: Array) -> Levels:
        own = jax.tree.map(
            lambda x: take(x.T, arm)[:, None], replace(self, features=self.features.T)
        )
        return replace(own, features=own.features.T)


def odds_of_no_slopes(n_features: int) -> float:
    return (max(n_features, 1) / MANY_FEATURES) ** 2


def _standardised(task: Task, features: Array) -> Array:
    return features if task.scaling is None else task.scaling.apply(features)


def _repeated(tree: Any, *shape: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, shape + x.shape), tree)


class CommonSlopes:
    """One θ for all arms, with an intercept. The three models are levels alone, θ·x, and both.

    θ's covariance is SSᵀ times the square of the noise's `widening`.
    """

    has_scales = False

    def __init__(self, task: Task) -> None:
        self.task, self.deviations = task, [SLOPE] * task.n_features + [LEVEL]
        self.odds = [odds_of_no_slopes(task.n_features), 1.0, ODDS]

    def features(self, features: Array) -> Array:
        x = _standardised(self.task, features)
        return jnp.concatenate([x, jnp.ones((*x.shape[:-1], 1))], axis=-1)

    def prior(self) -> Kalman:
        return _repeated(Kalman.prior(self.deviations), self.task.n_targets)

    def forecasts(self, fits: Kalman, levels: Levels, x: Array) -> list[Forecast]:
        [fit], [usual] = (jax.vmap(Kalman.fitted, (0, None))(fits, y) for y in (x, levels.features))
        [variance] = jax.vmap(Kalman.variances, (0, None))(fits, x)
        variance *= levels.widening**2
        both = levels.mean + fit - levels.trust * usual, levels.variance + variance
        return [(levels.mean, levels.variance), (0.5 + fit, variance), both]

    def forecasts_of(self, fits: Kalman, levels: Levels, x: Array, arm: Array) -> list[Forecast]:
        return jax.tree.map(jnp.ravel, self.forecasts(fits, levels.only(arm), x[None]))

    def updated(
        self, fits: Kalman, levels: Levels, x: Array, values: Array, arm: Array, played: Array
    ) -> Kalman:
        noise, widening = take(levels.noise.T, arm), take(levels.widening.T, arm)
        absorb = jax.vmap(Kalman.absorb, (0, None, 0, 0, 0))
        return absorb(fits, x, values - 0.5, noise, played.sum() * widening)

    def restarted(self, fits: Kalman, arms: Array) -> Kalman:
        return fits


class OwnSlopes:
    """A θ for each arm. The models are levels alone, with slopes, and with slopes on products too.

    Given θ, a level depends on its arm's averages alone, so a Kalman filter over θ is exact.
    """

    has_scales = True

    def __init__(self, task: Task, has_products: bool) -> None:
        d = task.n_features if task.scaling is None else len(task.scaling.centre)
        self.task, self.leading = task, d if has_products and 1 < d <= MOST_FOR_PRODUCTS else None
        self.deviations, self.odds = [SLOPE] * d, [odds_of_no_slopes(d), 1.0]
        if self.leading:
            self.deviations += [SLOPE] * (d * (d + 1) // 2)
            self.odds.append(ODDS)

    def features(self, features: Array) -> Array:
        x = _standardised(self.task, features)
        products = [x[..., i, None] * x[..., i:] for i in range(self.leading or 0)]
        return jnp.concatenate([x, *products], axis=-1)

    def prior(self) -> Kalman:
        fit = Kalman.prior(self.deviations, self.leading)
        return _repeated(fit, self.task.n_targets, self.task.n_arms)

    def forecasts(self, fits: Kalman, levels: Levels, x: Array) -> list[Forecast]:
        x = x - levels.trust[..., None] * levels.features
        each = (jax.vmap(jax.vmap(f))(fits, x) for f in (Kalman.fitted, Kalman.variances))
        return [(levels.mean, levels.variance)] + [
            (levels.mean + fit, levels.variance + levels.scale**2 * variance)
            for fit, variance in zip(*each, strict=True)
        ]

    def forecasts_of(self, fits: Kalman, levels: Levels, x: Array, arm: Array) -> list[Forecast]:
        # Batched trials play different arms, so computing all is cheaper than gathering one.
        return jax.tree.map(lambda each: take(each.T, arm), self.forecasts(fits, levels, x))

    def updated(
        self, fits: Kalman, levels: Levels, x: Array, values: Array, arm: Array, played: Array
    ) -> Kalman:
        x, rest = x - levels.trust[..., None] * levels.features, values[:, None] - levels.mean
        absorb = jax.vmap(jax.vmap(Kalman.absorb))
        return absorb(fits, x, rest, levels.noise + levels.variance, played * levels.scale)

    def restarted(self, fits: Kalman, arms: Array) -> Kalman:
        return jax.vmap(select, (0, 1, 1), 1)(arms, self.prior(), fits)


def models_for(task: Task, has_products: bool) -> CommonSlopes | OwnSlopes:
    is_apart = task.shared_context or (task.scaling is not None and task.scaling.in_blocks)
    return OwnSlopes(task, has_products) if is_apart else CommonSlopes(task)
