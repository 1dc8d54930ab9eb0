"""From a world's demand to the solver's arrays, and the program of a world that changes.

There the benchmark picks a stopping round in each period, and may mix plans that stop at different
ones. For one period, its value is the least over λ ≥ 0 of λ·B + max_τ Σ_{t<τ} E max_a (r − λ·c).
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax._arrays import total
from cbwk_jax._changing import Demand
from cbwk_jax._float64 import in_float64
from cbwk_jax.benchmarks import solver


def with_stand_ins(means: Array, available: Array | None) -> Array:
    """`[1 + K, A]`, where an available action stands in for those that are not; 0 if none is."""
    if available is None:
        return means
    is_first = available & (jnp.arange(len(available)) == available.argmax())
    return jnp.where(available, means, jnp.where(is_first, means, 0.0).sum(axis=1, keepdims=True))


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


def _steps(pieces: list[Demand], starts: np.ndarray, may_pass: bool) -> tuple[Array, np.ndarray]:
    """Runs of rounds that a stop would not split: their expected visits `[S, X]`, and their starts.

    A benchmark that may pass has no need to stop.
    """
    cuts: list[Any] = [starts]
    for piece in [] if may_pass else pieces:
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
    """The reward and costs of the best arms by worth·means, up to the best stopping round.

    `visits` are `[S, X]`; or `[X]`, if each context is one step.
    """
    chosen = solver.best_means(means, worth)
    steps = chosen * visits if visits.ndim == 1 else (chosen[:, None] * visits).sum(axis=2)
    if may_stop:
        gains = jnp.pad((worth @ steps).cumsum(), (1, 0))
        steps = jnp.where(jnp.arange(steps.shape[1]) < gains.argmax(), steps, 0.0)
    return steps.sum(axis=1)


def _apart(means: Array, visits: Array, budgets: Array, may_stop: bool) -> Array:
    """One period, with its own budgets."""
    unit = jnp.append(1.0, budgets)

    def respond(prices: Array) -> Array:
        return period_plan(means, visits, jnp.append(1.0, -prices) / unit, may_stop) / unit

    return solver.certified(respond, len(budgets))


def _carried(means: Array, visits: Array, budgets: Array, may_stop: bool) -> Array:
    """All periods, of which the first i may spend i times a period's budgets."""
    caps = jnp.arange(1, len(visits) + 1)[:, None] * budgets
    plan = jax.vmap(partial(period_plan, may_stop=may_stop), (0 if means.ndim == 4 else None, 0, 0))

    def respond(prices: Array) -> Array:
        # A unit spent in one period counts against that period's cap and all later ones.
        charged = lax.cumsum(prices.reshape(caps.shape) / caps, reverse=True)
        plans = plan(means, visits, jnp.pad(-charged, ((0, 0), (1, 0)), constant_values=1.0))
        return jnp.append(plans[:, 0].sum(), plans[:, 1:].cumsum(axis=0) / caps)

    return solver.certified(respond, caps.size)


def changing_value(
    pieces: list[Demand], budgets: Array, starts: np.ndarray, carry_over: bool, may_pass: bool
) -> Array:
    """The most that can be expected over the periods that begin at `starts`."""
    means = action_means(pieces, may_pass)
    if all(piece.weights is None for piece in pieces):
        rounds, is_real = _by_period(np.arange(starts[-1]), starts)
        means, visits = jnp.moveaxis(means[..., rounds], 2, 0), jnp.asarray(is_real, float)
    else:
        visits, step_starts = _steps(pieces, starts, may_pass)
        steps, is_real = _by_period(step_starts, starts)
        visits = visits[steps] * is_real[..., None]

    def solve(means: Array, visits: Array, budgets: Array) -> Array:
        each = budgets.astype(jnp.float64) / len(visits)
        if carry_over:
            return _carried(means, visits, each, not may_pass)

        def one(i: Array) -> Array:
            return _apart(means[i] if means.ndim == 4 else means, visits[i], each, not may_pass)

        return lax.map(one, jnp.arange(len(visits), dtype=jnp.int32)).sum()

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
