"""The best mix of a few known plans within the budgets, by the simplex method.

A plan is a row: its gain, then its use of each resource as a share of the budget. The program is
max Σ w·gain over w ≥ 0, with Σ w·use ≤ 1 for each resource and Σ w = 1.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core.arrays import select
from cbwk_jax.types import component

_PLANS_PER_ROW = 6
_NOISE = 1e-12  # the rounding error of a sum, relative to the sizes of its terms


def _pivot(inverse: Array, direction: Array, row: Array) -> Array:
    """The basis's inverse, once a column that it maps to `direction` has replaced this row's."""
    scaled = inverse[row] / direction[row]
    is_row = jnp.arange(len(inverse))[:, None] == row
    return jnp.where(is_row, scaled, inverse - direction[:, None] * scaled)


def _invert(matrix: Array) -> Array:
    """Invert by Gauss-Jordan elimination, pivoting each column on its largest unused row."""

    def eliminate(carry: Any, column: Array) -> tuple[Any, Array]:
        inverse, free = carry
        direction = inverse @ column
        row = jnp.where(free, jnp.abs(direction), -1.0).argmax()
        return (_pivot(inverse, direction, row), free & (jnp.arange(len(free)) != row)), row

    start = jnp.eye(len(matrix)), jnp.ones(len(matrix), bool)
    (inverse, _), rows = lax.scan(eliminate, start, matrix.T)
    return inverse[rows]


def _refined(matrix: Array, inverse: Array, target: Array) -> Array:
    """Solve matrix·x = target. The second step recovers entries far smaller than the rest."""
    x = inverse @ target
    return x + inverse @ (target - matrix @ x)


@component
class Mix:
    """The first K `plans` are slack variables, and the next is known to be affordable.

    Plans may carry further numbers after their uses. Those are only averaged.
    """

    plans: Array
    basis: Array
    prices: Array
    average: Array

    @staticmethod
    def of(affordable: Array, k: int) -> Mix:
        known = jnp.tile(affordable, (1 + _PLANS_PER_ROW * (k + 1), 1))
        plans = jnp.concatenate([jnp.eye(k, len(affordable), 1), known])
        return Mix(plans, jnp.arange(k + 1), jnp.zeros(k), affordable)

    @property
    def gains(self) -> Array:
        return self.plans[:, 0]

    @property
    def columns(self) -> Array:
        k, n = len(self.prices), len(self.plans)
        return jnp.column_stack([self.plans[:, 1 : 1 + k], jnp.arange(n) >= k])

    @property
    def weights(self) -> Array:
        """The share of each plan of the basis."""
        k, matrix = len(self.prices), self.columns[self.basis].T
        weights = _refined(matrix, _invert(matrix), jnp.ones(k + 1))
        return jnp.where((self.basis >= k) & (weights > 0), weights, 0.0)

    def in_basis(self, basis: Array) -> Array:
        return (jnp.arange(len(self.plans))[:, None] == basis).any(axis=1)

    def including(self, plan: Array) -> Mix:
        """The best mix once `plan` has replaced the one that is worth least at these prices."""
        k, places = len(self.prices), jnp.arange(len(self.plans))
        worth = self.gains - self.plans[:, 1 : 1 + k] @ self.prices
        worth = jnp.where((self.plans == self.plans[k]).all(axis=1), -jnp.inf, worth)  # unused
        least = jnp.where(self.in_basis(self.basis) | (places <= k), jnp.inf, worth).argmin()
        grown = replace(self, plans=self.plans.at[least].set(plan))
        solved = grown._solved()
        # Rounding can make a basis singular. The plans are still good, so start again from them.
        is_valid = jnp.isfinite(solved.prices.sum() + solved.average.sum())
        return select(is_valid, solved, replace(grown, basis=jnp.arange(k + 1)))

    def _solved(self) -> Mix:
        k, gains, columns = len(self.prices), self.gains, self.columns

        def priced(basis: Array, inverse: Array, n_pivots: Array | int) -> Any:
            duals = _refined(columns[basis], inverse.T, gains[basis])
            size = jnp.abs(gains) + jnp.abs(columns) @ jnp.abs(duals)
            merit = (gains - columns @ duals) / jnp.where(size > 0, size, 1.0)
            weights = jnp.maximum(_refined(columns[basis].T, inverse, jnp.ones(k + 1)), 0.0)
            return (
                basis,
                inverse,
                n_pivots,
                duals,
                weights,
                jnp.where(self.in_basis(basis), 0, merit),
            )

        def exchange(carry: Any) -> Any:
            basis, inverse, n_pivots, _, weights, merit = carry
            entering = merit.argmax()
            matrix = columns[basis].T
            direction = _refined(matrix, inverse, columns[entering])
            shrinks = direction > _NOISE * (jnp.abs(inverse) @ (jnp.abs(matrix) @ abs(direction)))
            row = jnp.where(shrinks, weights / direction, jnp.inf).argmin()
            return priced(
                basis.at[row].set(entering), _pivot(inverse, direction, row), n_pivots + 1
            )

        basis, _, _, duals, weights, _ = lax.while_loop(
            lambda carry: (carry[-1].max() > _NOISE) & (carry[2] < 10 * (k + 1)),
            exchange,
            priced(self.basis, _invert(columns[self.basis].T), 0),
        )
        weights = jnp.where(basis >= k, weights, 0.0)
        average = self._made_affordable(weights @ self.plans[basis] / weights.sum())
        return Mix(self.plans, basis, jnp.maximum(duals[:k], 0.0), average)

    def _made_affordable(self, plan: Array) -> Array:
        """Mix in the affordable plan if need be, so that a failed solve cannot overstate gain."""
        k = len(self.prices)
        safe = self.plans[k]
        use, safe_use = plan[1 : 1 + k], safe[1 : 1 + k]
        share = jnp.where(use > 1 + _NOISE, (1 - safe_use) / (use - safe_use), 1.0).min()
        return share * plan + (1 - share) * safe
