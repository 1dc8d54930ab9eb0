"""`bayes`: a few Bayesian linear models, each weighted by how well it has predicted."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import take, total
from cbwk_jax.core.component import derived
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.messages import NINETY_PERCENT
from cbwk_jax.oracles._forgetting import forgetting, restored
from cbwk_jax.oracles._linear_models import LEVEL, Forecast, Kalman, Levels, models_for
from cbwk_jax.oracles._noise import Noise, Squares, Steps
from cbwk_jax.oracles._prior import is_reward, with_prior
from cbwk_jax.oracles._rescaled import influence, narrowing
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, Task, component


def model_weights(odds: list[float], errors: Squares) -> Array:
    """`[models, M]`, ∝ odds · (Σe²)^(−n/2): the posterior odds when the noise is unknown."""
    fit = -errors.weight / 2 * jnp.log(errors.total + 1e-30)
    return jax.nn.softmax(jnp.log(jnp.array(odds))[:, None] + fit, axis=0)


def averaged(weights: Array, forecasts: list[Forecast]) -> Forecast:
    each = list(zip(weights, forecasts, strict=True))
    return total(w * mean for w, (mean, _) in each), total(w * v for w, (_, v) in each)


@component
class Belief:
    """`fits` holds θ. Each arm has its `counts` `[A]`, and its mean `features` and `values`.

    Values are mapped so that their range is [0, 1]. `errors` are each model's, as `[models, M]`.
    """

    fits: Kalman
    counts: Array
    features: Array
    values: Array
    errors: Squares
    noise: Noise

    @property
    def levels(self) -> Levels:
        noise, scale = self.noise.variance, self.noise.scale
        prior = (LEVEL * scale) ** 2
        share = 1 / (self.counts * prior + noise)
        trust, rest = self.counts * prior * share, noise * share
        mean = trust * self.values + rest * scale / 2
        return Levels(mean, rest * prior, trust, noise, scale, self.noise.widening, self.features)


def _shrunk_outlier(
    belief: Belief, arm: Array, share: Array | float, features: Array, values: Array
) -> tuple[Array, Array]:
    """Move an outlier towards its arm's averages, which preserves any true linear relation."""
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

    has_products: bool = derived(True, is_static=True)

    def init(self, task: Task, draws: Draws) -> Belief:
        models, m, a = models_for(task, self.has_products), task.n_targets, task.n_arms
        d = len(models.deviations)
        averages = jnp.zeros(a, jnp.int32), jnp.zeros((a, d)), jnp.zeros((m, a))
        noise = Noise.unknown(~is_reward(task), a, models.has_scales)
        return Belief(models.prior(), *averages, Squares.guessed(len(models.odds), m), noise)

    def predict(self, task: Task, state: Belief, observation: Observation) -> Estimate:
        models = models_for(task, self.has_products)
        levels, unit = state.levels, task.scales[:, None]
        forecasts = models.forecasts(state.fits, levels, models.features(observation.features))
        mean, variance = averaged(model_weights(models.odds, state.errors)[..., None], forecasts)
        mean = task.usual_ranges[:, :1] + unit * mean
        deviation = unit * jnp.sqrt(variance) * narrowing(task, observation.features)
        bounds = Estimate.around(mean, NINETY_PERCENT * deviation, task.ranges)
        return replace(bounds, deviation=deviation, noise=unit * jnp.sqrt(levels.noise))

    def update(self, task: Task, state: Belief, sample: Sample) -> Belief:
        models, arm = models_for(task, self.has_products), sample.arm
        played = ((jnp.arange(task.n_arms) == arm) & (sample.weight > 0)).astype(float)
        values = (sample.values - task.usual_ranges[:, 0]) / task.scales
        is_below = sample.values < task.ranges[:, 0]
        state = replace(state, noise=state.noise.after_values(values, is_below, played))
        pull = influence(task, sample.features)
        x, values = _shrunk_outlier(state, arm, pull, models.features(sample.features), values)

        levels, steps = state.levels, Steps.of(played, state.counts)
        noise, scale = take(levels.noise.T, arm), take(levels.scale.T, arm)
        forecasts = models.forecasts_of(state.fits, levels, x, arm)
        misses = jnp.stack([(values - mean) / scale for mean, _ in forecasts])
        errors = state.errors.plus(misses**2, steps.repeated.sum(), steps.of_all)
        mean, variance = averaged(model_weights(models.odds, errors), forecasts)

        after = state.noise.after_error(values - mean, noise / (noise + variance), scale, steps)
        # Use the updated noise, or an outlier would outweigh the outcomes that follow it.
        levels = replace(levels, noise=after.variance, widening=after.widening)
        step = played / (state.counts + 1)
        return Belief(
            models.updated(state.fits, levels, x, values, arm, played),
            state.counts + played.astype(jnp.int32),
            state.features + step[:, None] * (x - state.features),
            state.values + step * (values[:, None] - state.values),
            errors,
            after,
        )

    def forget(self, task: Task, state: Belief, kept: Array, round: Array) -> Belief:
        deviations = models_for(task, self.has_products).deviations
        x = restored(len(deviations), kept, round) / jnp.array(deviations)

        def fade(fit: Kalman) -> Kalman:
            weaker = Kalman(fit.means, fit.root.over(jnp.sqrt(kept)))
            return weaker.absorb(x, jnp.zeros(()), jnp.ones(()), 1.0)

        each = jax.vmap(fade) if state.fits.means[0].ndim == 2 else jax.vmap(jax.vmap(fade))
        return replace(state, fits=each(state.fits), counts=kept * state.counts)

    def forget_arms(self, task: Task, state: Belief, arms: Array) -> Belief:
        fits = models_for(task, self.has_products).restarted(state.fits, arms)
        counts, noise = ~arms * state.counts, state.noise.without(arms)
        return replace(state, fits=fits, counts=counts, noise=noise)


@factory
def bayes(*, memory: float | None = None, prior: Any = None, products: bool = True) -> Oracle:
    """A linear model that learns each target's noise and scale. Its bounds are 90% intervals.

    It has an intercept and an offset for each arm, so it is unsure of an arm until it has tried
    it, and it needs no features. Arms may differ in scale by many orders, and no units matter. Its
    estimates carry a `deviation` and a `noise`.

    Args:
        memory: An outcome this many rounds old counts 1/e as much. The prior does not fade.
        prior: As in `arm_mean`, but only until an arm's first outcome. With the number 0, an
            untried arm has the model's own mean.
        products: Where arms share 2 to 8 features, also fit their products. False is much faster,
            but cannot follow curved means.
    """
    oracle = Bayes(has_products=bool(products))
    return with_prior(oracle if memory is None else forgetting(oracle, memory), prior)
