"""From a world's demand to the solver's arrays, and the program of a world that changes.

There the benchmark picks a stopping round in each period, and may mix plans that stop at different
ones. For one period, its value is the least over λ ≥ 0 of λ·B + max_τ Σ_{t<τ} E max_a (r − λ·c).
That holds budgets at the ends of periods alone, so `Solution` also says whether the plan keeps to
them on the way, which it may not where costs are negative.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.arrays import total
from cbwk_jax.core.float64 import in_float64
from cbwk_jax.lp import solver
from cbwk_jax.lp.solver import with_stand_ins
from cbwk_jax.types import Demand

_GAP, _PRICE_GAP, _OVERDRAFT = 1e-5, 1e-9, 1e-4


def action_means(pieces: list[Demand], may_pass: bool) -> Array:
    """`[action, 1 + K, X]` over all their contexts. If it `may_pass`, the last action is null."""

    def of(piece: Demand) -> Array:
        means = piece.means()
        if piece.env.spec.restricts_arms:
            means = jax.vmap(with_stand_ins)(means, piece.available())
        return means.transpose(2, 1, 0)

    return jnp.pad(
        jnp.concatenate([*map(of, pieces)], axis=2), ((0, int(may_pass)), (0, 0), (0, 0))
    )


def is_steady(pieces: list[Demand]) -> bool:
    return len(pieces) == 1 and pieces[0].weights is not None and pieces[0].weights.ndim == 1


def mean_weights(pieces: list[Demand]) -> Array:
    """`[X]`, in proportion to how often each context is expected over the whole horizon."""
    if is_steady(pieces):
        return pieces[0].weights  # type: ignore[return-value]
    horizon = pieces[-1].end
    return jnp.concatenate([piece.visits(0, horizon) for piece in pieces]) / horizon


def _steps(pieces: list[Demand], starts: np.ndarray) -> tuple[Array, np.ndarray]:
    """Runs of rounds that are alike: their expected visits `[S, X]`, and their starts."""
    cuts: list[Any] = [starts]
    for piece in pieces:
        cuts.append([piece.start] if is_steady([piece]) else np.arange(piece.start, piece.end))
    edges = np.unique(np.concatenate(cuts))

    def visits(piece: Demand) -> Array:
        if is_steady([piece]):
            return jax.vmap(piece.visits)(jnp.asarray(edges[:-1]), jnp.asarray(edges[1:]))
        weights = jnp.eye(piece.size) if piece.weights is None else piece.weights
        steps = edges.searchsorted(np.arange(piece.start, piece.end), "right") - 1
        return jax.ops.segment_sum(weights, steps, len(edges) - 1)

    return jnp.concatenate([*map(visits, pieces)], axis=1), edges[:-1]


def _by_period(step_starts: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The steps of each period as `[P, most]`, and which of them are not padding."""
    firsts = step_starts.searchsorted(starts)
    steps = firsts[:-1, None] + np.arange(np.diff(firsts).max())
    return np.minimum(steps, len(step_starts) - 1), steps < firsts[1:, None]


def period_plan(means: Array, visits: Array, worth: Array, may_stop: bool) -> Array:
    """Each step's reward and costs `[1 + K, S]`: the best arms by worth·means, up to the best stop.

    `visits` are `[S, X]`; or `[X]`, if each context is one step.
    """
    chosen = solver.best_means(means, worth)
    steps = chosen * visits if visits.ndim == 1 else (chosen[:, None] * visits).sum(axis=2)
    if may_stop:
        gains = jnp.pad((worth @ steps).cumsum(), (1, 0))
        steps = jnp.where(jnp.arange(steps.shape[1]) < gains.argmax(), steps, 0.0)
    return steps


def _best_mix(plan_at: Callable[[Array], Array], caps: Array) -> Array:
    """The value, whether it overdraws on the way, and then each step's reward, in one vector.

    `plan_at` gives `[P, 1 + K, S]` for prices like `caps` `[P, K]`, which hold the first i periods.
    """

    def respond(prices: Array) -> Array:
        plans = plan_at(prices.reshape(caps.shape) / caps).sum(axis=2)
        uses = (plans[:, 1:].cumsum(axis=0) / caps).ravel()
        return jnp.concatenate([plans[:, 0].sum()[None], uses, jnp.ones(1), prices])

    def add_rule(steps: Array, rule: tuple[Array, Array]) -> tuple[Array, None]:
        return steps + rule[0] * plan_at(rule[1].reshape(caps.shape) / caps), None

    k = caps.size
    bounds, mix, _ = solver.search(respond, jnp.zeros(2 * k + 2), k, _GAP)
    rules, like = mix.plans[mix.basis, 1 + k :], jax.eval_shape(plan_at, caps)
    steps = lax.scan(add_rule, jnp.zeros(like.shape), (mix.weights * rules[:, 0], rules[:, 1:]))[0]
    costs = steps[:, 1:]
    spent = costs.cumsum(axis=2) + (costs.sum(axis=2).cumsum(axis=0) - costs.sum(axis=2))[..., None]
    overdraws = (spent > (1 + _OVERDRAFT) * caps[..., None]).any() & (costs < 0).any()
    return jnp.concatenate([jnp.stack([bounds.value, overdraws]), steps[:, 0].ravel()])


