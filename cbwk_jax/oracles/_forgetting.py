"""Discounting old examples by γ = 1 − 1/memory a round.

In `ridge` and `bayes` the prior must not fade too, or the variance in a direction without data
would overflow. Restoring the whole prior takes O(d³) time, so each round restores one coordinate.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.types import Oracle, OracleWrapper, Sample, State, Task, component


def restored(d: int, kept: Array, round: Array) -> Array:
    """√(1 − γᵈ) in this round's coordinate: the root of what its prior has lost in d rounds."""
    return (jnp.arange(d) == round % max(d, 1)) * jnp.sqrt(-jnp.expm1(d * jnp.log(kept)))


@component
class Forgetful(OracleWrapper):
    forgets = True

    memory: Array

    def check(self, task: Task) -> None:
        self.oracle.check(task)
        if not checks.traced(self.memory) and 4 * self.memory < task.n_features:
            raise ValueError(
                f"memory={self.memory:g} is too short for {task.n_features} features; "
                f"it must be at least {task.n_features / 4:g} rounds"
            )

    def init(self, task: Task, draws: Draws) -> State:
        """Forgetting with γ = 1 turns integer counts into floats, as later states have them."""
        return self.oracle.forget(task, self.oracle.init(task, draws), jnp.ones(()), jnp.int32(0))

    def update(self, task: Task, state: State, sample: Sample) -> State:
        state = self.oracle.forget(task, state, 1 - 1 / self.memory, sample.round)
        return self.oracle.update(task, state, sample)


def _can_forget(part: Any) -> bool:
    return isinstance(part, Oracle) and type(part).forget is not Oracle.forget


@factory
def forgetting(oracle: Oracle, memory: float) -> Oracle:
    """The same oracle, in which an outcome that is `memory` rounds old counts 1/e as much.

    Args:
        oracle: One that defines `forget`, as `ridge` and `bayes` do, or a wrapper around one.
        memory: In rounds; at least 2. An oracle that already has a memory keeps its own.
    """
    rounds = checks.number("memory", memory, at_least=2)
    if checks.kind("oracle", oracle, Oracle, "oracles.ridge()").forgets or oracle.sees_means:
        return oracle
    oracle = jax.tree.map(
        lambda part: Forgetful(part, rounds) if _can_forget(part) else part,
        oracle,
        is_leaf=_can_forget,
    )
    if not oracle.forgets:
        raise ValueError(
            "memory cannot go with an oracle that does not forget. Use oracles.bayes() or "
            "oracles.ridge(), define forget() in your own, or leave memory out"
        )
    return oracle
