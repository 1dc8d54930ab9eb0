"""A table whose rows come in an order, whose demand changes by round, or whose arms come and go."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.environment import as_drawn
from cbwk_jax.envs._pool import Table
from cbwk_jax.envs._shuffles import shuffled_row
from cbwk_jax.types import Demand, State, component, static

ORDERS = ("random", "given", "shuffled")


def check_rows_last(order: str, n_rows: int, horizon: int) -> None:
    if order != "random" and horizon > n_rows:
        raise ValueError(
            f"order={order!r} plays no row twice, so horizon must be at most the table's "
            f"{n_rows} rows, got {horizon}"
        )


def first_above(cutoffs: Array, t: Array, word: Array) -> Array:
    """`searchsorted` in row t, without copying the row out."""
    n, low = cutoffs.shape[1], jnp.int32(0)
    for bit in reversed(range((n - 1).bit_length())):
        tried = jnp.minimum(low + (1 << bit), n)
        low = jnp.where(take(cutoffs, t, tried - 1) <= word, tried, low)
    return low


@component
class Timetable(Table):
    """`weights` and `cutoffs` may be `[T, X]`, and `mask` is `[X, A]`."""

    order: str = static()
    mask: Array | None

    @property
    def _is_by_round(self) -> bool:
        return self.weights is not None and self.weights.ndim == 2

    def check_horizon(self, horizon: int) -> None:
        check_rows_last(self.order, len(self.pool), horizon)
        if self._is_by_round and horizon > (n := len(self.weights)):  # type: ignore[arg-type]
            raise ValueError(f"the table's weights cover {n} rounds, fewer than horizon={horizon}")

    def context(self, instance: State, draws: Draws) -> Array:
        if self.order == "given":
            return jnp.minimum(draws.round, len(self.pool) - 1).astype(jnp.int32)
        if self.order == "shuffled":
            return shuffled_row(draws.round, len(self.pool), draws.at(0).bits("order"))
        if self.cutoffs is not None and self._is_by_round:
            t = jnp.minimum(draws.round, len(self.cutoffs) - 1).astype(jnp.int32)
            return first_above(self.cutoffs, t, draws.bits("context") >> 1)
        return super().context(instance, draws)

    def available_arms(self, instance: State, context: Array) -> Array:
        assert self.mask is not None
        return take(self.mask, context)

    def support(self, instance: State) -> tuple[Array, Array]:
        rows, weights = super().support(instance)
        return rows, weights.mean(axis=0) if self._is_by_round else weights

    def demand_by_round(self, instance: State, draws: Draws, start: int, end: int) -> list[Demand]:
        if self.order == "given":
            return [as_drawn(self, instance, draws, start, end)]
        rows, weights = super().support(instance)
        weights = weights[start:end] if self._is_by_round else weights
        return [Demand(start, end, self, instance, rows, weights)]
