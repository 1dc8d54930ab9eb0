"""Ridge regression with an elliptical width."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import Sum
from cbwk_jax.core.component import derived
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.oracles._forgetting import forgetting, restored
from cbwk_jax.oracles._least_squares import LeastSquares, Regressor
from cbwk_jax.oracles._prior import (
    AroundPrior,
    check_per_target,
    checked_prior,
    is_reward,
    is_textbook,
    of_targets,
    starting_point,
)
from cbwk_jax.oracles._rescaled import feature_sizes, influence, starting_coefficients
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, Task, component, static

BETA = 0.3


@component
class Residuals:
    """The reward's errors e: the sum of `squares` e²/(1 + xᵀV⁻¹x), and their `count`."""

    squares: Array
    count: Array

    def radius(self, round: Array) -> Array:
        """σ̂ √ln(1 + t). It grows with the round, so an arm that began badly is tried again."""
        return jnp.sqrt(self.squares / jnp.maximum(self.count, 1) * jnp.log1p(round))


@component
class RidgeState:
    fit: LeastSquares
    residuals: Residuals | None


@component
class Ridge(Regressor):
    """The penalty is reg ‖sizes · (θ − θ₀)‖², so the sizes and θ₀ add no work to a round."""

    name = "ridge"

    beta: Array
    reg: Array
    is_scaled: bool = static(default=False)
    is_optimistic: bool = static(default=False)
    learns_noise: bool = derived(False, is_static=True)

    def _penalties(self, task: Task) -> Array:
        """The square root of the penalty on each coefficient."""
        return jnp.sqrt(self.reg) * (feature_sizes(task) if self.is_scaled else 1.0)

    def _start(self, task: Task) -> Array:
        if not self.is_optimistic:
            return jnp.zeros((task.n_targets, task.n_features))
        return jnp.outer(starting_point(task, None), starting_coefficients(task))

    def init(self, task: Task, draws: Draws) -> RidgeState:
        fit = LeastSquares.of(jnp.eye(task.n_features) / self._penalties(task), self._start(task))
        residuals = Residuals(jnp.zeros(()), jnp.zeros(()))
        return RidgeState(fit, residuals if self.learns_noise and task.has_reward else None)

    def predict(self, task: Task, state: RidgeState, observation: Observation) -> Estimate:
        radius = self.beta * task.scales
        if state.residuals is not None:  # wider bounds on costs would only drain the budget
            own = task.scales[0] * state.residuals.radius(observation.round)
            radius = jnp.maximum(radius, own * is_reward(task))
        return state.fit.estimate(observation.features, radius, task.ranges)

    def update(self, task: Task, state: RidgeState, sample: Sample) -> RidgeState:
        share = influence(task, sample.features) if self.is_scaled else 1.0
        features, values = share * sample.weight * sample.features, share * sample.values
        fit, errors = state.fit.absorb_and_score(features, values)
        if (before := state.residuals) is None:
            return RidgeState(fit, None)
        square = jnp.where(sample.weight > 0, errors[0] / task.scales[0], 0.0) ** 2
        return RidgeState(fit, Residuals(before.squares + square, before.count + sample.weight))

    def forget(self, task: Task, state: RidgeState, kept: Array, round: Array) -> RidgeState:
        penalty = self._penalties(task) * restored(task.n_features, kept, round)
        weaker = replace(state.fit, root=state.fit.root.over(jnp.sqrt(kept)))
        residuals = jax.tree.map(lambda x: kept * x, state.residuals)
        return RidgeState(weaker.absorb(penalty, self._start(task) @ penalty), residuals)


@component
class SelfNormalised:
    delta: Array
    noise: Array
    norm: Array

    def radius(self, log_det: Array, reg: Array, n_targets: int) -> Array:
        """σ √(2 ln(M/δ) + ln det(V/reg)) + √reg ‖θ‖, with δ shared among the M targets."""
        spread = jnp.sqrt(2 * jnp.log(n_targets / self.delta) + log_det)
        return jnp.broadcast_to(self.noise * spread + jnp.sqrt(reg) * self.norm, n_targets)


Fit = tuple[LeastSquares, Sum]


