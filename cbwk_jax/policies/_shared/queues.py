"""Pacing by a virtual queue: AUPD, and projected gradient descent with a fixed or doubling step."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.policies._pacing import Pacing, plain
from cbwk_jax.policies._shared.scales import price_step, units
from cbwk_jax.types import (
    Decision,
    Estimate,
    Feedback,
    Observation,
    Problem,
    QueueLaw,
    component,
    static,
)


def advance_queue(queue: Array, cost_estimate: Array, budget_rate: Array) -> Array:
    """Q ← [Q + č − b]⁺: spending ahead of the even pace, per resource (AUPD, eq. 7)."""
    return jnp.maximum(queue + cost_estimate - budget_rate, 0.0)


def target_with_margin(problem: Problem, margin: Array | None, is_scaled: bool) -> Array:
    """b' = b − margin, by default 1/√T (Chzhen et al.; AUPD, Table 2)."""
    default = problem.horizon**-0.5 * units(problem, is_scaled)[1]
    return problem.rate - (default if margin is None else margin)


def check_per_resource(name: str, value: Array | None, problem: Problem) -> None:
    k = problem.spec.n_resources
    if value is not None and value.shape not in ((), (k,)):
        raise ValueError(f"{name} must be one number or {k}, got shape {list(value.shape)}")


class Queued(Pacing):
    """The state is Q, which follows `queue_law`."""

    def queue_law(self, problem: Problem) -> QueueLaw:
        raise NotImplementedError

    def init(self, problem: Problem) -> Array:
        return jnp.zeros_like(problem.budgets)

    def queue(self, problem: Problem, state: Array) -> Array:
        return state

    def update(
        self,
        problem: Problem,
        state: Array,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> Array:
        law = self.queue_law(problem)
        return advance_queue(state, law.gain * decision.cost_estimate, law.gain * law.target)


@component
class DualDescent(Pacing):
    """λ ← [λ + step (c − b)]⁺ on the oracle's means, where c is estimated or `observed`."""

    step: Array | None
    start: Array | None
    observed: bool = static()
    is_scaled: bool = static(default=False)

    def check(self, problem: Problem) -> None:
        check_per_resource("start", self.start, problem)

    def init(self, problem: Problem) -> Array:
        return jnp.zeros_like(problem.budgets) + (0.0 if self.start is None else self.start)

    def prices(self, problem: Problem, state: Array) -> Array:
        return state

    def outlook(
        self, problem: Problem, state: Array, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        return plain(estimate)

    def update(
        self,
        problem: Problem,
        state: Array,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> Array:
        step = price_step(problem, self.step, self.is_scaled)
        cost = feedback.cost if self.observed else decision.cost_estimate
        return advance_queue(state, step * cost, step * problem.rate)


def checked_step(step: Any) -> Any:
    return checks.optional_number("step", step, at_least=0)
