"""Turning a world's demand into the solver's arrays, and solving steady and changing worlds.

In a changing world the benchmark picks a stopping round in each period, and may mix plans that stop
at different rounds. For one period, its value is min over λ ≥ 0 of λ·B + max_τ Σ_{t<τ} E max_a (r −
λ·c). That enforces budgets only at the ends of periods. With negative costs a plan may overdraw on
the way, which `Solution` reports.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.arrays import total
from cbwk_jax.core.float64 import in_float64
from cbwk_jax.core.protocols.environment import is_steady
from cbwk_jax.engine.results import curve_rounds
from cbwk_jax.lp import solver
from cbwk_jax.lp.general import LinearProgram, for_programs, optimum
from cbwk_jax.lp.solver import with_stand_ins
from cbwk_jax.types import Demand, Spec

# Maps each period's weights on reward and costs `[P, 1 + K]` to its best plan `[P, 1 + K, S]`.
PlanAt = Callable[[Array], Array]
_GAP, _CONSTRAINED_GAP, _OVERDRAFT = 1e-5, 1e-6, 1e-4
_PRICE_GAP = 1e-9


def action_means(pieces: list[Demand], may_pass: bool, has_every_arm: bool = False) -> Array:
    """`[action, 1 + K, X]` over all pieces' contexts. With `may_pass`, a null action comes last."""
    extremes = [None if has_every_arm else piece.extreme_means() for piece in pieces]
    if len({None if x is None else x.shape[2] for x in extremes}) > 1:
        extremes = [None] * len(pieces)

    def of(piece: Demand, extreme: Array | None) -> Array:
        means = piece.means() if extreme is None else extreme
        if piece.env.spec.restricts_arms:
            means = jax.vmap(with_stand_ins)(means, piece.available())
        return means.transpose(2, 1, 0)

    return jnp.pad(
        jnp.concatenate([*map(of, pieces, extremes)], axis=2), ((0, int(may_pass)), (0, 0), (0, 0))
    )


def mean_weights(pieces: list[Demand]) -> Array:
    """`[X]`, in proportion to how often each context is expected over the whole horizon."""
    if is_steady(pieces):
        return pieces[0].weights  # type: ignore[return-value]
    horizon = pieces[-1].end
    return jnp.concatenate([piece.visits(0, horizon) for piece in pieces]) / horizon


def _steps(pieces: list[Demand], starts: np.ndarray) -> tuple[Array, np.ndarray]:
    """Split the rounds into steps of equal demand: their expected visits `[S, X]`, and starts."""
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


class Solution(NamedTuple):
    """The `value`, whether its plan `overdraws` on the way, and its gain by each curve round."""

    value: Array
    overdraws: Array
    path: Array | None