@component
class SelfNormalisedRidge(Regressor):
    """Its state also holds ln det(V/reg), which each example raises by ln(1 + xᵀV⁻¹x)."""

    name = "ridge"

    bound: SelfNormalised
    reg: Array

    def check(self, task: Task) -> None:
        super().check(task)
        check_per_target("noise", self.bound.noise, task)
        check_per_target("norm", self.bound.norm, task)

    def for_targets(self, rows: slice, n_targets: int) -> Oracle:
        delta = self.bound.delta * len(range(n_targets)[rows]) / n_targets
        noise, norm = of_targets(self.bound.noise, rows), of_targets(self.bound.norm, rows)
        return replace(self, bound=SelfNormalised(delta, noise, norm))

    def init(self, task: Task, draws: Draws) -> Fit:
        zero = jnp.zeros(())
        return LeastSquares.prior(task.n_features, task.n_targets, self.reg), Sum(zero, zero)

    def predict(self, task: Task, state: Fit, observation: Observation) -> Estimate:
        radius = self.bound.radius(state[1].value, self.reg, task.n_targets)
        return state[0].estimate(observation.features, radius, task.ranges)

    def update(self, task: Task, state: Fit, sample: Sample) -> Fit:
        (fit, log_det), features = state, sample.weight * sample.features
        growth = jnp.log1p(fit.norms(features[None])[0] ** 2)
        return fit.absorb(features, sample.values), (log_det + growth)


@factory
def self_normalised(*, noise: Any, norm: Any, delta: float = 0.05) -> SelfNormalised:
    """The radius of Abbasi-Yadkori et al. 2011, for `ridge(radius=...)`.

    If means are linear, all bounds hold in all rounds with probability 1 − delta. That makes
    them far too wide for small budgets.

    Args:
        noise: The noise's sub-Gaussian scale: one number, or one per target.
        norm: A bound on the length of the true coefficients; likewise.
        delta: The chance that any bound fails.
    """
    return SelfNormalised(
        checks.number("delta", delta, above=0, at_most=1),
        checks.array("noise", noise, at_least=0),
        checks.array("norm", norm, at_least=0),
    )


@factory
def ridge(
    *,
    beta: float | None = None,
    reg: float = 1.0,
    radius: SelfNormalised | None = None,
    prior: Any = None,
    memory: float | None = None,
    units: str = "ranges",
) -> Oracle:
    """θ̂·x ± beta · scale · √(xᵀ(reg·I + Σxxᵀ)⁻¹x), clipped to the range.

    There is no intercept. All targets share one matrix. `ridge(units="raw", prior=0)` is the
    textbook estimator.

    Args:
        beta: The width, as a share of each target's scale. 0 is valid. By default it is 0.3, and
            unless the units are raw, the reward's beta · scale is at least σ̂ √ln(1 + t) in round
            t, where σ̂ is the estimated standard deviation of the noise.
        reg: The penalty on ‖θ‖², for features in these `units`.
        radius: From `self_normalised`; it replaces beta · scale. Its theorem is about the textbook
            estimator, so features are then not rescaled, and θ by default starts at zero.
        prior: By default θ starts where it predicts the most reward and the least costs, so that
            every arm is tried; or at half of that, in features that are not specific to one arm. Or
            give a point of each range, from 0 (low) to 1 (high), as one number or one per target.
            The model is then that point + θ·x, which suits features that can express a constant. In
            raw units, the number 0 gives the textbook's start at zero, whatever the range.
        memory: An example this many rounds old counts 1/e as much. The penalty does not fade.
        units: `"ranges"` brings the features to one size and a norm of at most 1, and limits the
            influence of a far outlier. `"raw"` takes them as given.
    """
    penalty, is_scaled = checks.number("reg", reg, above=0), checks.is_scaled(units)
    oracle: Oracle
    if radius is None:
        width = checks.number("beta", BETA if beta is None else beta, at_least=0)
        learns_noise = beta is None and is_scaled
        oracle = Ridge(width, penalty, is_scaled, prior is None, learns_noise=learns_noise)
        oracle = oracle if memory is None else forgetting(oracle, memory)
    elif memory is not None:
        raise ValueError("memory cannot go with radius, whose bound is for means that stay fixed")
    else:
        bound = checks.kind("radius", radius, SelfNormalised, "self_normalised(noise=0.1, norm=1)")
        oracle = SelfNormalisedRidge(bound, penalty)
    point = None if is_textbook(prior) and not is_scaled else checked_prior(prior)
    return oracle if point is None else AroundPrior(oracle, point)
