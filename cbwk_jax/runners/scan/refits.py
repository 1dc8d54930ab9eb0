"""Running a policy's refit for those trials of a block that are waiting for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import subjaxprs

from cbwk_jax.core.arrays import n_bytes, take
from cbwk_jax.types import State

# Takes what stays fixed through one trial, and the policy's state. Returns the new state.
Refit = Callable[[Any, State], State]
_LIVE_ARRAYS = 4  # a guess: a refit needs this many times the bytes of its largest array


def refit_in_turn(refit: Refit, fixed: Any, states: State, waiting: Array) -> State:
    """On a CPU: one trial at a time, so that stopped ones cost nothing."""
    waiting_first = jnp.argsort(~waiting)

    def refit_next(i: Array, states: State) -> State:
        own, old = jax.tree.map(lambda x: x[waiting_first[i]], (fixed, states))
        return jax.tree.map(
            lambda all, old, new: all if new is old else all.at[waiting_first[i]].set(new),
            states,
            old,
            refit(own, old),
        )

    return lax.fori_loop(0, waiting.sum(), refit_next, states)


def _largest_array(jaxpr: Any) -> int:
    """The bytes of the largest array in a jaxpr, including its loops and calls."""
    made = (var.aval for equation in jaxpr.eqns for var in equation.outvars)
    sizes = (n_bytes(aval) for aval in made if hasattr(aval, "dtype"))
    return max([1, *sizes, *map(_largest_array, subjaxprs(jaxpr))])


def refit_together(refit: Refit, fixed: Any, states: State, waiting: Array, room: int) -> State:
    """On a GPU: as many trials at once as fit `room` bytes, if any of the block is waiting."""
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
