"""A policy's costly work, for the trials of a block that are waiting for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.types import State

# From what stays fixed through one trial, and its state, to its new state.
Refit = Callable[[Any, State], State]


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


def refit_together(refit: Refit, fixed: Any, states: State, waiting: Array) -> State:
    """On a GPU: the whole block at once, if any trial is waiting."""
    return lax.cond(waiting.any(), jax.vmap(refit), lambda _, states: states, fixed, states)
