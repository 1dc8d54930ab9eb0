"""Pacing by a virtual queue: AUPD, and projected gradient descent with a fixed or doubling step."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array

from cbwk_jax.policies._pacing import Pacing, plain
from cbwk_jax.policies._scales import price_step, step_unit, units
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


def trade_off(budgets: Array, horizon: int, v_scale: Array) -> Array:
    """V = v_scale · b√T, for the smallest budget (AUPD, Algorithm 1)."""
    return v_scale * (budgets / horizon).min() * math.sqrt(horizon)


def equalising_gain(budgets: Array) -> Array:
    """B/B_k, which turns each resource's budget into the smallest (AUPD, footnote 1)."""
    return budgets.min() / budgets


def target_with_margin(problem: Problem, margin: Array | None, is_scaled: bool) -> Array:
    """b' = b − margin, by default 1/√T (Chzhen et al.; AUPD, Table 2)."""
    default = problem.horizon**-0.5 * units(problem, is_scaled)[1]
    return problem.rate - (default if margin is None else margin)


def regime_threshold(horizon: int) -> float:
    """M = 4√T + 2√(T ln T) (AUPD, Table 2)."""
    return 4 * math.sqrt(horizon) + 2 * math.sqrt(horizon * math.log(horizon))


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
class VirtualQueue(Queued):
    v_scale: Array
    is_scaled: bool = static(default=False)

    def queue_law(self, problem: Problem) -> QueueLaw:
        budgets = problem.budgets / units(problem, self.is_scaled)[1]
        target = problem.rate
        if problem.n_soft:  # no stop holds a constraint, so its queue aims inside the bound
            is_soft = jnp.arange(len(target)) >= len(target) - problem.n_soft
            target = jnp.where(is_soft, target_with_margin(problem, None, self.is_scaled), target)
        return QueueLaw(equalising_gain(budgets), target, jnp.zeros(()))

    def prices(self, problem: Problem, state: Array) -> Array:
        budgets = problem.budgets / units(problem, self.is_scaled)[1]
        step = equalising_gain(budgets) / trade_off(budgets, problem.horizon, self.v_scale)
        return state * (step * step_unit(problem, self.is_scaled))


@component
class ProjectedGradient(Queued):
    """λ ← [λ + step (č − b')]⁺, kept as the queue Q = λ/step."""

    step: Array | None
    margin: Array | None
    is_scaled: bool = static(default=False)

    def check(self, problem: Problem) -> None:
        check_per_resource("margin", self.margin, problem)

    def queue_law(self, problem: Problem) -> QueueLaw:
        target = target_with_margin(problem, self.margin, self.is_scaled)
        return QueueLaw(jnp.ones_like(target), target, jnp.zeros(()))

    def prices(self, problem: Problem, state: Array) -> Array:
        return state * price_step(problem, self.step, self.is_scaled)


@component
class MirrorDescent(ProjectedGradient):
    """Projected gradient descent on the oracle's means."""

    def outlook(
        self, problem: Problem, state: Array, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        return plain(estimate)


@component
class Regime:
    prices: Array
    step: Array
    overspend: Array


@component
class DoublingGradient(Pacing):
    """Projected gradient descent that doubles its step when a regime overspends."""

    step: Array | None
    margin: Array | None
    threshold: Array | None
    carry_prices: bool = static()
    is_scaled: bool = static(default=False)

    def check(self, problem: Problem) -> None:
        check_per_resource("margin", self.margin, problem)

    def init(self, problem: Problem) -> Regime:
        zeros = jnp.zeros_like(problem.budgets)
        step = problem.horizon**-0.5 if self.step is None else self.step
        return Regime(zeros, jnp.full((), step, zeros.dtype), zeros)

    def prices(self, problem: Problem, state: Regime) -> Array:
        return state.prices

    def update(
        self,
        problem: Problem,
        state: Regime,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> Regime:
        target, step = target_with_margin(problem, self.margin, self.is_scaled), state.step
        steps = step * step_unit(problem, self.is_scaled and self.step is None)
        prices = advance_queue(state.prices, steps * decision.cost_estimate, steps * target)
        overspend = state.overspend + feedback.cost - target
        threshold = regime_threshold(problem.horizon) if self.threshold is None else self.threshold
        unit = units(problem, self.is_scaled and self.threshold is None)[1]
        ends = jnp.linalg.norm(jnp.maximum(overspend / unit, 0.0)) > threshold
        return Regime(
            prices if self.carry_prices else jnp.where(ends, 0.0, prices),
            # An unreachable target would double the step until it overflowed.
            jnp.where(ends, jnp.minimum(2 * step, 2.0**60), step),
            jnp.where(ends, 0.0, overspend),
        )
