"""`fixed`, and the base class of the policies that learn nothing."""

from __future__ import annotations

from typing import Any
from unicodedata import normalize

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.labels import action_labels
from cbwk_jax.types import Decision, Observation, Policy, Problem, Sample, State, component, static


class Unchanging(Policy):
    takes_constraints = True

    def init(self, problem: Problem, draws: Draws) -> State:
        return None

    def advance(
        self, problem: Problem, state: State, *round: Any, **named: Any
    ) -> tuple[State, None]:
        return state, None

    def learn(self, problem: Problem, state: State, sample: Sample) -> State:
        return state


@component
class Fixed(Unchanging):
    index: Array | None
    name: str | None = static()

    def _arm(self, problem: Problem) -> Any:
        if self.name is None:
            return self.index
        name, *names = (normalize("NFC", x) for x in (self.name, *action_labels(problem.spec)))
        return names.index(checks.choice("arm", name, names))

    def check(self, problem: Problem) -> None:
        if not checks.traced(arm := self._arm(problem)):
            checks.count("arm", arm, at_least=0, at_most=problem.spec.n_actions - 1)

    def decide(
        self, problem: Problem, state: None, observation: Observation, draws: Draws
    ) -> Decision:
        arm = jnp.asarray(self._arm(problem), jnp.int32)
        if (available := observation.available) is not None:
            other = problem.spec.n_arms if problem.spec.null_arm else available.argmax()
            arm = jnp.where(available[arm], arm, other).astype(jnp.int32)
        return Decision(arm, jnp.zeros(()), jnp.zeros_like(problem.budgets), jnp.ones(()))


@factory
def fixed(arm: int | str) -> Policy:
    """Always play one arm, given by its index or its name. The reported estimates are 0.

    If the arm is unavailable, play the null arm, or without one the first available arm.
    """
    if isinstance(arm, str):
        return Fixed(None, arm)
    index: Any = arm if checks.traced(arm) else np.int32(checks.count("arm", arm, at_least=0))
    return Fixed(index, None)
