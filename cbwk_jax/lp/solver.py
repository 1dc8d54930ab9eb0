"""The fluid programs (AUPD, eq. 2-4 and assumption 3), by column generation in float64.

One pass over the means gives the best plan at some prices, and with it an upper bound. The best
mix of the plans so far is affordable, so it gives a lower bound, and it sets the next prices.
Both bounds are valid even if rounding spoiled the steps that led to them.

Means are `[A, 1 + K, X]`, and `weights` `[X]` are the contexts' probabilities.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core.float64 import in_float64
from cbwk_jax.lp.mixtures import Mix
from cbwk_jax.types import Spec

_GAP, _WORST_GAP, _MARGIN_GAP = 1e-5, 1e-4, 1e-7
_ROUNDING = 1e-6  # what float32 may have added to a cost that equals its budget
_NUDGE = 1 + 1e-14  # lifts prices off a tie, where rounding would decide the bound


class Bounds(NamedTuple):
    """An affordable `plan`, whose first number is its gain, and a bound on every plan's gain."""

    plan: Array
    upper: Array

    def is_within(self, gap: float) -> Array:
        return self.upper - self.plan[0] <= gap * jnp.minimum(abs(self.upper), abs(self.plan[0]))

    @property
    def value(self) -> Array:
        """The upper bound, or NaN if the gap did not close, so that no loose value is reported."""
        return jnp.where(self.is_within(_WORST_GAP), self.upper, jnp.nan)


def next_to_nothing(spec: Spec) -> Array:
    """Tiny rates to replace 0, since uses divide by them. Signed costs need more room to cancel."""
    return jnp.where(spec.ranges[1:, 0] < 0, 1e-10, 1e-18) * spec.scales[1:]


def with_stand_ins(means: Array, available: Array | None) -> Array:
    """`[1 + K, A]`: unavailable actions get the first available one's means, or 0 if none is."""
    if available is None:
        return means
    is_first = available & (jnp.arange(len(available)) == available.argmax())
    return jnp.where(available, means, jnp.where(is_first, means, 0.0).sum(axis=1, keepdims=True))


def best_arms(means: Array, worth: Array) -> Array:
    """argmax_a worth·means in each context, `[X]`."""

    def consider(best: tuple[Array, Array], arm: tuple[Array, Array]) -> tuple[Any, None]:
        score = (worth[:, None] * arm[1]).sum(axis=0)
        return (jnp.where(score > best[1], arm[0], best[0]), jnp.maximum(score, best[1])), None

    start = jnp.zeros(means.shape[2], jnp.int32), jnp.full(means.shape[2], -jnp.inf)
    return lax.scan(consider, start, (jnp.arange(len(means), dtype=jnp.int32), means))[0][0]


def best_means(means: Array, worth: Array) -> Array:
    """The rewards and costs of the `best_arms`, `[1 + K, X]`."""
    arms = best_arms(means, worth)
    return jnp.take_along_axis(means, arms[None, None], 0, "promise_in_bounds")[0]


def _dual_bound(plans: Array, prices: Array) -> Array:
    """Σμ + max (gain − μ·use), which bounds all plans if the best at these prices is among them."""
    return prices.sum() + (plans[:, 0] - plans[:, 1 : 1 + len(prices)] @ prices).max()


def search(
    respond: Callable[[Array], Array], affordable: Array, k: int, gap: float
) -> tuple[Bounds, Mix, Array]:
    """Maximise over mixes of `affordable` and the plans that `respond` gives for prices `[k]`.

    It returns the bounds, the last mix, and the prices that gave the upper bound.
    """
    # The mix's dual prices oscillate, especially with many resources. Moving them towards the
    # best prices so far (Wentges's smoothing) saves most of the passes.
    steadiness = min(0.1 * k, 0.7)

    def step(carry: Any) -> Any:
        best, mix, centre, moved, passes = carry
        prices = _NUDGE * (mix.prices + steadiness * moved * (centre - mix.prices))
        plan = respond(prices)
        upper, after = _dual_bound(jnp.stack([plan, affordable]), prices), mix.including(plan)
        centre = jnp.where(upper < best.upper, prices, centre)
        better = jnp.where(after.average[0] > best.plan[0], after.average, best.plan)
        moved = (after.basis != mix.basis).any()
        return Bounds(better, jnp.fmin(upper, best.upper)), after, centre, moved, passes + 1

    def is_open(carry: Any) -> Array:
        return ~carry[0].is_within(gap) & (carry[-1] < 200 + 100 * k)

    start = Bounds(affordable, jnp.array(jnp.inf)), Mix.of(affordable, k), jnp.zeros(k), False, 0
    return lax.while_loop(is_open, step, start)[:3]


def best_plan(
    means: Array, weights: Array, rate: Array, prices: Array, greed: float = 1.0
) -> Array:
    """Reward, then each cost over its budget, for the best arms by greed · r − μ·c/b."""
    unit = jnp.append(1.0, rate)
    return (best_means(means, jnp.append(greed, -prices) / unit) * weights).sum(axis=1) / unit


def _thriftiest_plan(means: Array, weights: Array, rate: Array) -> Array:
    """The plan whose largest use of a budget is least; NaN if that could not be certified.

    Once all uses are raised by a constant, it is the plan that is affordable for the most rounds.
    """
    k = len(rate)
    raised = 1 - ((means[:, 1:].min(axis=0) * weights).sum(axis=1) / rate).max()

    def respond(prices: Array) -> Array:
        plan = best_plan(means, weights, rate, prices, greed=0.0)
        return jnp.concatenate([jnp.ones(1), plan[1:] + raised, plan])

    found = search(respond, jnp.zeros(2 * k + 2), k, _MARGIN_GAP)[0]
    return jnp.where(found.is_within(_GAP), found.plan[1 + k :] / found.plan[0], jnp.nan)


def fluid_bounds(means: Array, weights: Array, rate: Array, allow_stop: bool) -> Bounds:
    """Call it with float64 on. `upper` is NaN where the paper's program is infeasible."""
    k = len(rate)
    if allow_stop:
        return search(partial(best_plan, means, weights, rate), jnp.zeros(1 + k), k, _GAP)[0]
    thrifty = _thriftiest_plan(means, weights, rate)
    stretch = jnp.maximum(_NUDGE * thrifty[1:].max(), 1.0)
    respond = partial(best_plan, means, weights, stretch * rate)
    found = search(respond, thrifty.at[1:].divide(stretch), k, _GAP)[0]
    return Bounds(found.plan, jnp.where(stretch <= 1 + _ROUNDING, found.upper, jnp.nan))


def exactly(weights: Array, rate: Array) -> tuple[Array, Array]:
    """Normalised weights and the rate in float64. Wider means would slow every pass down."""
    weights = weights.astype(jnp.float64)
    return weights / weights.sum(), rate.astype(jnp.float64)


def fluid_rate(means: Array, weights: Array, rate: Array, allow_stop: bool) -> Array:
    """ν = min over λ ≥ 0 of λ·b + [E_x max_a (r − λ·c)]⁺; without the [ ]⁺, the paper's ν*."""

    def solve(means: Array, weights: Array, rate: Array) -> Array:
        return fluid_bounds(means, *exactly(weights, rate), allow_stop).value

    return in_float64(solve, means, weights, rate)


def slater_margin(means: Array, weights: Array, rate: Array) -> Array:
    """δ = max over plans of min_k (1 − c_k/b_k)."""

    def solve(means: Array, weights: Array, rate: Array) -> Array:
        return 1 - _thriftiest_plan(means, *exactly(weights, rate))[1:].max()

    return in_float64(solve, means, weights, rate)
