"""LagrangeCBwLC (Slivkins et al. 2023): log-barrier sampling, with prices from Hedge."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.policies._shared.composed import composed
from cbwk_jax.policies._shared.hedge import Hedge
from cbwk_jax.policies._shared.scales import checked_step, units
from cbwk_jax.policies._square_cbwk import InverseGap, regression_error, scaled_gaps
from cbwk_jax.types import Oracle, Policy, Problem, Spec, component

_ETA = 4.0  # η = 2/ζ, for a Slater margin ζ that is taken to be ½


def log_barrier_weights(scores: Array, gamma: Array | float, available: Array | None) -> Array:
    """p = 1/(ν + γ·gap), with the ν in [1, A] at which the probabilities sum to 1."""
    gaps, nu = scaled_gaps(scores, gamma, available), jnp.ones(())
    for _ in range(6):  # Newton's method on 1/Σp, which is concave and nearly linear in ν
        weights = 1 / (nu + gaps)
        nu += (weights.sum() - 1) * weights.sum() / (weights * weights).sum()
    weights = 1 / (nu + gaps)
    return weights / weights.sum()


def lagrange_cbwlc_gamma(spec: Spec, horizon: int, share: Array) -> Array:
    """γ = (B/T) √(AT/((K + 2)U)) (Theorem 14, where time is a resource too). `share` is B/T."""
    errors = (spec.n_prices + 2) * regression_error(spec, horizon)
    return share * math.sqrt(spec.n_actions * horizon / errors)


@component
class LogBarrier(InverseGap):
    weights = staticmethod(log_barrier_weights)

    def published_gamma(self, problem: Problem, share: Array) -> Array:
        return lagrange_cbwlc_gamma(problem.spec, problem.horizon, jnp.minimum(share, 1.0))


@component
class LagrangeHedge(Hedge):
    """λ_k = w_k/b_k, since the paper scores r + Σ w_k (1 − c_k/b_k).

    Hedge's payoffs are then c_k/b_k − 1. All share one step size, which is divided by the widest of
    their ranges. With constraints, all prices are multiplied by η.
    """

    takes_constraints = True

    def radius(self, problem: Problem) -> Array:
        return units(problem, self.is_scaled)[0] / problem.rate * (_ETA if problem.n_soft else 1)

    def step_size(self, problem: Problem) -> Array:
        default = math.sqrt(8 * math.log(problem.spec.n_resources + 1) / problem.horizon)
        ranges = problem.spec.scales[1:]
        shares = problem.rate / ranges
        return (default if self.step is None else self.step) / ranges * (shares.min() / shares)


@factory
def lagrange_cbwlc(
    oracle: Oracle,
    *,
    gamma: float | None = None,
    step: float | None = None,
    as_published: bool = False,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """Slivkins et al. 2023: log-barrier sampling on r + Σ w_k (1 − c_k/b_k), w from Hedge.

    Args:
        oracle: As in `aupd`. Its bounds go unused.
        gamma: As in `square_cbwk`.
        step: Hedge's step size, for payoffs c_k/b_k − 1 divided by their widest range; by default
            √(8 ln(K + 1)/T).
        as_published: Take the default γ from the paper's Theorem 14, for a linear model's error
            d ln T. It is in proportion to B/T.
    """
    pacing = LagrangeHedge(checked_step(step), None, False, checks.is_scaled(units))
    greed = checks.optional_number("gamma", gamma, at_least=0)
    selection = LogBarrier(greed, pacing.is_scaled, as_published=bool(as_published))
    return composed(oracle, pacing, selection=selection, cost_oracle=cost_oracle, units=units)
