"""Bayesian linear regression with an offset for each arm, in units where ranges have length 1.

mean(x, a) = the middle of the range + u_a + θ·x. Given θ, the offset u_a depends on its arm's
averages alone, so a Kalman filter over θ is exact, and costs what it would without offsets.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.oracles._forgetting import forgetting, restored
from cbwk_jax.oracles._kalman import Kalman
from cbwk_jax.oracles._noise import LEAST_NOISE, Noise
from cbwk_jax.oracles._prior import with_prior
from cbwk_jax.oracles._units import influence, narrowing
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, Task, component

_NINETY_PERCENT = 1.645
# Prior standard deviations. Slopes are for features whose variances sum to 1.
SLOPES, INTERCEPT, OFFSET = 0.18, 0.25, 0.06
OWN_SLOPES, OWN_OFFSET = 0.28, 0.3
_OFFSET_WORTH, _OFFSET_PENALTY = 0.03, 3.0


def trust(counts: Array, offset_variance: Array, noise_variance: Array) -> tuple[Array, Array]:
    """k = nτ²/(nτ² + s²), the share of an arm's mean residual that is its offset, and 1 − k."""
    known = counts * offset_variance
    share = 1 / (known + noise_variance)
    return known * share, noise_variance * share


def learned_offset_variance(residuals: Array, trusts: Array) -> Array:
    """MacKay's τ² = Σû²/Σk, with a penalty that sends it to 0 unless the arms clearly differ."""
    freedom = _OFFSET_PENALTY * jnp.maximum(trusts.sum(axis=1) - 1, 0.0)
    squares = ((trusts * residuals) ** 2).sum(axis=1)
    return (_OFFSET_WORTH * OFFSET**2 + squares) / (_OFFSET_WORTH + freedom)


def standardised(task: Task, features: Array) -> Array:
    return features if task.scaling is None else task.scaling.apply(features)


def repeated(tree: Any, shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, shape + x.shape), tree)


@component
class Belief:
    """`fits` holds θ. Each arm has its `counts` `[A]`, and its mean `features` and `values`."""

    fits: Kalman
    counts: Array
    features: Array
    values: Array
    offset_variance: Array
    noise: Noise


class CommonSlopes:
    """One θ for each target, with an intercept. How far arms differ beyond it is learned."""

    offset = OFFSET

    def features(self, task: Task, features: Array) -> Array:
        x = standardised(task, features)
        return jnp.concatenate([x, jnp.ones((*x.shape[:-1], 1))], axis=-1)

    def deviations(self, d: int) -> list[float]:
        return [SLOPES] * (d - 1) + [INTERCEPT]

    def prior(self, task: Task, d: int) -> Kalman:
        return repeated(Kalman.prior(self.deviations(d)), (task.n_targets,))

    def project(self, belief: Belief, x: Array) -> tuple[Array, Array]:
        return jax.vmap(Kalman.project, (0, 0, None))(belief.fits, x, 1.0)

    def project_one(self, belief: Belief, x: Array, arm: Array) -> tuple[Array, Array]:
        return self.project(belief, x)

    def step(
        self, belief: Belief, x: Array, played: Array, error: Array, variance: Array
    ) -> Kalman:
        step = jax.vmap(Kalman.absorb, (0, 0, 0, 0, None))
        return step(belief.fits, x, error, jnp.maximum(variance, LEAST_NOISE**2), played.sum())

    def offset_variance(self, belief: Belief, middle: Array, trusts: Array) -> Array:
        fitted = belief.fits.mean @ belief.features.T
        return learned_offset_variance(belief.values - middle - fitted, trusts)[:, None]


class OwnSlopes:
    """A θ for each target and arm, whose prior is in proportion to that arm's scale."""

    offset = OWN_OFFSET

    def features(self, task: Task, features: Array) -> Array:
        return standardised(task, features)

    def deviations(self, d: int) -> list[float]:
        return [OWN_SLOPES] * d

    def prior(self, task: Task, d: int) -> Kalman:
        return repeated(Kalman.prior(self.deviations(d)), (task.n_targets, task.n_arms))

    def project(self, belief: Belief, x: Array) -> tuple[Array, Array]:
        return jax.vmap(jax.vmap(Kalman.project))(belief.fits, x, belief.noise.scale)

    def project_one(self, belief: Belief, x: Array, arm: Array) -> tuple[Array, Array]:
        # Lanes of trials play different arms, so all arms are cheaper than a gather of one.
        mean, variance = self.project(belief, x[:, None].repeat(len(belief.counts), axis=1))
        return take(mean.T, arm), take(variance.T, arm)

    def step(
        self, belief: Belief, x: Array, played: Array, error: Array, variance: Array
    ) -> Kalman:
        step = jax.vmap(jax.vmap(Kalman.absorb, (0, 0, None, None, 0)))
        x = x[:, None].repeat(len(played), axis=1)  # as in `project_one`, whose products it shares
        return step(belief.fits, x, error, variance, played * belief.noise.scale)

    def offset_variance(self, belief: Belief, middle: Array, trusts: Array) -> Array:
        return belief.offset_variance


def _slopes(task: Task) -> CommonSlopes | OwnSlopes:
    is_apart = task.shared_context or (task.scaling is not None and task.scaling.in_blocks)
    return OwnSlopes() if is_apart else CommonSlopes()


