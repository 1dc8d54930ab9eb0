"""The best mix of plans over one period, or over several that carry over. Float64 must be on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.lp import solver
from cbwk_jax.lp.general import LinearProgram, optimum
from cbwk_jax.types import Spec

# Maps each period's weights on reward and costs `[P, 1 + K]` to its best plan `[P, 1 + K, S]`.
PlanAt = Callable[[Array], Array]
_GAP, _CONSTRAINED_GAP, _OVERDRAFT = 1e-5, 1e-6, 1e-4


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
