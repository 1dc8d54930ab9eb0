"""Factorisations and solves, written in JAX for one matrix, as loops over its columns or rows."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax


def cholesky(a: Array) -> Array:
    """The lower factor, which is all NaN unless the matrix is positive definite, as with LAPACK."""
    rows = jnp.arange(len(a))

    def next_column(j: Array, factor: Array) -> Array:
        column = a[:, j] - factor @ factor[j]
        return factor.at[:, j].set(jnp.where(rows >= j, column / jnp.sqrt(column[j]), 0))

    factor = lax.fori_loop(0, len(a), next_column, jnp.zeros_like(a))
    return jnp.where((factor.diagonal() > 0).all(), factor, jnp.nan)


def lu(a: Array) -> tuple[Array, Array, Array]:
    """Both factors in one matrix, the row swapped in at each step, and the rows' final order."""
    rows, columns = (jnp.arange(n, dtype=jnp.int32) for n in a.shape)

    def eliminate(carry: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Array]:
        pivot = jnp.where(rows >= j, abs(carry[0][:, j]), -1).argmax().astype(jnp.int32)
        a, order = (x.at[jnp.stack([j, pivot])].set(x[jnp.stack([pivot, j])]) for x in carry)
        below = jnp.where(rows > j, a[:, j] / jnp.where(a[j, j] == 0, 1, a[j, j]), a[:, j])
        a -= jnp.where((rows[:, None] > j) & (columns > j), below[:, None] * a[j], 0)
        return (a.at[:, j].set(below), order), pivot

    (a, order), pivots = lax.scan(eliminate, (a, rows), rows[: min(a.shape)])
    return a, pivots, order


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    if transpose_a == left_side:
        a, lower = a.T, not lower
    b, rows = b if left_side else b.T, jnp.arange(len(a))

    def substitute(x: Array, i: Array) -> tuple[Array, None]:
        rest = b[i] - jnp.where(rows < i if lower else rows > i, a[i], 0) @ x
        return x.at[i].set(rest if unit_diagonal else rest / a[i, i]), None

    x, _ = lax.scan(substitute, jnp.zeros_like(b), rows, reverse=not lower)
    return x if left_side else x.T