def _low(task: Task) -> Array:
    return (task.usual_ranges[:, 0] / task.scales)[:, None]


def _weighed(task: Task, belief: Belief) -> tuple[Array, Array, Array, Array]:
    """s², k, and the mean and variance of the middle + u_a if θ were 0; each `[M, A]`."""
    noise = belief.noise.variance(belief.counts, belief.values - _low(task))
    trusts, rest = trust(belief.counts, belief.offset_variance, noise)
    level = trusts * belief.values + rest * (_low(task) + 0.5)
    return noise, trusts, level, rest * belief.offset_variance


def _drawn_in(
    belief: Belief, arm: Array, share: Array | float, features: Array, values: Array
) -> tuple[Array, Array]:
    """A far outlier, moved towards its arm's averages. A linear truth still holds of it."""
    usual_features = take(belief.features, arm)
    usual_values = jnp.where(take(belief.counts, arm) > 0, take(belief.values.T, arm), values)
    return (
        share * features + (1 - share) * usual_features,
        share * values + (1 - share) * usual_values,
    )


@component
class Bayes(Oracle):
    with_shared_context = "whole"
    learns_apart = True

    def init(self, task: Task, draws: Draws) -> Belief:
        slopes, m, a = _slopes(task), task.n_targets, task.n_arms
        d = len(slopes.features(task, jnp.zeros(task.n_features)))
        averages = jnp.zeros(a, jnp.int32), jnp.zeros((a, d)), jnp.zeros((m, a))
        offsets = jnp.full((m, 1), slopes.offset**2, float)
        return Belief(slopes.prior(task, d), *averages, offsets, Noise.unknown(task))

    def predict(self, task: Task, state: Belief, observation: Observation) -> Estimate:
        slopes, unit = _slopes(task), task.scales[:, None]
        noise, trusts, level, doubt = _weighed(task, state)
        x = slopes.features(task, observation.features) - trusts[..., None] * state.features
        mean, variance = slopes.project(state, x)
        doubt = jnp.where(state.counts > 0, doubt, jnp.maximum(doubt, slopes.offset**2))
        variance *= narrowing(task, observation.features) ** 2
        deviation = unit * jnp.sqrt(variance + doubt)
        bounds = Estimate.around(unit * (level + mean), _NINETY_PERCENT * deviation, task.ranges)
        return replace(bounds, deviation=deviation, noise=unit * jnp.sqrt(noise))

    def update(self, task: Task, state: Belief, sample: Sample) -> Belief:
        slopes, arm, values = _slopes(task), sample.arm, sample.values / task.scales
        played = ((jnp.arange(task.n_arms) == arm) & (sample.weight > 0)).astype(float)
        features = slopes.features(task, sample.features)
        pull = influence(task, sample.features)
        features, values = _drawn_in(state, arm, pull, features, values)
        trusts = _weighed(task, state)[1]  # as in `predict`, so they cost nothing
        state = replace(state, noise=state.noise.having_seen(task, sample, played))

        noise, trusted, level, doubt = (take(x.T, arm) for x in _weighed(task, state))
        x = features - trusted[:, None] * take(state.features, arm)
        mean, variance = slopes.project_one(state, x, arm)
        error, share = values - level - mean, noise / (noise + doubt + variance)

        counts = state.counts + played.astype(jnp.int32)
        step = played / jnp.maximum(counts, 1)
        after = Belief(
            slopes.step(state, x, played, error, noise + doubt),
            counts,
            state.features + step[:, None] * (features - state.features),
            state.values + step * (values[:, None] - state.values),
            state.offset_variance,
            state.noise.after_error(error, share, played, counts),
        )
        offsets = slopes.offset_variance(state, _low(task) + 0.5, trusts)
        return replace(
            after, offset_variance=jnp.where(played.any(), offsets, after.offset_variance)
        )

    def forget(self, task: Task, state: Belief, kept: Array, round: Array) -> Belief:
        d = state.features.shape[1]
        x = restored(d, kept, round) / jnp.array(_slopes(task).deviations(d))

        def fade(fit: Kalman) -> Kalman:
            weaker = Kalman(fit.mean, fit.root.over(jnp.sqrt(kept)))
            return weaker.absorb(x, -(x @ fit.mean), jnp.ones(()), 1.0)

        each = jax.vmap(fade) if state.fits.mean.ndim == 2 else jax.vmap(jax.vmap(fade))
        return replace(state, fits=each(state.fits), counts=kept * state.counts)


@factory
def bayes(*, memory: float | None = None, prior: Any = None) -> Oracle:
    """A linear model that learns each target's noise and scale. Its bounds are 90% intervals.

    It has an intercept and an offset for each arm, so it is unsure of an arm until it has tried
    it, and it needs no features. Arms may differ in scale by many orders, and no units matter. Its
    estimates carry a `deviation` and a `noise`.

    Args:
        memory: In rounds: an outcome so old counts 1/e as much as a new one. The prior stays.
        prior: As in `arm_mean`, but only until an arm's first outcome. With a plain 0, an untried
            arm has the model's own mean.
    """
    return with_prior(Bayes() if memory is None else forgetting(Bayes(), memory), prior)