def changing_solution(
    spec: Spec,
    pieces: list[Demand],
    budgets: Array,
    starts: np.ndarray,
    carry_over: bool,
    may_pass: bool,
    may_stop: Array | bool,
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
    edges, points = np.append(step_starts, starts[-1]), curve_rounds(int(starts[-1]))
    whole = np.minimum(edges.searchsorted(points, "right") - 1, len(step_starts) - 1)
    part = (points - edges[whole]) / np.diff(edges)[whole]

    def solve(means: Array, visits: Array, budgets: Array, spec: Spec, stops: Array) -> Array:
        each, lengths = budgets.astype(jnp.float64) / len(visits), jnp.asarray(np.diff(starts))
        plan = partial(period_plan, may_stop=False if may_pass else stops)

        def one(i: Array) -> Array:
            own = means[i] if means.ndim == 4 else means, visits[i]
            return best_mix(spec, lambda worth: plan(*own, worth[0])[None], each, lengths[i][None])

        if carry_over:
            plans = partial(jax.vmap(plan, (0 if means.ndim == 4 else None, 0, 0)), means, visits)
            found = best_mix(spec, plans, each, lengths)[None]
        else:
            found = lax.map(one, jnp.arange(len(visits), dtype=jnp.int32))
        value, overdrafts = found[:, :2].sum(axis=0)
        rewards = found[:, 2:].ravel()[np.flatnonzero(is_real)]
        path = rewards.cumsum()[whole] - (1 - part) * rewards[whole]
        # The value bounds the plan from above, by the solver's gap.
        path += (value - rewards.sum()) * points / starts[-1]
        return jnp.concatenate([jnp.stack([value, overdrafts]), path])

    found = in_float64(solve, means, visits, budgets, for_programs(spec), may_stop)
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


def steady_value(means: Array, weights: Array, budgets: Array, starts: np.ndarray) -> Array:
    """The value of separate periods that begin at `starts`. They have up to two lengths."""
    lengths, counts = np.unique(np.diff(starts), return_counts=True)
    periods = len(starts) - 1
    return total(
        count * length * solver.fluid_rate(means, weights, budgets / (periods * length), True)
        for length, count in zip(lengths.tolist(), counts.tolist(), strict=True)
    )


def steady_constrained_value(
    spec: Spec, means: Array, weights: Array, budgets: Array, starts: np.ndarray, may_stop: Array
) -> Array:
    """`steady_value`, with the spec's constraints."""
    lengths, counts = np.unique(np.diff(starts), return_counts=True)

    def solve(means: Array, weights: Array, budgets: Array, spec: Spec, may_stop: Array) -> Array:
        weights, each = solver.exactly(weights, budgets)

        def one(length: Array) -> Array:
            def plan_at(worth: Array) -> Array:
                return period_plan(means, length * weights[None], worth[0], may_stop)[None]

            return best_mix(spec, plan_at, each / (len(starts) - 1), length[None])[0]

        return (counts * lax.map(one, jnp.asarray(lengths, float))).sum()

    return in_float64(solve, means, weights, budgets, for_programs(spec), may_stop)


# ---- The best mix of plans, over one period or several that carry over. Float64 must be on.


def period_plan(means: Array, visits: Array, worth: Array, may_stop: Array | bool) -> Array:
    """Each step's reward and costs `[1 + K, S]`: the best arms by worth·means, up to the best stop.

    `visits` are `[S, X]`; or `[X]`, if each context is one step.
    """
    chosen = solver.best_means(means, worth)
    steps = chosen * visits if visits.ndim == 1 else (chosen[:, None] * visits).sum(axis=2)
    if may_stop is not False:
        gains = jnp.pad((worth @ steps).cumsum(), (1, 0))
        steps = jnp.where(may_stop & (jnp.arange(steps.shape[1]) >= gains.argmax()), 0.0, steps)
    return steps


def _mixed(steps_at: Callable[[Array], Array], shares: Array, rules: Array) -> Array:
    def add_rule(steps: Array, rule: tuple[Array, Array]) -> tuple[Array, None]:
        return steps + rule[0] * steps_at(rule[1]), None

    none = jnp.zeros(jax.eval_shape(steps_at, rules[0]).shape)
    return lax.scan(add_rule, none, (shares, rules))[0]


def _within_budgets(plan_at: PlanAt, caps: Array) -> tuple[Array, Array]:
    def steps_at(prices: Array) -> Array:
        # A unit spent in one period counts against that period's cap and all later ones.
        charged = lax.cumsum(prices.reshape(caps.shape) / caps, reverse=True)
        return plan_at(jnp.pad(-charged, ((0, 0), (1, 0)), constant_values=1.0))

    def respond(prices: Array) -> Array:
        plans = steps_at(prices).sum(axis=2)
        uses = (plans[:, 1:].cumsum(axis=0) / caps).ravel()
        return jnp.concatenate([plans[:, 0].sum()[None], uses, jnp.ones(1), prices])

    k = caps.size
    bounds, mix, _ = solver.search(respond, jnp.zeros(2 * k + 2), k, _GAP)
    rules = mix.plans[mix.basis, 1 + k :]
    return bounds.value, _mixed(steps_at, mix.weights * rules[:, 0], rules[:, 1:])


def _over_periods(each: LinearProgram) -> LinearProgram:
    """Combine the programs of the first 1, ..., P periods into one over each period's totals."""
    p, m, n = each.rows.shape
    rows = (jnp.tri(p)[:, None, :, None] * each.rows[:, :, None, :]).reshape(p * m, p * n)
    objective, unit = each.objective.ravel(), each.objective_unit[-1]
    return LinearProgram(objective, unit, rows, each.limits.ravel(), each.units.ravel())


def _within_constraints(
    plan_at: PlanAt, caps: Array, spec: Spec, rounds: Array
) -> tuple[Array, Array]:
    program = _over_periods(jax.vmap(partial(LinearProgram.of, spec))(caps, rounds))

    def steps_at(worth: Array) -> Array:
        return plan_at(worth.reshape(len(caps), -1))

    found = optimum(program, lambda worth: steps_at(worth).sum(axis=2).ravel(), _CONSTRAINED_GAP)
    steps = _mixed(lambda prices: steps_at(program.worth(prices)), found.shares, found.prices)
    return jnp.where(found.is_feasible, found.value, -jnp.inf), steps


def best_mix(spec: Spec, plan_at: PlanAt, budgets: Array, lengths: Array) -> Array:
    """The objective, whether the plan overdraws on the way, and each step's gain, in one vector.

    The periods have these `lengths`, and the first i of them may spend i times the `budgets`. The
    objective is −∞ if no plan meets the constraints.
    """
    caps = jnp.arange(1, len(lengths) + 1)[:, None] * budgets
    if spec.constraints is None:
        value, steps = _within_budgets(plan_at, caps)
        gains = steps[:, 0]
    else:
        value, steps = _within_constraints(plan_at, caps, spec, lengths.cumsum().astype(float))
        gains = spec.constraints.gain(steps.swapaxes(0, 1))
    costs = steps[:, 1:]
    spent = costs.cumsum(axis=2) + (costs.sum(axis=2).cumsum(axis=0) - costs.sum(axis=2))[..., None]
    overdraws = (spent > (1 + _OVERDRAFT) * caps[..., None]).any() & (costs < 0).any()
    return jnp.concatenate([jnp.stack([value, overdraws]), gains.ravel()])
