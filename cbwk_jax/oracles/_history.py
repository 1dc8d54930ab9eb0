"""The examples that a refitting oracle keeps, and when it refits."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import cast_like
from cbwk_jax.oracles._least_squares import Regressor
from cbwk_jax.types import Sample, Task, component, static

CHUNK = 64


@component
class Refitting(Regressor):
    """An oracle that keeps a `History`, and refits on it at geometrically growing intervals."""

    first_refit: int = static()
    growth: float = static()

    def refit_rounds(self, horizon: int) -> tuple[int, ...]:
        rounds, due = [], self.first_refit
        while due < horizon:
            rounds.append(due)
            due = max(due + 1, math.ceil(due * self.growth - 1e-9))
        return tuple(rounds)


def checked_schedule(first_refit: Any, growth: Any) -> tuple[int, float]:
    checks.number("growth", growth, above=1)
    return checks.count("first_refit", first_refit), float(growth)


@component
class History:
    """A row per round up to the last refit. Rows not yet written have weight 0.

    Later rounds overwrite the oldest rows, so an agent past its horizon refits on recent data.
    """

    features: Array
    values: Array
    weights: Array

    @staticmethod
    def empty(task: Task, refits: tuple[int, ...]) -> History:
        # Samples of weight 0 land on a last, spare row.
        n = (max(refits, default=0) // CHUNK + 1) * CHUNK
        return History(
            jnp.zeros((n, task.n_features)), jnp.zeros((n, task.n_targets)), jnp.zeros(n)
        )

    def add(self, sample: Sample, refits: tuple[int, ...]) -> History:
        row = History(sample.features, sample.values, sample.weight)
        place = lax.rem(jnp.asarray(sample.round, jnp.int32), jnp.int32(max(refits, default=1)))
        place = jnp.where(sample.weight > 0, place, len(self.weights) - 1)
        write = partial(lax.dynamic_update_index_in_dim, index=place, axis=0)
        return jax.tree.map(write, self, cast_like(row, self))

    def filled_rows(self, places: Array) -> Array:
        """The indices at these quantiles, from 0 to 1, of the rows with a positive weight."""
        running = (self.weights > 0).cumsum()
        return jnp.minimum(jnp.searchsorted(running, places * running[-1]), len(running) - 1)


def fold_chunks(
    step: Callable[[Any, Any], Any], start: Any, rows: Any, n_rows: Array, axis: int = 0
) -> Any:
    """Fold over just the chunks that hold the first `n_rows` rows, so early refits are cheap.

    A GPU would wait for the host after each chunk, so there all rows are one chunk. Rows past
    `n_rows` must therefore contribute nothing.
    """

    def next_chunk(i: Array, carry: Any) -> Any:
        return step(
            carry, jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i * CHUNK, CHUNK, axis), rows)
        )

    return lax.platform_dependent(
        cpu=lambda: lax.fori_loop(0, -(-n_rows // CHUNK), next_chunk, start),
        default=lambda: step(start, rows),
    )


def map_rows(function: Callable[[Array], Array], rows: Array, n_rows: Array) -> Array:
    """`function` on the first `n_rows` rows, which are the last axis here. Later ones may be 0."""
    size = min(2 * CHUNK, rows.shape[-1])

    def next_part(i: Array, results: Array) -> Array:
        part = function(lax.dynamic_slice_in_dim(rows, i * size, size, -1))
        return lax.dynamic_update_slice_in_dim(results, part, i * size, -1)

    like = jax.eval_shape(function, rows)
    empty = jnp.zeros(like.shape, like.dtype)
    return lax.platform_dependent(
        cpu=lambda: lax.fori_loop(0, -(-n_rows // size), next_part, empty),
        default=lambda: function(rows),
    )
