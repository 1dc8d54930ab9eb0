"""A program with signed rows, in which doing nothing may be infeasible. Float64 must be on.

The solver's search starts from an artificial plan that meets every row at a huge loss (the big-M
method). The optimum keeps some of that plan only if no mix of real plans meets the rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.lp.solver import search
from cbwk_jax.types import Spec, span

_LOSS = 1e6  # times the objective's scale
_ROUNDING = 1e-6  # the artificial plan's share that rounding in float32 means can explain
_WORST_GAP, _NEAR_ZERO = 1e-4, 1e-9


def for_programs(spec: Spec) -> Spec:
    """A copy of the spec with only the arrays that a `LinearProgram` reads."""
    return Spec(spec.usual_ranges, spec.n_arms, spec.n_features, constraints=spec.constraints)


class LinearProgram(NamedTuple):
    """max objective·y over mixes of plans y, with rows·y ≤ limits. `units` are the rows' sizes."""

    objective: Array
    objective_unit: Array
    rows: Array
    limits: Array
    units: Array

    @staticmethod
    def of(
        spec: Spec, budgets: Array, rounds: Array | float, slack: Array | float = 0
    ) -> LinearProgram:
        """The program over the totals `[1 + K]` of `rounds` rounds. Budget rows come first."""
        spec, budgets = jax.tree.map(lambda x: jnp.asarray(x, jnp.float64), (spec, budgets))
        assert (constraints := spec.constraints)
        each = jnp.eye(1 + spec.n_resources)
        sizes = jnp.where(budgets > 0, budgets, rounds * spec.scales[1:])
        return LinearProgram(
            constraints.gain(each),
            rounds * spec.objective_scale,
            jnp.vstack([each[1:], constraints.uses(each)]),
            jnp.append(budgets, rounds * constraints.rates + slack),
            jnp.append(sizes, rounds * span(constraints.ranges(spec.usual_ranges))),
        )

    def worth(self, prices: Array) -> Array:
        """What a unit of each entry of y adds to the Lagrangian."""
        return self.objective - prices @ self.rows


class Optimum(NamedTuple):
    """The optimal mix: plan i is the best response to `prices[i]`, and has weight `shares[i]`.

    The `value` is NaN if it could not be certified. If the program is infeasible, the mix is one
    that comes closest.
    """

    value: Array
    is_feasible: Array
    shares: Array
    prices: Array
    duals: Array


def optimum(program: LinearProgram, best_plan: Callable[[Array], Array], gap: float) -> Optimum:
    """Solve to a relative `gap`. `best_plan(worth)` returns the plan y that maximises worth·y."""
    m, to_prices = len(program.limits), program.objective_unit / program.units

    def respond(duals: Array) -> Array:
        plan = best_plan(program.worth(duals * to_prices))
        gain = program.objective @ plan / program.objective_unit
        uses = 1 + (program.rows @ plan - program.limits) / program.units
        return jnp.concatenate([gain[None], uses, jnp.ones(1), duals])

    artificial = jnp.append(-_LOSS, jnp.zeros(2 * m + 1))
    bounds, mix, duals = search(respond, artificial, m, gap)
    plans = mix.plans[mix.basis]
    shares = mix.weights * plans[:, 1 + m]
    lacking = (mix.weights * (1 - plans[:, 1 + m])).sum()
    is_closed = bounds.is_within(_WORST_GAP) | (bounds.upper - bounds.plan[0] <= _NEAR_ZERO)
    value = jnp.where(is_closed, shares @ plans[:, 0] * program.objective_unit, jnp.nan)
    rules = shares / shares.sum(), plans[:, 2 + m :] * to_prices, duals * to_prices
    return Optimum(value, lacking <= _ROUNDING, *rules)
