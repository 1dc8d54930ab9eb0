"""Ridge regression with an elliptical width."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax import _checks
from cbwk_jax._arrays import Sum
from cbwk_jax._stepwise import Separable
from cbwk_jax.draws import Draws
from cbwk_jax.oracles._forgetting import Fading, checked_memory, restored, with_memory
from cbwk_jax.oracles._least_squares import LeastSquares, need_features
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, State, Task, component


def check_per_target(name: str, value: Array, task: Task) -> None:
    if value.shape not in ((), (task.n_targets,)):
        raise ValueError(
            f"{name} must be one number or one for each of the oracle's "
            f"{task.n_targets} target(s), got shape {list(value.shape)}"
        )


def _own(value: Array, rows: slice) -> Array:
    """Of one number, or of one for each target."""
    return value[rows] if value.ndim else value


@component
class Ridge(Fading):
    with_shared_context = "split"

    beta: Array
    reg: Array

    def check(self, task: Task) -> None:
        need_features("ridge", task)

    def init(self, task: Task, draws: Draws) -> LeastSquares:
        return LeastSquares.prior(task.n_features, task.n_targets, self.reg)

    def predict(self, task: Task, state: LeastSquares, observation: Observation) -> Estimate:
        return state.estimate(observation.features, self.beta * task.span, task.ranges)

    def update(self, task: Task, state: LeastSquares, sample: Sample) -> LeastSquares:
        return state.absorb(sample.weight * sample.features, sample.values)

    def faded(self, task: Task, state: LeastSquares, kept: Array, turn: Array) -> LeastSquares:
        penalty = jnp.sqrt(self.reg) * restored(task.n_features, kept, turn)
        weaker = replace(state, root=state.root / jnp.sqrt(kept))
        return weaker.absorb(penalty, jnp.zeros(task.n_targets))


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
class SelfNormalisedRidge(Separable):
    """Its state also holds ln det(V/reg), which each example raises by ln(1 + xᵀV⁻¹x)."""

    with_shared_context = "split"

    bound: SelfNormalised
    reg: Array

    def check(self, task: Task) -> None:
        need_features("ridge", task)
        check_per_target("noise", self.bound.noise, task)
        check_per_target("norm", self.bound.norm, task)

    def for_targets(self, rows: slice, n_targets: int) -> Separable:
        delta = self.bound.delta * len(range(n_targets)[rows]) / n_targets
        noise, norm = _own(self.bound.noise, rows), _own(self.bound.norm, rows)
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
        return fit.absorb(features, sample.values), log_det.plus(growth)


@component
class AroundPrior(Separable):
    """Ridge on each target's distance from a point of its range, so that it shrinks to there."""

    with_shared_context = "split"

    ridge: Separable
    prior: Array

    @property
    def forgets(self) -> bool:  # type: ignore[override]
        return self.ridge.forgets

    def for_targets(self, rows: slice, n_targets: int) -> Separable:
        return AroundPrior(self.ridge.for_targets(rows, n_targets), _own(self.prior, rows))

    def _origin(self, task: Task) -> Array:
        return task.ranges[:, 0] + self.prior * (task.ranges[:, 1] - task.ranges[:, 0])

    def _shifted(self, task: Task) -> Task:
        return replace(task, ranges=task.ranges - self._origin(task)[:, None])

    def check(self, task: Task) -> None:
        check_per_target("prior", self.prior, task)
        self.ridge.check(task)

    def init(self, task: Task, draws: Draws) -> State:
        return self.ridge.init(self._shifted(task), draws)

    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        estimate = self.ridge.predict(self._shifted(task), state, observation)
        return jax.tree.map(lambda values: values + self._origin(task)[:, None], estimate)

    def update(self, task: Task, state: State, sample: Sample) -> State:
        sample = replace(sample, values=sample.values - self._origin(task))
        return self.ridge.update(self._shifted(task), state, sample)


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
        _checks.number("delta", delta, above=0, at_most=1),
        _checks.array("noise", noise, at_least=0),
        _checks.array("norm", norm, at_least=0),
    )


def ridge(
    *,
    beta: float = 0.3,
    reg: float = 1.0,
    radius: SelfNormalised | None = None,
    prior: Any = None,
    memory: float | None = None,
) -> Oracle:
    """θ̂·x ± beta · range · √(xᵀ(reg·I + Σxxᵀ)⁻¹x), clipped to the range.

    Features are taken as given, with no intercept or scaling. All targets share one matrix.

    Args:
        beta: The width, as a share of each target's range. 0 is valid.
        reg: The penalty on ‖θ‖².
        radius: From `self_normalised`, to stand in place of beta · range.
        prior: Where in its range each target starts, from 0 (low) to 1 (high): one number, or one
            per target. By default all start at zero, so an arm with features of its own may never
            be tried. `[1, 0]` is optimistic about a reward and one cost. The model becomes that
            point + θ·x, so the features should be able to express a constant.
        memory: In rounds: an example so old counts 1/e as much as a new one. The penalty stays.
    """
    penalty = _checks.number("reg", reg, above=0)
    oracle: Separable
    if radius is None:
        oracle = Ridge(_checks.number("beta", beta, at_least=0), penalty)
        oracle = with_memory(oracle, checked_memory(memory))
    elif memory is not None:
        raise ValueError("memory cannot go with radius, whose bound is for means that stay fixed")
    else:
        bound = _checks.kind("radius", radius, SelfNormalised, "self_normalised(noise=0.1, norm=1)")
        oracle = SelfNormalisedRidge(bound, penalty)
    if prior is None:
        return oracle
    return AroundPrior(oracle, _checks.array("prior", prior, at_least=0, at_most=1))
