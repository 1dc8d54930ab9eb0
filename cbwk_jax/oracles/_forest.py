"""Gradient boosting of oblivious trees on squared error, from histograms.

All nodes of one level of an oblivious tree share a split, so a leaf's number is just its
answers to `depth` questions.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core.arrays import by_compiler, take, total
from cbwk_jax.oracles._history import fold_chunks, map_rows
from cbwk_jax.types import component, static


@component
class Forest:
    """`columns` and `thresholds` are `[trees, depth]`; `leaves` is `[trees, 2^depth]`."""

    base: Array
    columns: Array
    thresholds: Array
    leaves: Array

    def predict(self, features: Array) -> Array:
        """`[rows]` for features `[rows, d]`."""
        n_trees, depth = self.columns.shape
        right = take(features.T, self.columns) > self.thresholds[..., None]
        leaf = total(right[:, level].astype(jnp.int32) << level for level in range(depth))
        first_leaf = jnp.arange(n_trees, dtype=jnp.int32)[:, None] << depth
        return self.base + take(self.leaves.reshape(-1), first_leaf + leaf).sum(axis=0)


def quantile_edges(rows: Array, n_bins: int) -> Array:
    """Candidate thresholds `[n_bins − 1, d]` from a sample of rows."""
    ordered = lax.sort(rows.T, is_stable=False).T
    return ordered[jnp.arange(1, n_bins) * len(rows) // n_bins - 1]


def bin_numbers(edges: Array, features: Array) -> Array:
    """How many of its column's edges each of `features` `[column, row]` is above."""
    return total((features > edge[:, None]).astype(jnp.uint8) for edge in edges)


def _add_at(sums: Array, cells: Array, amounts: Array) -> Array:
    return sums.at[cells].add(amounts, mode="promise_in_bounds", wrap_negative_indices=False)


def _add_as_integers(sums: Array, cells: Array, amounts: Array) -> Array:
    """A GPU adds integers in one atomic step, and a complex number in a loop that retries."""
    zeros, parts = jnp.zeros(len(sums), jnp.int32), (amounts.real, amounts.imag)
    added = (_add_at(zeros, cells, x.astype(jnp.int32)).astype(x.dtype) for x in parts)
    return sums + lax.complex(*added)


def histograms(
    bins: Array, leaf: Array, amounts: Array, n_rows: Array, shape: tuple[int, int]
) -> Array:
    """`[bin, node, column]`: the sums of `amounts` in each cell, for `bins` `[column, row]`."""
    (n_bins, n_nodes), width = shape, len(bins)

    def add(sums: Array, chunk: tuple[Array, Array, Array]) -> Array:
        bins, leaf, amounts = chunk
        cells = (bins.T.astype(jnp.int32) * n_nodes + leaf[:, None]) * width + jnp.arange(width)
        return lax.platform_dependent(
            sums, cells, amounts[:, None], cpu=_add_at, default=_add_as_integers
        )

    empty = jnp.zeros(n_bins * n_nodes * width, amounts.dtype)
    sums = fold_chunks(add, empty, (bins, leaf, amounts), n_rows, axis=-1)
    return sums.reshape(n_bins, n_nodes, width)


def running_totals(histogram: Array) -> tuple[Array, Array]:
    """Cumulative sums and counts over the bins. They are whole numbers, and so exact."""

    def in_turn() -> tuple[Array, Array]:
        below = histogram.cumsum(axis=0)
        return below.real, below.imag

    def as_products() -> tuple[Array, Array]:
        below = jnp.tri(len(histogram))
        return jnp.tensordot(below, histogram.real, 1), jnp.tensordot(below, histogram.imag, 1)

    return by_compiler(kernel=in_turn, xla=as_products)


def split_gains(histogram: Array, l2: Array) -> Array:
    """`[edge, column]`: how much a split raises Σ over leaves of (Σ residual)²/(count + l2)."""
    sums, counts = running_totals(histogram)
    score = sums**2 / (counts + l2) + (sums[-1] - sums) ** 2 / (counts[-1] - counts + l2)
    score = score.sum(axis=1)
    return score[:-1] - score[-1]


