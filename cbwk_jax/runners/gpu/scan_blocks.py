"""The scan on a GPU. Its loops have fixed lengths, or XLA would wait for the host in each pass."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import subjaxprs

from cbwk_jax.core.arrays import n_bytes, take
from cbwk_jax.engine.round import TrialState
from cbwk_jax.engine.segments import with_settled_types
from cbwk_jax.runners.scan.blocks import Block, Carry, Refit
from cbwk_jax.types import State

_MOST_LENGTHS, _BASE = 3, 8
_LIVE_ARRAYS = 4  # a guess: a refit needs this many times the bytes of its largest array


def with_few_lengths(ends: np.ndarray, points: np.ndarray) -> np.ndarray:
    """If segments have many lengths, split them into gaps between `points` and powers of 8."""
    lengths = np.diff(ends, prepend=0).tolist()
    if len(set(lengths)) <= _MOST_LENGTHS:
        return ends
    usual, pieces = set(np.diff(points, prepend=0).tolist()), []
    for left in lengths:
        while left:
            power = _BASE ** ((left.bit_length() - 1) // (_BASE.bit_length() - 1))
            pieces.append(left if left in usual else power)
            left -= pieces[-1]
    return np.cumsum(pieces, dtype=np.int32)


def _largest_array(jaxpr: Any) -> int:
    """The bytes of the largest array in a jaxpr, including its loops and calls."""
    made = (var.aval for equation in jaxpr.eqns for var in equation.outvars)
    sizes = (n_bytes(aval) for aval in made if hasattr(aval, "dtype"))
    return max([1, *sizes, *map(_largest_array, subjaxprs(jaxpr))])


def refit_together(refit: Refit, fixed: Any, states: State, waiting: Array, room: int) -> State:
    """Refit as many trials at once as fit `room` bytes, if any of the block is waiting."""
    leaves, structure = jax.tree.flatten(states)

    def changed(fixed: Any, state: State) -> dict[int, Array]:
        """Only the leaves that the refit changes, which saves a copy of every history."""
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(refit(fixed, state)), strict=True)
        return {i: jnp.asarray(b, a.dtype) for i, (a, b) in enumerate(pairs) if b is not a}

    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), (fixed, states))
    traced, shapes = jax.make_jaxpr(changed, return_shape=True)(*one)
    n, each = len(waiting), _LIVE_ARRAYS * _largest_array(traced.jaxpr) + n_bytes(one)
    n_groups = -(-n // max(room // each, 1))

    def refit_group(group: Array) -> dict[int, Array]:
        return jax.vmap(changed)(*jax.tree.map(lambda x: take(x, group), (fixed, states)))

    def in_groups() -> dict[int, Array]:
        if n_groups == 1:
            return jax.vmap(changed)(fixed, states)
        groups = np.minimum(np.arange(n_groups * -(-n // n_groups)), n - 1).reshape(n_groups, -1)
        made = lax.map(refit_group, groups)
        return {i: x.reshape(groups.size, *x.shape[2:])[:n] for i, x in made.items()}

    new = lax.cond(waiting.any(), in_groups, lambda: {i: leaves[i] for i in shapes})
    return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(leaves)])


class GpuBlock(Block):
    """A block with one loop for each length of segment. The host only picks the next loop."""

    round_axis = 1

    def opening(self, live: Array) -> TrialState:
        trial = super().opening(live)
        return with_settled_types(trial, jax.eval_shape(self.round, trial, np.int32(0))[0])

    def ends(self) -> np.ndarray:
        return with_few_lengths(self.schedule.ends, self.schedule.points)

    def rounds(self, carry: Carry, start: Array, end: Array) -> Carry:
        def play(length: int, carry: Carry) -> Carry:
            rounds = start + lax.iota(start.dtype, length)
            return lax.scan(lambda carry, t: (step(t, carry), None), carry, rounds)[0]

        step, lengths = jax.jit(self.step), np.unique(np.diff(self.ends(), prepend=0))
        loops: list[Any] = [lambda carry: carry, *(partial(play, n) for n in lengths.tolist())]
        return lax.switch((lengths <= end - start).sum(), loops, carry)

    def refit_each(self, refit: Refit, fixed: Any, states: State, waiting: Array) -> State:
        return refit_together(refit, fixed, states, waiting, self.config.refit_room)
