"""Projected gradient descent (Chzhen et al. 2023), with a fixed or a doubling step."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._shared.composed import composed
from cbwk_jax.policies._shared.queues import (
    Queued,
    advance_queue,
    check_per_resource,
    target_with_margin,
)
from cbwk_jax.policies._shared.scales import checked_step, price_step, step_unit, units
from cbwk_jax.types import (
    Decision,
    Feedback,
    Observation,
    Oracle,
    Policy,
    Problem,
    QueueLaw,
    component,
    static,
)


@component
class ProjectedGradient(Queued):
    """λ ← [λ + step (č − b')]⁺ with b' = b − margin, stored as the queue Q = λ/step."""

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


def checked_margin(margin: Any) -> Array | None:
    return None if margin is None else checks.array("margin", margin, at_least=0)


@factory
def pgd(
    oracle: Oracle,
    *,
    step: float | None = None,
    margin: Any = None,
    warmup: int | None = None,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """Chzhen et al. 2023: play argmax r̂ − λ·č, then λ ← [λ + step (č − b + margin)]⁺.

    Its queue is λ/step.

    Args:
        step: By default 1/√T.
        margin: One number, or one per resource and then per constraint; by default 1/√T.
        warmup: Play this many rounds uniformly first, with λ frozen.
    """
    pacing = ProjectedGradient(checked_step(step), checked_margin(margin), checks.is_scaled(units))
    return composed(oracle, pacing, cost_oracle=cost_oracle, units=units, warmup=warmup)


def regime_threshold(horizon: int) -> float:
    """M = 4√T + 2√(T ln T), the overspending that ends a regime (AUPD, Table 2)."""
    return 4 * math.sqrt(horizon) + 2 * math.sqrt(horizon * math.log(horizon))


def regime_ends(overspend: Array, threshold: Array | float) -> Array:
    """‖[Σ (c − b')]⁺‖ > M, where the sum is over the rounds of the current regime."""
    return jnp.linalg.norm(jnp.maximum(overspend, 0.0)) > threshold


@component
class Regime:
    """The state during a stretch of rounds with one step size. `overspend` is its Σ (c − b')."""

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
        ends = regime_ends(overspend / unit, threshold)
        return Regime(
            prices if self.carry_prices else jnp.where(ends, 0.0, prices),
            # An unreachable target would double the step until it overflowed.
            jnp.where(ends, jnp.minimum(2 * step, 2.0**60), step),
            jnp.where(ends, 0.0, overspend),
        )


@factory
def pgd_adaptive(
    oracle: Oracle,
    *,
    step: float | None = None,
    margin: Any = None,
    threshold: float | None = None,
    carry_prices: bool = False,
    warmup: int | None = None,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """`pgd` whose step doubles when ‖[Σ (observed cost − b + margin)]⁺‖ passes a threshold.

    Args:
        step: The step of the first regime; by default 1/√T. Each doubling starts a new regime.
        margin: As in `pgd`.
        threshold: By default 4√T + 2√(T ln T), from the AUPD paper's Table 2.
        carry_prices: Keep λ from one regime to the next, instead of restarting it at 0.
        warmup: As in `pgd`.
    """
    limit = checks.optional_number("threshold", threshold, above=0)
    is_scaled = checks.is_scaled(units)
    pacing = DoublingGradient(
        checked_step(step), checked_margin(margin), limit, bool(carry_prices), is_scaled
    )
    return composed(oracle, pacing, cost_oracle=cost_oracle, units=units, warmup=warmup)