def as_amounts(residuals: Array, used: Array) -> tuple[Array, Array]:
    """Residuals rounded to whole units, plus 1j for each used row; and the size of that unit.

    One complex addition then updates both a sum and a count, exactly and in any order.
    """
    unit = jnp.maximum(jnp.abs(residuals).sum(), 1e-20) * 2.0**-23
    return lax.complex(jnp.round(residuals / unit), used.astype(residuals.dtype)), unit


def shortlist(merit: Array, last_tried: Array, n: int) -> Array:
    """n columns: half with the best gains when last tried, half that have waited longest."""
    if n >= len(merit):
        return jnp.arange(len(merit), dtype=jnp.int32)
    best = lax.top_k(merit, n - n // 2)[1]
    return jnp.concatenate([best, lax.top_k((-last_tried).at[best].set(-jnp.inf), n // 2)[1]])


def grow_tree(
    bins: Array, amounts: Array, n_rows: Array, depth: int, n_bins: int, l2: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Edge and column per level, summed amounts per leaf, leaf per row, and gain per column."""
    leaf, merit = jnp.zeros(len(amounts), jnp.int32), jnp.zeros(len(bins))
    edges, columns = [], []
    for level in range(depth):
        histogram = histograms(bins, leaf, amounts, n_rows, (n_bins, 2**level))
        gains = split_gains(histogram, l2)
        best = gains.max(axis=0)
        column = best.argmax()
        edge = gains[:, column].argmax()
        leaf += (bins[column] > edge).astype(jnp.int32) << level
        merit = jnp.maximum(merit, best)
        edges.append(edge)
        columns.append(column)
    last, is_right = histogram[:, :, column], jnp.arange(n_bins)[:, None] > edge
    in_leaves = jnp.concatenate(
        [jnp.where(is_right == side, last, 0).sum(0) for side in (False, True)]
    )
    return jnp.stack(edges), jnp.stack(columns), in_leaves, leaf, merit


@component
class Boosting:
    """The settings of a fit. Each tree considers `n_candidates` columns, from `shortlist`."""

    learning_rate: Array
    l2: Array
    n_trees: int = static()
    depth: int = static()
    n_candidates: int = static()

    def fit(self, bins: Array, edges: Array, values: Array, used: Array, n_rows: Array) -> Forest:
        """Fit each tree to the residuals so far, on the `used` rows among the first `n_rows`."""
        n_bins = len(edges) + 1
        base = jnp.where(used, values, 0.0).sum() / jnp.maximum(used.sum(), 1)
        residuals = jnp.where(used, values - base, 0.0)

        def add_tree(carry: Any, tree: Array) -> tuple[Any, Any]:
            residuals, merit, last_tried = carry
            tried = shortlist(merit, last_tried, self.n_candidates)
            amounts, unit = as_amounts(residuals, used)
            candidates = map_rows(lambda part: take(part, tried), bins, n_rows)
            edge, column, in_leaves, leaf, gains = grow_tree(
                candidates, amounts, n_rows, self.depth, n_bins, self.l2
            )
            leaves = self.learning_rate * unit * in_leaves.real / (in_leaves.imag + self.l2)
            carry = (
                jnp.where(used, residuals - take(leaves, leaf), 0.0),
                merit.at[tried].set(gains * unit**2),
                last_tried.at[tried].set(tree + 1),
            )
            return carry, (tried[column], edges[edge, tried[column]], leaves)

        amounts, unit = as_amounts(residuals, used)
        root = histograms(bins, jnp.zeros(len(used), jnp.int32), amounts, n_rows, (n_bins, 1))
        merit = split_gains(root, self.l2).max(axis=0) * unit**2
        start = (residuals, merit, jnp.zeros_like(merit))
        return Forest(base, *lax.scan(add_tree, start, jnp.arange(self.n_trees, dtype=float))[1])