def _apart(means: Array, visits: Array, budgets: Array, may_stop: bool) -> Array:
    """One period, with its own budgets."""

    def plan_at(prices: Array) -> Array:
        return period_plan(means, visits, jnp.append(1.0, -prices[0]), may_stop)[None]

    return _best_mix(plan_at, budgets[None])


def _carried(means: Array, visits: Array, budgets: Array, may_stop: bool) -> Array:
    """All periods, of which the first i may spend i times a period's budgets."""
    plan = jax.vmap(period_plan, (0 if means.ndim == 4 else None, 0, 0, None))

    def plan_at(prices: Array) -> Array:
        # A unit spent in one period counts against that period's cap and all later ones.
        charged = lax.cumsum(prices, reverse=True)
        worth = jnp.pad(-charged, ((0, 0), (1, 0)), constant_values=1.0)
        return plan(means, visits, worth, may_stop)

    return _best_mix(plan_at, jnp.arange(1, len(visits) + 1)[:, None] * budgets)


class Solution(NamedTuple):
    """The `value`, and the reward that its plan has earned by each of some rounds."""

    value: Array
    overdraws: Array
    path: Array | None


def changing_solution(
    pieces: list[Demand],
    budgets: Array,
    starts: np.ndarray,
    carry_over: bool,
    may_pass: bool,
    points: np.ndarray,
) -> Solution:
    """The most that can be expected over the periods that begin at `starts`."""
    means = action_means(pieces, may_pass)
    if all(piece.weights is None for piece in pieces):
        step_starts = np.arange(starts[-1])
        steps, is_real = _by_period(step_starts, starts)
        means, visits = jnp.moveaxis(means[..., steps], 2, 0), jnp.asarray(is_real, float)
    else:
        visits, step_starts = _steps(pieces, starts)
        steps, is_real = _by_period(step_starts, starts)
        visits = visits[steps] * is_real[..., None]
    edges = np.append(step_starts, starts[-1])
    whole = np.minimum(edges.searchsorted(points, "right") - 1, len(step_starts) - 1)
    part = (points - edges[whole]) / np.diff(edges)[whole]

    def solve(means: Array, visits: Array, budgets: Array) -> Array:
        each = budgets.astype(jnp.float64) / len(visits)

        def one(i: Array) -> Array:
            return _apart(means[i] if means.ndim == 4 else means, visits[i], each, not may_pass)

        if carry_over:
            found = _carried(means, visits, each, not may_pass)[None]
        else:
            found = lax.map(one, jnp.arange(len(visits), dtype=jnp.int32))
        value, overdrafts = found[:, :2].sum(axis=0)
        rewards = found[:, 2:].ravel()[np.flatnonzero(is_real)]
        path = rewards.cumsum()[whole] - (1 - part) * rewards[whole]
        # The value bounds the plan from above, by the solver's gap.
        path += (value - rewards.sum()) * points / starts[-1]
        return jnp.concatenate([jnp.stack([value, overdrafts]), path])

    found = in_float64(solve, means, visits, budgets)
    return Solution(found[0], found[1] > 0, found[2:])


def changing_prices(pieces: list[Demand], budgets: Array, may_pass: bool) -> Array:
    """λ `[K]`, for a changing world with one period."""
    means = action_means(pieces, may_pass)
    if all(piece.weights is None for piece in pieces):
        visits = jnp.ones(means.shape[2])
    else:
        visits = _steps(pieces, np.array([0, pieces[-1].end]))[0]

    def solve(means: Array, visits: Array, budgets: Array) -> Array:
        budgets, k = budgets.astype(jnp.float64), len(budgets)

        def respond(prices: Array) -> Array:
            plan = period_plan(means, visits, jnp.append(1.0, -prices / budgets), not may_pass)
            return plan.sum(axis=1) / jnp.append(1.0, budgets)

        bounds, _, prices = solver.search(respond, jnp.zeros(1 + k), k, _PRICE_GAP)
        return jnp.where(jnp.isnan(bounds.value), jnp.nan, prices / budgets)

    return in_float64(solve, means, visits, budgets)


def steady_value(
    means: Array, weights: Array, budgets: Array, starts: np.ndarray, carry_over: bool
) -> Array:
    """An even pace never runs ahead of what carries over. Otherwise periods have two lengths."""
    starts = starts[[0, -1]] if carry_over else starts
    lengths, counts = np.unique(np.diff(starts), return_counts=True)
    periods = len(starts) - 1
    return total(
        count * length * solver.fluid_rate(means, weights, budgets / (periods * length), True)
        for length, count in zip(lengths.tolist(), counts.tolist(), strict=True)
    )
