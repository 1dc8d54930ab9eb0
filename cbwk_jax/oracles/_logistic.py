"""Logistic regression by regularised maximum likelihood."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.oracles._history import History, Refitting, checked_schedule, fold_chunks
from cbwk_jax.oracles._least_squares import LeastSquares
from cbwk_jax.oracles._prior import with_prior
from cbwk_jax.oracles._rescaled import rescaled
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, Task, component


def maximise_likelihood(
    start: Array, shares: Array, history: History, n_rows: Array, reg: Array
) -> Array:
    """argmin Σ cross-entropy(share, sigmoid(θ·x)) + reg ‖θ‖²/2, by damped Newton steps."""

    def newton(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        theta, _, steps = carry

        def add(sums: tuple[Array, Array], chunk: tuple[Array, ...]) -> tuple[Array, Array]:
            x, y, weight = chunk
            p = jax.nn.sigmoid(x @ theta)
            return sums[0] + (weight * (p - y)) @ x, sums[1] + (x.T * (weight * p * (1 - p))) @ x

        rows = (history.features, shares, history.weights**2)
        slope, curvature = fold_chunks(add, (reg * theta, reg * jnp.eye(len(theta))), rows, n_rows)
        step = jnp.linalg.solve(curvature, slope)
        # With no logit moving by more than `reach`, this damping always descends.
        reach = jnp.maximum(jnp.abs(history.weights * (history.features @ step)).max(), 1e-12)
        return theta - jnp.log1p(reach) / reach * step, reach, steps + 1

    def unsettled(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[1] > 1e-3) & (carry[2] < 50)

    return lax.while_loop(unsettled, newton, (start, jnp.ones(()), jnp.int32(0)))[0]


@component
class Fitted:
    history: History
    theta: Array
    design: LeastSquares


@component
class Logistic(Refitting):
    name = "logistic"

    beta: Array
    reg: Array
    widening: Array

    def init(self, task: Task, draws: Draws) -> Fitted:
        return Fitted(
            History.empty(task, self.refit_rounds(task.horizon)),
            jnp.zeros((task.n_targets, task.n_features)),
            LeastSquares.prior(task.n_features, 0, self.reg),
        )

    def predict(self, task: Task, state: Fitted, observation: Observation) -> Estimate:
        x, span = observation.features, task.scales[:, None]
        beta = self.beta * (1 + self.widening * jnp.log(observation.round + 1.0))
        means = task.usual_ranges[:, :1] + span * jax.nn.sigmoid(state.theta @ x.T)
        return Estimate.around(means, beta * span * state.design.norms(x), task.ranges)

    def update(self, task: Task, state: Fitted, sample: Sample) -> Fitted:
        design = state.design.absorb(sample.weight * sample.features, jnp.zeros(0))
        history = state.history.add(sample, self.refit_rounds(task.horizon))
        return Fitted(history, state.theta, design)

    def refit(self, task: Task, state: Fitted, rounds: Array) -> Fitted:
        shares = ((state.history.values - task.usual_ranges[:, 0]) / task.scales).T
        theta = lax.map(
            lambda one: maximise_likelihood(one[0], one[1], state.history, rounds, self.reg),
            (state.theta, shares),
        )
        return replace(state, theta=theta)


@factory
def logistic(
    *,
    beta: float = 0.3,
    reg: float = 1.0,
    widening: float = 0.0,
    first_refit: int = 16,
    growth: float = 1.1,
    prior: Any = None,
    units: str = "ranges",
) -> Oracle:
    """sigmoid(θ̂·x), stretched over the range, ± the same width as `ridge`.

    Observations may be 0 and 1, or anywhere in or near the range. There is no intercept.

    Args:
        beta: As in `ridge`.
        reg: The penalty is reg ‖θ‖²/2, so scikit-learn's C is 1/reg.
        widening: In round t the width is multiplied by 1 + widening · ln t.
        first_refit: The number of rounds before the first fit.
        growth: Refit whenever the rounds have grown by this factor.
        prior: As in `arm_mean`.
        units: As in `ridge`.
    """
    oracle = Logistic(
        *checked_schedule(first_refit, growth),
        checks.number("beta", beta, at_least=0),
        checks.number("reg", reg, above=0),
        checks.number("widening", widening, at_least=0),
    )
    return with_prior(rescaled(oracle, units), prior)
