"""The virtual queue that AUPD and projected gradient descent share."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._shared.scales import units
from cbwk_jax.types import Decision, Feedback, Observation, Problem, QueueLaw


def advance_queue(queue: Array, cost_estimate: Array, budget_rate: Array) -> Array:
    """Q ← [Q + č − b]⁺: spending ahead of the even pace, per resource (AUPD, eq. 7)."""
    return jnp.maximum(queue + cost_estimate - budget_rate, 0.0)


def target_with_margin(problem: Problem, margin: Array | None, is_scaled: bool) -> Array:
    """b' = b − margin, where the margin is by default 1/√T (Chzhen et al.; AUPD, Table 2)."""
    default = problem.horizon**-0.5 * units(problem, is_scaled)[1]
    return problem.rate - (default if margin is None else margin)


def check_per_resource(name: str, value: Array | None, problem: Problem) -> None:
    k = problem.spec.n_resources
    if value is not None and value.shape not in ((), (k,)):
        raise ValueError(f"{name} must be one number or {k}, got shape {list(value.shape)}")


class Queued(Pacing):
    """A pacing rule whose state is the queue Q, which it updates as its `queue_law` says."""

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
