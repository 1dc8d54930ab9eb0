"""Discounting old examples by γ = 1 − 1/memory a round, for `ridge` and `bayes`.

The prior must not fade with them, or a direction without data would grow until it overflowed.
Restoring all of it would take d³ steps, so each round restores one of its d coordinates.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax._stepwise import Separable
from cbwk_jax.core import checks
from cbwk_jax.core.draws import Draws
from cbwk_jax.oracles._wrapper import Wrapper
from cbwk_jax.types import Sample, State, Task, component

_T = TypeVar("_T")


def restored(d: int, kept: Array, turn: Array) -> Array:
    """√(1 − γᵈ) in the coordinate whose turn it is: what the prior has lost since its last."""
    return (jnp.arange(d) == turn % max(d, 1)) * jnp.sqrt(-jnp.expm1(d * jnp.log(kept)))


class Fading(Separable):
    @abstractmethod
    def faded(self, task: Task, state: State, kept: Array, turn: Array) -> State:
        """With every example's weight times `kept`, and a coordinate of the prior `restored`."""


@component
class Forgetful(Wrapper):
    forgets = True

    oracle: Fading
    memory: Array

    def check(self, task: Task) -> None:
        self.oracle.check(task)
        if not checks.traced(self.memory) and 4 * self.memory < task.n_features:
            raise ValueError(
                f"memory={self.memory:g} is too short for {task.n_features} features; "
                f"it must be at least {task.n_features / 4:g} rounds"
            )

    def init(self, task: Task, draws: Draws) -> State:
        """Fading by nothing turns whole counts into weights."""
        return self.oracle.faded(task, self.oracle.init(task, draws), jnp.ones(()), jnp.int32(0))

    def update(self, task: Task, state: State, sample: Sample) -> State:
        state = self.oracle.faded(task, state, 1 - 1 / self.memory, sample.round)
        return self.oracle.update(task, state, sample)


def checked_memory(memory: Any) -> Array | None:
    return checks.optional_number("memory", memory, at_least=2)


def with_memory(parts: _T, memory: Array | None) -> _T:
    """Every oracle in `parts` that can forget, and does not yet, now does."""
    if memory is None:
        return parts
    return jax.tree.map(
        lambda part: Forgetful(part, memory) if isinstance(part, Fading) else part,
        parts,
        is_leaf=lambda part: isinstance(part, Fading | Forgetful),
    )
