"""What each action would have earned and spent by each round of a changing world."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.types import Demand, component

_STEPS = 32  # even ones, to which the ends of the world's phases are added


def _sums_by(piece: Demand, means: Array, rounds: np.ndarray) -> Array:
    if piece.weights is None:  # a context for each round, and maybe millions of them
        steps = rounds.searchsorted(np.arange(piece.start, piece.end), "right")
        return jax.ops.segment_sum(means, steps, len(rounds)).cumsum(axis=0)
    return jnp.tensordot(jax.vmap(piece.visits, (None, 0))(0, jnp.asarray(rounds)), means, 1)


@component
class RunningTotals:
    """The expected `sums` `[S, A, 1 + K]` by these `rounds` `[S]`, and even between them."""

    rounds: Array
    sums: Array

    @staticmethod
    def of(pieces: list[Demand], means: Array, null_arm: bool) -> RunningTotals:
        """`means` `[X, 1 + K, arms]` are those of all the pieces' contexts."""
        ends = [piece.end for piece in pieces]
        rounds = np.union1d(np.linspace(0, ends[-1], _STEPS + 1).round(), ends).astype(np.int32)
        each = jnp.split(means.mT, np.cumsum([piece.size for piece in pieces[:-1]], dtype=int))
        sums = sum(_sums_by(*x, rounds) for x in zip(pieces, each, strict=True))
        padding = (0, 0), (0, int(null_arm)), (0, 0)
        return RunningTotals(jnp.asarray(rounds, float), jnp.pad(sums, padding))

    def at(self, round: Array) -> Array:
        """`[A, 1 + K]`."""
        step = (self.rounds[1:-1] <= round).sum()
        start, end = take(self.rounds, step), take(self.rounds, step + 1)
        first, last = take(self.sums, step), take(self.sums, step + 1)
        return first + (last - first) * ((round - start) / (end - start))

    def until_the_stop(self, shares: Array, budgets: Array) -> tuple[Array, Array]:
        """What this mix earns before a budget or the horizon ends, and in how many rounds."""
        costs = jnp.einsum("a,sak->sk", shares, self.sums[..., 1:])
        is_over = costs[1:] > budgets * (1 + 1e-5)
        part = (budgets - costs[:-1]) / jnp.maximum(costs[1:] - costs[:-1], 1e-30)
        ends = self.rounds[:-1, None] + part.clip(0, 1) * jnp.diff(self.rounds)[:, None]
        end = jnp.where(is_over, ends, self.rounds[-1]).min()
        return shares @ self.at(end)[:, 0], end
